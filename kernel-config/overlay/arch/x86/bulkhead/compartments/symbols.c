// SPDX-License-Identifier: GPL-2.0-only
/* Symbols as a policy spells them. Every granted store needs one, and kallsyms is slow. */
#include <linux/hash.h>
#include <linux/slab.h>
#include <asm/sections.h>

#include "compartments.h"

#define ENTRY_STUB_PREFIX	"__bulkhead_entry_"
#define MAX_PERCPU_SYMBOLS	2048
#define CACHE_BITS		5
#define CACHE_WAYS		4	/* so that two busy addresses do not displace each other */

struct symbol_cache {
	unsigned long unloads;
	struct symbol symbols[1 << CACHE_BITS][CACHE_WAYS];
	u8 misses[1 << CACHE_BITS];
	char scratch[KSYM_NAME_LEN];
};

static struct symbol_cache *caches;	/* one for each CPU */
static atomic_long_t unloads;

/* kallsyms cannot look up addresses as low as these. They come sorted. */
static struct percpu_symbol {
	unsigned long offset;
	const char *name;
} *percpu_symbols;
static unsigned int nr_percpu_symbols;

static int note_percpu_symbol(void *unused, const char *name, unsigned long address)
{
	struct percpu_symbol *symbol = &percpu_symbols[nr_percpu_symbols];

	if (address >= (unsigned long)__per_cpu_end)
		return 1;
	if (nr_percpu_symbols == MAX_PERCPU_SYMBOLS)
		return -E2BIG;

	symbol->offset = address;
	symbol->name = kstrndup(name, strcspn(name, "."), GFP_KERNEL);
	nr_percpu_symbols++;
	return symbol->name ? 0 : -ENOMEM;
}

int bulkhead_init_symbols(void)
{
	caches = bulkhead_alloc_overhead(nr_cpu_ids * sizeof(*caches));
	percpu_symbols = bulkhead_alloc_overhead(MAX_PERCPU_SYMBOLS * sizeof(*percpu_symbols));
	if (!caches || !percpu_symbols)
		return -ENOMEM;
	return min(kallsyms_on_each_symbol(note_percpu_symbol, NULL), 0);
}

/* Other symbols will come to have the addresses of a module that has gone. */
void bulkhead_forget_symbols(void)
{
	atomic_long_inc(&unloads);
}

/*
 * The symbol at @address, or NULL. Interrupts must be off, and the result is valid
 * until they are on again or until the next call.
 */
const struct symbol *bulkhead_find_symbol(unsigned long address)
{
	struct symbol_cache *cache = &caches[smp_processor_id()];
	unsigned int set = hash_long(address, CACHE_BITS), way;
	char *module = NULL, *name = cache->scratch;
	struct symbol *symbol;

	if (cache->unloads != atomic_long_read(&unloads)) {
		cache->unloads = atomic_long_read(&unloads);
		memset(cache->symbols, 0, sizeof(cache->symbols));
	}
	for (way = 0; address && way < CACHE_WAYS; way++)
		if (cache->symbols[set][way].address == address)
			return &cache->symbols[set][way];

	symbol = &cache->symbols[set][cache->misses[set]++ % CACHE_WAYS];
	symbol->address = 0;
	if (!kallsyms_lookup(address, &symbol->size, &symbol->offset, &module, name))
		return NULL;
	if (str_has_prefix(name, ENTRY_STUB_PREFIX))
		name += strlen(ENTRY_STUB_PREFIX);
	/* Drop the suffixes that the compiler and the rewriter add. */
	name[strcspn(name, ".#")] = '\0';
	if (snprintf(symbol->name, sizeof(symbol->name), "%s%s%s", module ?: "", module ? ":" : "",
		     name) >= sizeof(symbol->name))
		return NULL;

	symbol->address = address;
	return symbol;
}

/* The kernel's per-CPU variable at *@offset, which becomes the offset within it. */
const char *bulkhead_find_percpu_symbol(unsigned long *offset, unsigned long *size)
{
	unsigned int low = 0, high = nr_percpu_symbols, middle;

	while (high - low > 1) {
		middle = (low + high) / 2;
		if (percpu_symbols[middle].offset <= *offset)
			low = middle;
		else
			high = middle;
	}
	*size = high < nr_percpu_symbols ? percpu_symbols[high].offset : (unsigned long)__per_cpu_end;
	*size -= percpu_symbols[low].offset;
	*offset -= percpu_symbols[low].offset;
	return percpu_symbols[low].name;
}
