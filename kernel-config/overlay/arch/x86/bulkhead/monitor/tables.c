// SPDX-License-Identifier: GPL-2.0-only
/*
 * Page-table updates. Whatever the kernel asks, these stay true:
 *
 *  - Only plain frames get new mappings, and the mappings of other frames stay.
 *  - A mapping is either the user's at every level, or not executable.
 *  - Only user tables get huge pages.
 *  - A PTE links only to a table of the next level and of the same half.
 *  - A kernel table is linked once and for good, so a kernel address names one
 *    PTE, and a PTE one address.
 */
#include "monitor.h"

#define ALLOWED		BULKHEAD_NR_VIOLATIONS

static bool hold_frame(unsigned long pfn, int type)
{
	if (pfn >= bulkhead_nr_frames)
		return type == FRAME_PLAIN && pfn < bulkhead_frame_limit;
	return count_mapping(&bulkhead_frames[pfn], type);
}

static void drop_frame(unsigned long pfn, int type)
{
	/* While this PTE is counted, the frame's type cannot change. */
	if (pfn < bulkhead_nr_frames && frame_type(pfn) == type)
		arch_atomic64_sub(FRAME_ONE_MAPPING, (atomic64_t *)&bulkhead_frames[pfn]);
}

static int check_leaf(int type, u64 old, u64 new)
{
	if (type == FRAME_USER_PTE)
		return new & _PAGE_PRESENT && !(new & _PAGE_USER) ? BULKHEAD_BAD_ENTRY : ALLOWED;

	if (old & _PAGE_PRESENT && (frame_type(entry_pfn(old)) != FRAME_PLAIN || entry_key(old)))
		return BULKHEAD_PINNED;
	if (!(new & _PAGE_PRESENT))
		return ALLOWED;
	if (!(new & _PAGE_NX))
		return BULKHEAD_EXECUTABLE;
	if (frame_type(entry_pfn(new)) != FRAME_PLAIN)
		return BULKHEAD_ALIAS;
	return new & _PAGE_USER || entry_key(new) ? BULKHEAD_BAD_ENTRY : ALLOWED;
}

static __always_inline long update_leaf(struct monitor_cpu *cpu, int type, u64 *entry, u64 keep,
					u64 set, u64 *old)
{
	bool is_checked = !weakened(BULKHEAD_WEAK_TABLES);

	/* The CPU may set the accessed and dirty bits meanwhile. */
	for (;;) {
		u64 new = updated_entry(*old, keep, set);
		bool was_mapped = *old & _PAGE_PRESENT, is_mapped = new & _PAGE_PRESENT;
		int verdict;

		if (new == *old)
			return 0;
		verdict = is_checked ? check_leaf(type, *old, new) : ALLOWED;
		if (verdict != ALLOWED)
			return monitor_refuse(cpu, verdict, (u64)entry, new);

		if (was_mapped && is_mapped && entry_pfn(*old) == entry_pfn(new))
			was_mapped = is_mapped = false;
		if (is_mapped && !hold_frame(entry_pfn(new), FRAME_PLAIN) && is_checked)
			return monitor_refuse(cpu, BULKHEAD_ALIAS, (u64)entry, new);

		if (arch_try_cmpxchg(entry, old, new)) {
			if (was_mapped)
				drop_frame(entry_pfn(*old), FRAME_PLAIN);
			return 0;
		}
		if (is_mapped)
			drop_frame(entry_pfn(new), FRAME_PLAIN);
	}
}

/* Turn a spare frame into an empty table of @type. The caller holds monitor_lock. */
static bool use_spare(unsigned long pfn, int type)
{
	unsigned int i;

	if (frame_type(pfn) != FRAME_SPARE)
		return false;

	zero_frame(pfn);
	if (type == FRAME_PGD)
		for (i = PTRS_PER_PGD / 2; i < PTRS_PER_PGD; i++)
			frame_address(pfn)[i] = bulkhead_kernel_pgd[i];
	/* The instruction gate for CR3 and updates to user tables read the type unlocked. */
	smp_store_release(&bulkhead_frames[pfn], type);
	return true;
}

/* The caller holds monitor_lock. */
static long link_kernel_table(struct monitor_cpu *cpu, int child, u64 *entry, u64 old, u64 new)
{
	if (new == old)
		return 0;
	/* Each PGD has its own copy of the kernel half, so that half never changes. */
	if (child == FRAME_KERNEL_PUD || old & _PAGE_PRESENT)
		return monitor_refuse(cpu, BULKHEAD_PINNED, (u64)entry, new);
	if (new & _PAGE_PRESENT && (new & _PAGE_PSE || !use_spare(entry_pfn(new), child)))
		return monitor_refuse(cpu, BULKHEAD_BAD_TABLE, (u64)entry, new);
	WRITE_ONCE(*entry, new);
	return 0;
}

/* Count what @entry points to, from a user table of @type: a table or a huge page. */
static int hold_target(int type, u64 entry)
{
	if (!(entry & _PAGE_PRESENT))
		return ALLOWED;
	if (!(entry & _PAGE_PSE))
		return hold_frame(entry_pfn(entry), type + 1) ? ALLOWED : BULKHEAD_BAD_TABLE;
	return monitor_hold_blocks(first_block(type, entry), blocks_per_entry(type)) ?
	       ALLOWED : BULKHEAD_ALIAS;
}

static void drop_target(int type, u64 entry)
{
	if (!(entry & _PAGE_PRESENT))
		return;
	if (entry & _PAGE_PSE)
		monitor_drop_blocks(first_block(type, entry), blocks_per_entry(type));
	else
		drop_frame(entry_pfn(entry), type + 1);
}

static long update_user_link(struct monitor_cpu *cpu, int type, u64 *entry, u64 keep, u64 set,
			     u64 *old)
{
	/* The CPU may set the accessed and dirty bits meanwhile. */
	for (;;) {
		u64 new = updated_entry(*old, keep, set);
		int verdict;

		if (new & _PAGE_PRESENT &&
		    (!(new & _PAGE_USER) || (type == FRAME_PGD && new & _PAGE_PSE)))
			verdict = BULKHEAD_BAD_TABLE;
		else
			verdict = hold_target(type, new);
		if (verdict != ALLOWED)
			return monitor_refuse(cpu, verdict, (u64)entry, new);

		if (arch_try_cmpxchg(entry, old, new)) {
			drop_target(type, *old);
			return 0;
		}
		drop_target(type, new);
	}
}

long monitor_update(struct monitor_cpu *cpu, u64 address, u64 keep, u64 set, u64 *old)
{
	int type = frame_type((address - bulkhead_direct_map) >> PAGE_SHIFT);
	int child = child_type(type, address % PAGE_SIZE / sizeof(u64));
	u64 *entry = (u64 *)address;
	long error;

	if (!is_table(type) || address % sizeof(u64))
		return monitor_refuse(cpu, BULKHEAD_BAD_TABLE, address, set);

	cpu->updates++;
	*old = READ_ONCE(*entry);
	if (type == FRAME_USER_PTE)
		return update_leaf(cpu, FRAME_USER_PTE, entry, keep, set, old);
	if (is_lower_user_table(child))
		return update_user_link(cpu, type, entry, keep, set, old);

	lock(&monitor_lock);
	*old = READ_ONCE(*entry);
	if (type == FRAME_KERNEL_PTE)
		error = update_leaf(cpu, FRAME_KERNEL_PTE, entry, keep, set, old);
	else
		error = link_kernel_table(cpu, child, entry, *old, updated_entry(*old, keep, set));
	unlock(&monitor_lock);
	return error;
}

/* A user table has its type before it is linked, since the split of a huge page fills it first. */
long monitor_make_table(struct monitor_cpu *cpu, u64 address, u64 type)
{
	if (type < FRAME_PGD || type > FRAME_USER_PTE ||
	    !use_spare((address - bulkhead_direct_map) >> PAGE_SHIFT, type))
		return monitor_refuse(cpu, type == FRAME_PGD ? BULKHEAD_BAD_PGD : BULKHEAD_BAD_TABLE,
				      address, 0);
	return 0;
}

long monitor_retire(struct monitor_cpu *cpu, u64 address)
{
	unsigned long pfn = (address - bulkhead_direct_map) >> PAGE_SHIFT;
	int type = frame_type(pfn);

	/* The word is the bare type only if nothing points to the table. */
	if (!is_lower_user_table(type) ||
	    arch_cmpxchg(&bulkhead_frames[pfn], type, FRAME_RETIRED) != type)
		return monitor_refuse(cpu, BULKHEAD_BAD_TABLE, address, 0);
	monitor_note_revocation();
	return 0;
}

long monitor_recycle(struct monitor_cpu *cpu, u64 address)
{
	unsigned long pfn = (address - bulkhead_direct_map) >> PAGE_SHIFT;

	if (frame_type(pfn) != FRAME_RETIRED)
		return monitor_refuse(cpu, BULKHEAD_BAD_TABLE, address, 0);
	if (monitor_require_flushes(cpu, address))
		return -EPERM;
	WRITE_ONCE(bulkhead_frames[pfn], FRAME_SPARE);
	return 0;
}
