// SPDX-License-Identifier: GPL-2.0-only
/*
 * The sequences that loading a module can form.
 *
 * bulkhead-rewrite removes those that every address would give. Of the rest, one in
 * a branch gets a veneer, and any other has the module loaded again elsewhere.
 * None of this is trusted: the monitor scans the result.
 */
#include <linux/elf.h>
#include <linux/memory.h>
#include <linux/mm.h>
#include <linux/module.h>
#include <linux/random.h>
#include <linux/sizes.h>
#include <asm/text-patching.h>

#include "core.h"
#include "../shared/sequences.h"

#undef MODULE_PARAM_PREFIX
#define MODULE_PARAM_PREFIX "bulkhead."

/* This is enough to change every byte of a displacement except the first and the last. */
#define MAX_OFFSET	SZ_16M
#define MAX_SPACER	256

unsigned long bulkhead_modules_moved;

/* Where in the module area the search for room starts. Text must move relative to data too. */
static unsigned long module_offset, data_offset;
#if IS_ENABLED(CONFIG_BULKHEAD_SELFTEST)
module_param(module_offset, ulong, 0600);
module_param(data_offset, ulong, 0600);
#endif

unsigned long bulkhead_execmem_offset(enum execmem_type type)
{
	unsigned long offset = READ_ONCE(module_offset);

	if (type == EXECMEM_MODULE_DATA)
		offset += READ_ONCE(data_offset);
	else if (type != EXECMEM_MODULE_TEXT)
		return 0;
	return PAGE_ALIGN(offset % (2 * MAX_OFFSET));
}

/* The loader has filled in where each section and each symbol is. */
struct loaded {
	struct module *mod;
	const Elf64_Ehdr *elf;
	const Elf64_Shdr *sections;
	const Elf64_Shdr *symbols;
	struct bulkhead_placement *placement;
};

#define for_each_section(section, loaded) \
	for (section = (loaded)->sections; \
	     section < (loaded)->sections + (loaded)->elf->e_shnum; section++)

#define for_each_row(row, section) \
	for (row = (void *)(section)->sh_addr; \
	     (Elf64_Addr)(row + 1) <= (section)->sh_addr + (section)->sh_size; row++)

static const Elf64_Shdr *section_at(struct loaded *loaded, const u8 *code)
{
	const Elf64_Shdr *section;

	for_each_section(section, loaded)
		if (section->sh_flags & SHF_ALLOC &&
		    (Elf64_Addr)code - section->sh_addr < section->sh_size)
			return section;
	return NULL;
}

/* The next relocation after @after whose field overlaps the @size bytes at @code, or NULL. */
static const Elf64_Rela *relocation_over(struct loaded *loaded, const Elf64_Shdr *text,
					 const u8 *code, int size, const Elf64_Rela *after)
{
	Elf64_Addr offset = (Elf64_Addr)code - text->sh_addr;
	const Elf64_Shdr *table;
	const Elf64_Rela *row;

	for_each_section(table, loaded) {
		if (table->sh_type != SHT_RELA || table->sh_info != text - loaded->sections)
			continue;
		for_each_row(row, table) {
			int width = ELF64_R_TYPE(row->r_info) == R_X86_64_64 ? 8 : 4;

			if (row > after && row->r_offset < offset + size &&
			    offset < row->r_offset + width)
				return row;
		}
	}
	return NULL;
}

static bool add_veneer(const Elf64_Shdr *text, const Elf64_Rela *row)
{
	u8 *end = (u8 *)text->sh_addr + row->r_offset + 4;
	bool is_routed = false;
	int size;

	if (ELF64_R_TYPE(row->r_info) != R_X86_64_PLT32)
		return false;

	mutex_lock(&text_mutex);
	for (size = CALL_INSN_SIZE; size <= CALL_INSN_SIZE + 1 && !is_routed; size++)
		is_routed = size <= row->r_offset + 4 &&
			    bulkhead_route_branch(end - size, (unsigned long)end - size, size);
	mutex_unlock(&text_mutex);
	return is_routed;
}

static int reject(struct loaded *loaded, const Elf64_Sym *culprit)
{
	struct bulkhead_placement *placement = loaded->placement;
	struct module *mod = loaded->mod;

	if (placement->attempts + 1 == BULKHEAD_PLACEMENTS)
		return 0;

	placement->rejected = true;
	if (culprit && culprit->st_value - (unsigned long)mod->percpu < mod->percpu_size) {
		placement->percpu_size = min_t(size_t, mod->percpu_size, MAX_SPACER);
		placement->percpu_align = loaded->sections[culprit->st_shndx].sh_addralign;
	}
	return -EAGAIN;
}

static bool is_in_file(struct loaded *loaded, const Elf64_Shdr *text, const u8 *code, int size)
{
	Elf64_Addr offset = (Elf64_Addr)code - text->sh_addr;

	return text->sh_type != SHT_NOBITS && offset + size <= text->sh_size &&
	       !memcmp((void *)loaded->elf + text->sh_offset + offset, code, size);
}

/* Returns 1 if the sequence is gone, -EAGAIN to move the module, or 0 if nothing helps. */
static int avoid_sequence(struct loaded *loaded, const u8 *code, int size)
{
	const Elf64_Shdr *text = section_at(loaded, code);
	const Elf64_Sym *symbols = (void *)loaded->symbols->sh_addr, *culprit = NULL;
	const Elf64_Rela *row = NULL;

	if (text && is_in_file(loaded, text, code, size))
		return 0;

	while (text && (row = relocation_over(loaded, text, code, size, row))) {
		if (add_veneer(text, row))
			return 1;
		culprit = &symbols[ELF64_R_SYM(row->r_info)];
	}
	return reject(loaded, culprit);
}

static int avoid_sequences(struct loaded *loaded, const struct module_memory *text)
{
	const u8 *code = text->base, *end = code + text->size;
	int outcome;

	while ((code = find_sequence(code, end - code))) {
		outcome = avoid_sequence(loaded, code, sequence_at(code, end - code));
		if (outcome <= 0)
			return outcome;
		code++;
	}
	return 0;
}

/* Another module may hold an exported address as an immediate, and cannot change it. */
static int avoid_bad_exports(struct loaded *loaded)
{
	const Elf64_Sym *symbol;

	if (!loaded->mod->num_syms && !loaded->mod->num_gpl_syms)
		return 0;

	for_each_row(symbol, loaded->symbols) {
		u32 address = symbol->st_value, last = address;

		if (ELF64_ST_BIND(symbol->st_info) == STB_LOCAL || symbol->st_shndx == SHN_UNDEF)
			continue;
		if (ELF64_ST_TYPE(symbol->st_info) == STT_OBJECT)
			last += symbol->st_size;
		if (find_sequence((u8 *)&address, sizeof(address)))
			return reject(loaded, symbol);
		/* The importer's rewrite has dealt with the lowest byte. */
		for (address >>= 8; address <= last >> 8; address++)
			if (find_sequence((u8 *)&address, sizeof(address) - 1))
				return reject(loaded, symbol);
	}
	return 0;
}

/* Returns -EAGAIN if the module should be loaded elsewhere. */
int bulkhead_place_module(struct module *mod, const Elf64_Ehdr *elf,
			  struct bulkhead_placement *placement)
{
	struct loaded loaded = {
		.mod = mod,
		.elf = elf,
		.sections = (void *)elf + elf->e_shoff,
		.placement = placement,
	};

	for_each_section(loaded.symbols, &loaded)
		if (loaded.symbols->sh_type == SHT_SYMTAB)
			break;

	return avoid_sequences(&loaded, &mod->mem[MOD_TEXT]) ?:
	       avoid_sequences(&loaded, &mod->mem[MOD_INIT_TEXT]) ?: avoid_bad_exports(&loaded);
}

/* Called after each attempt to load a module. Returns true if there is to be another. */
bool bulkhead_next_placement(struct bulkhead_placement *placement)
{
	void __percpu **spacer = &placement->percpu_spacers[placement->attempts++];

	if (!placement->rejected) {
		while (spacer-- > placement->percpu_spacers)
			free_percpu(*spacer);
		return false;
	}

	/* The allocator is first-fit, so this takes the place that the module had. */
	if (placement->percpu_size)
		*spacer = __alloc_reserved_percpu(placement->percpu_size,
						  clamp_t(size_t, placement->percpu_align, 1,
							  PAGE_SIZE));
	WRITE_ONCE(module_offset, get_random_u32_below(MAX_OFFSET));
	WRITE_ONCE(data_offset, get_random_u32_below(MAX_OFFSET));
	bulkhead_modules_moved++;
	placement->rejected = false;
	placement->percpu_size = 0;
	return true;
}

/* Describe the address @code for a message, by section and by function. */
void bulkhead_name_place(const Elf64_Ehdr *elf, const u8 *code, char *buf, size_t size)
{
	struct loaded loaded = { .elf = elf, .sections = (void *)elf + elf->e_shoff };
	const Elf64_Shdr *text = section_at(&loaded, code), *table;
	const char *section_names = (void *)elf + loaded.sections[elf->e_shstrndx].sh_offset;
	const Elf64_Sym *symbol;
	int length;

	if (!text) {
		scnprintf(buf, size, "the padding between sections");
		return;
	}
	length = scnprintf(buf, size, "%s+%#llx", section_names + text->sh_name,
			   (Elf64_Addr)code - text->sh_addr);

	for_each_section(table, &loaded) {
		const char *names;

		if (table->sh_type != SHT_SYMTAB)
			continue;
		names = (void *)elf + loaded.sections[table->sh_link].sh_offset;
		for_each_row(symbol, table) {
			Elf64_Addr offset = (Elf64_Addr)code - symbol->st_value;

			if (ELF64_ST_TYPE(symbol->st_info) == STT_FUNC &&
			    offset < symbol->st_size) {
				scnprintf(buf + length, size - length, " (%s+%#llx)",
					  names + symbol->st_name, offset);
				return;
			}
		}
	}
}
