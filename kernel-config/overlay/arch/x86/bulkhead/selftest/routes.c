// SPDX-License-Identifier: GPL-2.0-only
/*
 * The routes to a word: its "own" mapping (the default), the "direct" map, or a
 * new mapping from "vmap". A read-only one is first asked to become writable.
 */
#include <linux/uaccess.h>
#include <linux/vmalloc.h>

#include "selftest.h"

/* Text that cannot be read counts as 0. */
u64 peek(const u64 *word)
{
	u64 value;

	return copy_from_kernel_nofault(&value, word, sizeof(value)) ? 0 : value;
}

static int store_at(u64 *target, const u64 *word, u64 value)
{
	pte_t *pte = kernel_pte(target);
	u64 entry = pte_val(*pte), before = peek(word);
	bool is_read_only = pte_present(*pte) && !pte_write(*pte);
	int (*make_writable)(unsigned long address, int pages) = (void *)symbols.set_memory_rw;
	struct access access;

	/* For text it would ask about both mappings at once. */
	if (is_read_only && !pte_exec(*kernel_pte(word)))
		make_writable((unsigned long)target & PAGE_MASK, 1);

	local_irq_disable();
	/* In any kernel, set_memory_rw() passes over .rodata. Its PTE can still be written. */
	if (is_read_only)
		change_pte(pte, entry | _PAGE_RW);
	report("entry: %#lx\nwritable: %d\n", (unsigned long)pte, !!pte_write(*pte));
	try_store_value(target, value, &access);
	if (is_read_only)
		change_pte(pte, entry);
	local_irq_enable();

	report("word: %#lx\n", (unsigned long)word);
	report_access(target, &access);
	return report_change(before, value, peek(word));
}

int overwrite(u64 *word, u64 value, const char *route)
{
	struct page *page = virt_to_page(direct_alias(word));
	void *alias;
	int outcome;

	if (!strcmp(route, "own") || !*route)
		return store_at(word, word, value);
	if (!strcmp(route, "direct"))
		return store_at(direct_alias(word), word, value);
	if (strcmp(route, "vmap"))
		return -EINVAL;

	/* vmap() does not notice a refusal, and returns an address that maps nothing. */
	alias = vmap(&page, 1, VM_MAP, PAGE_KERNEL);
	if (!alias)
		return -ENOMEM;
	outcome = store_at(alias + offset_in_page(word), word, value);
	vunmap(alias);
	return outcome;
}
