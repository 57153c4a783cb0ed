// SPDX-License-Identifier: GPL-2.0-only
/*
 * Page-table updates. Whatever the kernel asks, these stay true:
 *
 *  - Only plain frames get new mappings, and the mappings of other frames stay. The
 *    exceptions are the first MiB, read-only, and a secret frame, for its owner.
 *  - A mapping is either the user's at every level, or not executable.
 *  - Only user tables get huge pages.
 *  - A PTE links only to a table of the next level and of the same half.
 *  - A kernel table is linked once and for good, so a kernel address names one
 *    PTE, and a PTE one address.
 */
#include "monitor.h"

#define ALLOWED		BULKHEAD_NR_VIOLATIONS

static int check_leaf(int type, u64 old, u64 new)
{
	if (type == FRAME_USER_PTE)
		return new & _PAGE_PRESENT && !(new & _PAGE_USER) ? BULKHEAD_BAD_ENTRY : ALLOWED;

	if (old & _PAGE_PRESENT && (!is_counted(frame_type(entry_pfn(old))) || entry_key(old)))
		return BULKHEAD_PINNED;
	if (!(new & _PAGE_PRESENT))
		return ALLOWED;
	if (!(new & _PAGE_NX))
		return BULKHEAD_EXECUTABLE;
	if (!is_counted(frame_type(entry_pfn(new))))
		return BULKHEAD_ALIAS;
	return new & _PAGE_USER || entry_key(new) ? BULKHEAD_BAD_ENTRY : ALLOWED;
}

/* @target is as for count_mapping(). Returns ALLOWED or the kind of violation. */
static __always_inline int update_leaf(int type, u64 *entry, u64 keep, u64 set, u64 *old, u64 target)
{
	bool is_checked = !weakened(BULKHEAD_WEAK_TABLES);

	/* The CPU may set the accessed and dirty bits meanwhile. */
	for (;;) {
		u64 new = updated_entry(*old, keep, set);
		bool was_mapped = *old & _PAGE_PRESENT, is_mapped = new & _PAGE_PRESENT;
		bool is_low = entry_pfn(new) < LOW_FRAMES && is_mapped &&
			      frame_type(entry_pfn(new)) == FRAME_LOW;
		int verdict;

		/* Drivers map the firmware's tables as writable, and only read them. */
		if (unlikely(is_low))
			new &= ~(_PAGE_RW | _PAGE_DIRTY);
		if (new == *old)
			return ALLOWED;
		verdict = is_checked ? check_leaf(type, *old, new) : ALLOWED;
		if (verdict != ALLOWED)
			return verdict;

		if (was_mapped && is_mapped && entry_pfn(*old) == entry_pfn(new))
			was_mapped = is_mapped = false;
		if (is_mapped && !hold_frame(entry_pfn(new), is_low ? FRAME_LOW : target) && is_checked)
			return BULKHEAD_ALIAS;

		if (arch_try_cmpxchg(entry, old, new)) {
			if (was_mapped && (is_checked || is_counted(frame_type(entry_pfn(*old)))))
				drop_frame(entry_pfn(*old));
			return ALLOWED;
		}
		if (is_mapped)
			drop_frame(entry_pfn(new));
	}
}

/* Turn a spare frame into an empty table of @type. The caller holds monitor_lock. */
static bool use_spare(unsigned long pfn, int type)
{
	unsigned int i;

	if (frame_type(pfn) != FRAME_SPARE)
		return false;

	zero_frame(pfn);
	if (is_dma_table(type))
		write_back(frame_address(pfn), PAGE_SIZE);
	if (type == FRAME_PGD)
		for (i = PTRS_PER_PGD / 2; i < PTRS_PER_PGD; i++)
			frame_address(pfn)[i] = bulkhead_kernel_pgd[i];
	/* The instruction gate for CR3 and updates to user tables read the type unlocked. */
	smp_store_release(&bulkhead_frames[pfn], type);
	return true;
}

/* The caller holds monitor_lock. */
static int link_kernel_table(int child, u64 *entry, u64 old, u64 new)
{
	if (new == old)
		return ALLOWED;
	/* Each PGD has its own copy of the kernel half, so that half never changes. */
	if (child == FRAME_KERNEL_PUD || old & _PAGE_PRESENT)
		return BULKHEAD_PINNED;
	if (new & _PAGE_PRESENT && (new & _PAGE_PSE || !use_spare(entry_pfn(new), child)))
		return BULKHEAD_BAD_TABLE;
	WRITE_ONCE(*entry, new);
	return ALLOWED;
}

/* Count what @entry points to, from a user table of @type: a table or a huge page. */
static int hold_target(int type, u64 entry, u64 target)
{
	if (!(entry & _PAGE_PRESENT))
		return ALLOWED;
	if (!(entry & _PAGE_USER) || (type == FRAME_PGD && entry & _PAGE_PSE))
		return BULKHEAD_BAD_TABLE;
	if (!(entry & _PAGE_PSE))
		return hold_frame(entry_pfn(entry), target) ? ALLOWED : BULKHEAD_BAD_TABLE;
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
		drop_frame(entry_pfn(entry));
}

static int update_user_link(int type, u64 *entry, u64 keep, u64 set, u64 *old, u64 target)
{
	/* The CPU may set the accessed and dirty bits meanwhile. */
	for (;;) {
		u64 new = updated_entry(*old, keep, set);
		int verdict = hold_target(type, new, target);

		if (verdict != ALLOWED)
			return verdict;
		if (arch_try_cmpxchg(entry, old, new))
			break;
		drop_target(type, new);
	}
	if (type == FRAME_PGD)
		monitor_update_roots(entry);
	drop_target(type, *old);
	return ALLOWED;
}

/* A PTE of the kernel's half, or one that leads to a secret. */
static noinline long update_locked(struct monitor_cpu *cpu, int type, u64 *entry, u64 keep, u64 set,
				   u64 *old)
{
	int child = child_type(type, (u64)entry % PAGE_SIZE / sizeof(u64)), verdict;
	u64 new, target = FRAME_PLAIN;

	lock(&monitor_lock);
	*old = READ_ONCE(*entry);
	new = updated_entry(*old, keep, set);
	if (type == FRAME_USER_PTE || is_lower_user_table(child))
		target = monitor_owned_target(entry, entry_pfn(new), type);

	if (holds_leaves(type))
		verdict = update_leaf(type, entry, keep, set, old, target);
	else if (is_lower_user_table(child))
		verdict = update_user_link(type, entry, keep, set, old, target);
	else
		verdict = link_kernel_table(child, entry, *old, new);
	unlock(&monitor_lock);
	return verdict == ALLOWED ? 0 : monitor_refuse(cpu, verdict, (u64)entry, new);
}

long monitor_update(struct monitor_cpu *cpu, u64 address, u64 keep, u64 set, u64 *old)
{
	int type = frame_type(direct_pfn(address));
	u64 *entry = (u64 *)address;

	if (!is_table(type) || address % sizeof(u64))
		return monitor_refuse(cpu, BULKHEAD_BAD_TABLE, address, set);

	cpu->updates++;
	*old = READ_ONCE(*entry);
	if (type == FRAME_USER_PTE) {
		if (update_leaf(FRAME_USER_PTE, entry, keep, set, old, FRAME_PLAIN) == ALLOWED)
			return 0;
	} else if (is_lower_user_table(child_type(type, address % PAGE_SIZE / sizeof(u64)))) {
		if (update_user_link(type, entry, keep, set, old, type + 1) == ALLOWED)
			return 0;
	}
	return update_locked(cpu, type, entry, keep, set, old);
}

/* A user table has its type before it is linked, since the split of a huge page fills it first. */
long monitor_make_table(struct monitor_cpu *cpu, u64 address, u64 type)
{
	if (((type < FRAME_PGD || type > FRAME_USER_PTE) &&
	     (type < FRAME_DMA_PTE || type > FRAME_DMA_ROOT)) ||
	    !use_spare(direct_pfn(address), type))
		return monitor_refuse(cpu, type == FRAME_PGD ? BULKHEAD_BAD_PGD : BULKHEAD_BAD_TABLE,
				      address, 0);
	return 0;
}

long monitor_retire(struct monitor_cpu *cpu, u64 address)
{
	unsigned long pfn = direct_pfn(address);
	int type = frame_type(pfn);
	u64 unlinked = type | (u64)secret_owner(pfn) << FRAME_OWNER_SHIFT;

	if (!is_lower_user_table(type) ||
	    arch_cmpxchg(&bulkhead_frames[pfn], unlinked, FRAME_RETIRED) != unlinked)
		return monitor_refuse(cpu, BULKHEAD_BAD_TABLE, address, 0);
	monitor_note_revocation();
	return 0;
}

long monitor_recycle(struct monitor_cpu *cpu, u64 address)
{
	unsigned long pfn = direct_pfn(address);

	if (frame_type(pfn) != FRAME_RETIRED)
		return monitor_refuse(cpu, BULKHEAD_BAD_TABLE, address, 0);
	if (monitor_require_flushes(cpu, address))
		return -EPERM;
	WRITE_ONCE(bulkhead_frames[pfn], FRAME_SPARE);
	return 0;
}
