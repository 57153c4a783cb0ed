// SPDX-License-Identifier: GPL-2.0-only
/*
 * Frames that only one address space may map. Such a frame has a PGD for its owner, and so
 * has each table on the way to it. Only a table with the same owner may point to one of
 * these, and such a PTE is written only under monitor_lock.
 */
#include "monitor.h"

static bool leads_to_secrets(unsigned long table)
{
	unsigned int i;

	for (i = 0; i < PTRS_PER_PTE; i++) {
		u64 entry = READ_ONCE(frame_address(table)[i]);

		if (entry & _PAGE_PRESENT && secret_owner(entry_pfn(entry)))
			return true;
	}
	return false;
}

static void set_owner(unsigned long pfn, u64 owner)
{
	u64 word = READ_ONCE(bulkhead_frames[pfn]);

	while (!arch_try_cmpxchg(&bulkhead_frames[pfn], &word, (u32)word | owner << FRAME_OWNER_SHIFT))
		;
}

/* A table keeps its owner until another needs it. Returns true if it has none. */
static bool set_free(unsigned long table)
{
	if (secret_owner(table) && !leads_to_secrets(table))
		set_owner(table, 0);
	return !secret_owner(table);
}

/* The type and the owner that the frame @pfn must have for @entry, in a user table of @type. */
u64 monitor_owned_target(const u64 *entry, unsigned long pfn, int type)
{
	u64 owner = secret_owner(direct_pfn((u64)entry));

	if (type == FRAME_USER_PTE)
		return FRAME_SECRET | owner << FRAME_OWNER_SHIFT;
	if (frame_type(pfn) != type + 1 || (secret_owner(pfn) != owner && set_free(pfn)))
		owner = 0;
	return (type + 1) | owner << FRAME_OWNER_SHIFT;
}

/* Give @owner the table that @link points to, if nothing else does. Returns its PFN, or 0. */
static unsigned long own_table(const u64 *link, int type, u64 owner)
{
	u64 entry = READ_ONCE(*link), alone = type + FRAME_ONE_MAPPING;
	unsigned long table = entry_pfn(entry);

	if ((entry & (_PAGE_PRESENT | _PAGE_PSE)) != _PAGE_PRESENT)
		return 0;
	if (secret_owner(table) == owner)
		return table;
	if (!set_free(table) ||
	    arch_cmpxchg(&bulkhead_frames[table], alone, alone | owner << FRAME_OWNER_SHIFT) != alone)
		return 0;
	/* Another CPU may have moved the table just before it got its owner. */
	if (!((READ_ONCE(*link) ^ entry) & ~_PAGE_ACCESSED))
		return table;
	set_owner(table, 0);
	return 0;
}

long monitor_keep_secret(struct monitor_cpu *cpu, u64 pfn, u64 pgd, u64 address)
{
	unsigned long table = frame_type(pgd) == FRAME_PGD && pgd <= U32_MAX ? pgd : 0;
	int type = FRAME_USER_PUD, shift = PGDIR_SHIFT;

	if (address >> ADDRESS_SIGN_BIT || pfn >= bulkhead_nr_frames)
		table = 0;
	for (; table && type <= FRAME_USER_PTE; type++, shift -= LEVEL_BITS)
		table = own_table(&frame_address(table)[address >> shift & (PTRS_PER_PTE - 1)], type,
				  pgd);

	if (table && frame_type(pfn) == FRAME_PLAIN && monitor_take_frame(cpu, pfn, 0, FRAME_SECRET))
		set_owner(pfn, pgd);
	if (!table || frame_type(pfn) != FRAME_SECRET || secret_owner(pfn) != pgd)
		return monitor_refuse(cpu, BULKHEAD_BAD_SECRET, address, pfn);
	return 0;
}

long monitor_wipe_secret(struct monitor_cpu *cpu, u64 pfn)
{
	/* The frame has no mapping, so it borrows this one, with a key that lets nobody read. */
	static u8 window[PAGE_SIZE] __aligned(PAGE_SIZE);
	u64 *leaf = kernel_leaf((unsigned long)window), own = *leaf;

	if (frame_type(pfn) != FRAME_SECRET || (u32)READ_ONCE(bulkhead_frames[pfn]) != FRAME_SECRET)
		return monitor_refuse(cpu, BULKHEAD_BAD_SECRET, 0, pfn);

	WRITE_ONCE(*leaf, with_key(own + ((pfn - entry_pfn(own)) << PAGE_SHIFT), BULKHEAD_KEY_TEXT));
	invalidate_page((unsigned long)window);
	zero_words(window, PAGE_SIZE / sizeof(u64));
	WRITE_ONCE(*leaf, own);
	invalidate_page((unsigned long)window);

	monitor_give_back_frame(pfn);
	return 0;
}
