// SPDX-License-Identifier: GPL-2.0-only
/*
 * Patching static keys and static calls, in the three steps of text_poke_bp().
 * A patch replaces one of their instructions with another of the same size.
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

/* Whether the bytes of @patch from @from to @to may be written. */
static long check_write(struct monitor_cpu *cpu, const struct patch *patch, int from, int to)
{
	u8 window[MARGIN + LONGEST_SITE + MARGIN];
	int i;

	if (!monitor_may_change_text(patch->site, patch->size))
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

static long prepare(struct monitor_cpu *cpu, struct patch *patch, u64 site, u64 bytes, u64 size)
{
	if (!size || form_size(bytes) != size || form_size(site_bytes(site)) != size)
		return monitor_refuse(cpu, BULKHEAD_BAD_SITE, site, bytes);

	patch->site = site;
	patch->bytes = bytes;
	patch->size = size;
	return check_write(cpu, patch, 0, size);
}

/* The kernel cannot read text. This tells it only what it needs to patch a site. */
long monitor_describe_site(struct monitor_cpu *cpu, u64 site, u64 *description)
{
	u64 bytes = site_bytes(site);
	unsigned int size = form_size(bytes);

	if (!size || !monitor_may_change_text(site, size))
		return monitor_refuse(cpu, BULKHEAD_BAD_SITE, site, 0);
	*description = size | (size == LONGEST_SITE ? bytes & 0xff00 : 0);
	return 0;
}

long monitor_begin_patch(struct monitor_cpu *cpu, u64 site, u64 bytes, u64 size)
{
	long error;

	if (nr_patches == MAX_PATCHES)
		return monitor_refuse(cpu, BULKHEAD_BAD_REQUEST, site, bytes);
	error = prepare(cpu, &patches[nr_patches], site, bytes, size);
	if (error)
		return error;

	nr_patches++;
	write_byte(site, INT3);
	return 0;
}

long monitor_patch_tails(struct monitor_cpu *cpu)
{
	struct patch *patch;
	long error = 0;

	for (patch = patches; patch < patches + nr_patches; patch++)
		error = write(cpu, patch, 1, patch->size) ?: error;
	return error;
}

long monitor_patch_heads(struct monitor_cpu *cpu)
{
	struct patch *patch;
	long error = 0;

	for (patch = patches; patch < patches + nr_patches; patch++)
		error = write(cpu, patch, 0, 1) ?: error;
	nr_patches = 0;
	return error;
}

long monitor_patch_now(struct monitor_cpu *cpu, u64 site, u64 bytes, u64 size)
{
	struct patch patch;

	return prepare(cpu, &patch, site, bytes, size) ?: write(cpu, &patch, 0, size);
}
