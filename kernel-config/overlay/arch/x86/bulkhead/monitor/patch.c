// SPDX-License-Identifier: GPL-2.0-only
/*
 * Patching static keys and static calls, in the three steps of text_poke_bp().
 * A patch replaces the instruction at a listed site with another of the same size.
 * Every step is scanned with its neighbours, as they are at that moment.
 */
#include "monitor.h"
#include "../shared/sequences.h"

#define LONGEST_SITE	6
#define MARGIN		SEQUENCE_MARGIN
#define MAX_PATCHES	256	/* as many as text_poke_queue() gathers */

struct patch {
	unsigned long site;
	u64 bytes;		/* in little-endian order */
	unsigned int size;
};

static const struct form {
	u64 mask, bytes;
	unsigned int size;
} forms[] = {
	{ 0xffff,	0x9066,		2 },	/* nop */
	{ 0xff,		0xeb,		2 },	/* jmp */
	{ 0xffffffffff,	0x0000441f0f,	5 },	/* nop */
	{ 0xfe,		0xe8,		5 },	/* call, jmp */
	{ 0xffffffffff,	0xc0312e2e2e,	5 },	/* xor %eax, %eax */
	{ 0xffffffffff,	0xccccccccc3,	5 },	/* ret */
	{ 0xffffffffff,	0x909090ccc3,	5 },	/* ret, in a static call's trampoline */
	{ 0xf0ff,	0x800f,		6 },	/* jcc */
};

static struct patch patches[MAX_PATCHES];
static unsigned int nr_patches;
static bool has_tails;

/* The size of the instruction that @bytes start with, or 0 if it is not in forms[]. */
static unsigned int form_size(u64 bytes)
{
	const struct form *form;

	for (form = forms; form < forms + ARRAY_SIZE(forms); form++)
		if ((bytes & form->mask) == form->bytes)
			return form->size;
	return 0;
}

static u64 site_bytes(unsigned long site)
{
	u64 bytes = 0;
	int i;

	for (i = LONGEST_SITE - 1; i >= 0; i--)
		bytes = bytes << 8 | monitor_read_text(site + i);
	return bytes;
}

/* The text at @page is going. A site may reach into it from the page before. */
void monitor_forget_sites(unsigned long page)
{
	unsigned long address, pfn;
	unsigned int site, i;

	for (address = page - PAGE_SIZE; address <= page; address += PAGE_SIZE) {
		pfn = type_at(address) == FRAME_TEXT ? entry_pfn(*kernel_leaf(address)) : 0;
		while (pfn && (site = first_site(pfn))) {
			set_first_site(pfn, bulkhead_sites[site].next);
			bulkhead_sites[site].next = bulkhead_free_site;
			bulkhead_free_site = site;
			bulkhead_sites_used--;
		}
	}
	for (i = nr_patches; i--;)
		if (patches[i].site - (page - LONGEST_SITE) < PAGE_SIZE + LONGEST_SITE)
			patches[i] = patches[--nr_patches];
}

/* The JIT's pages take any code, so any place in them is as good as a static call. */
static const struct patch_site *find_site(unsigned long address, unsigned int size)
{
	static const struct patch_site any;
	unsigned int site;

	if (!monitor_may_change_text(address, size))
		return NULL;
	if (type_at(address) == FRAME_JIT || weakened(BULKHEAD_WEAK_SITES))
		return &any;
	for (site = first_site(entry_pfn(*kernel_leaf(address))); site; site = bulkhead_sites[site].next)
		if (bulkhead_sites[site].offset == address % PAGE_SIZE)
			return &bulkhead_sites[site];
	return NULL;
}

/* A static key has a nop, or a jump to its own target. */
static bool suits_key(const struct patch *patch, u32 target)
{
	s32 displacement = patch->size == 2 ? (s8)(patch->bytes >> 8) : (s32)(patch->bytes >> 8);
	u8 opcode = patch->bytes;

	if (opcode == 0xeb || opcode == 0xe9)
		return (u32)(patch->site + patch->size + displacement) == target;
	return patch->size != LONGEST_SITE && (opcode == 0x66 || opcode == 0x0f);
}

/* Whether the bytes of @patch from @from to @to may be written. */
static long check_write(struct monitor_cpu *cpu, const struct patch *patch, int from, int to)
{
	const struct patch_site *site = find_site(patch->site, patch->size);
	u8 window[MARGIN + LONGEST_SITE + MARGIN];
	int i;

	if (!site || (site->target && !suits_key(patch, site->target)))
		return monitor_refuse(cpu, BULKHEAD_BAD_SITE, patch->site, patch->bytes);

	for (i = -MARGIN; i < to + MARGIN; i++)
		window[MARGIN + i] = i >= from && i < to ? patch->bytes >> 8 * i :
							   monitor_read_text(patch->site + i);
	if (find_sequence(window, MARGIN + to + MARGIN) && !weakened(BULKHEAD_WEAK_SCAN))
		return monitor_refuse(cpu, BULKHEAD_SEQUENCE, patch->site, patch->bytes);
	return 0;
}

static void write_byte(unsigned long address, u8 byte)
{
	monitor_write_text(address, &byte, 1);
}

static long write(struct monitor_cpu *cpu, const struct patch *patch, int from, int to)
{
	long error = check_write(cpu, patch, from, to);
	int i;

	if (error)
		return error;
	/* Old and new bytes side by side could spell what neither does. */
	for (i = from + 1; i < to; i++)
		write_byte(patch->site + i, INT3);
	for (i = from; i < to; i++)
		write_byte(patch->site + i, patch->bytes >> 8 * i);
	return 0;
}

/* The kernel cannot read text. This tells it only what it needs to patch a site. */
long monitor_describe_site(struct monitor_cpu *cpu, u64 site, u64 *description)
{
	u64 bytes = site_bytes(site);
	unsigned int size = form_size(bytes);

	if (!size || !find_site(site, size))
		return monitor_refuse(cpu, BULKHEAD_BAD_SITE, site, 0);
	*description = size | (size == LONGEST_SITE ? bytes & 0xff00 : 0);
	return 0;
}

long monitor_begin_patch(struct monitor_cpu *cpu, u64 site, u64 bytes, u64 size)
{
	const struct patch patch = { site, bytes, size };

	if (nr_patches == MAX_PATCHES)
		return monitor_refuse(cpu, BULKHEAD_BAD_REQUEST, site, bytes);
	if (!size || form_size(bytes) != size || form_size(site_bytes(site)) != size)
		return monitor_refuse(cpu, BULKHEAD_BAD_SITE, site, bytes);
	if (check_write(cpu, &patch, 0, size))
		return -EPERM;

	patches[nr_patches++] = patch;
	has_tails = false;
	write_byte(site, INT3);
	return 0;
}

/* A head before an old tail would lead anywhere, so the last step writes whatever is missing. */
long monitor_continue_patches(struct monitor_cpu *cpu, bool is_last)
{
	struct patch *patch;
	long error = 0;

	for (patch = patches; patch < patches + nr_patches; patch++)
		error = write(cpu, patch, !is_last, is_last && has_tails ? 1 : patch->size) ?: error;
	has_tails = !error;
	if (is_last)
		nr_patches = 0;
	return error;
}
