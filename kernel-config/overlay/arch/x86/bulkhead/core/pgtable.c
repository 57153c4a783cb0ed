// SPDX-License-Identifier: GPL-2.0-only
/*
 * The page-table accessors.
 *
 * In lazy MMU mode, updates to user PTEs gather in this CPU's mailbox. Their caller
 * holds a page-table lock, so it stays on the CPU. With init_mm it may sleep instead,
 * which is why the mode belongs to the task, and kernel tables are never batched.
 */
#include <linux/export.h>
#include <linux/mm.h>
#include <linux/sched/task_stack.h>

#include "core.h"

/* In thread_info.status, beside TS_COMPAT. */
#define TS_LAZY_MMU	0x0100

DEFINE_PER_CPU(unsigned long [BULKHEAD_RUN_KINDS], bulkhead_run_ends);
DEFINE_PER_CPU_PAGE_ALIGNED(u64 [PTRS_PER_PTE], bulkhead_new_ptes);
static DEFINE_PER_CPU(bool, has_runs);

static bool is_lazy(void)
{
	return current_thread_info()->status & TS_LAZY_MMU && in_task();
}

static bool is_user_pte(const void *entry)
{
	return frame_type(((unsigned long)entry - bulkhead_direct_map) >> PAGE_SHIFT) ==
	       FRAME_USER_PTE;
}

static void end_run(struct bulkhead_mailbox *mailbox, int kind)
{
	if (mailbox->nr_runs[kind])
		mailbox->runs[kind][mailbox->nr_runs[kind] - 1].end =
			raw_cpu_read(bulkhead_run_ends[kind]);
	raw_cpu_write(bulkhead_run_ends[kind], 0);
}

static void send_runs(unsigned long ip)
{
	struct bulkhead_mailbox *mailbox = this_cpu_ptr(&bulkhead_mailbox);

	end_run(mailbox, BULKHEAD_CLEARS);
	end_run(mailbox, BULKHEAD_WRPROTECTS);
	end_run(mailbox, BULKHEAD_SETS);
	bulkhead_request_from(ip, BULKHEAD_UPDATE_BATCH);
	memset(mailbox->nr_runs, 0, sizeof(mailbox->nr_runs));
	raw_cpu_write(has_runs, false);
}

static __always_inline void send_waiting_runs(unsigned long ip)
{
	if (raw_cpu_read(has_runs) && in_task())
		send_runs(ip);
}

void arch_flush_lazy_mmu_mode(void)
{
	send_waiting_runs(_RET_IP_);
}

void arch_enter_lazy_mmu_mode(void)
{
	if (bulkhead_active())
		current_thread_info()->status |= TS_LAZY_MMU;
}

void arch_leave_lazy_mmu_mode(void)
{
	current_thread_info()->status &= ~TS_LAZY_MMU;
	send_waiting_runs(_RET_IP_);
}

static void add_run(int kind, pte_t *ptep, unsigned int nr, unsigned long ip)
{
	struct bulkhead_mailbox *mailbox = this_cpu_ptr(&bulkhead_mailbox);
	unsigned long start = (unsigned long)ptep;

	if (raw_cpu_read(bulkhead_run_ends[kind]) != start) {
		/* bulkhead_new_ptes has room for one table. */
		if (mailbox->nr_runs[kind] == RUNS_PER_KIND ||
		    (mailbox->nr_runs[kind] && (mailbox->runs[kind][0].start ^ start) & PAGE_MASK))
			send_runs(ip);
		end_run(mailbox, kind);
		mailbox->runs[kind][mailbox->nr_runs[kind]++].start = start;
		raw_cpu_write(has_runs, true);
	}
	raw_cpu_write(bulkhead_run_ends[kind], (unsigned long)(ptep + nr));
}

/*
 * Make the update without the monitor, or return false if the monitor is on.
 * Interrupts are off so that lock-down cannot come between the test and the store.
 */
static noinline bool update_directly(u64 *entry, u64 keep, u64 set, u64 *old)
{
	unsigned long flags = native_save_fl();
	bool is_direct;

	native_irq_disable();
	is_direct = !bulkhead_active();
	if (is_direct) {
		*old = READ_ONCE(*entry);
		while (!try_cmpxchg(entry, old, updated_entry(*old, keep, set)))
			;
	}
	if (flags & X86_EFLAGS_IF)
		native_irq_enable();
	return is_direct;
}

static noinline u64 update_before_lock_down(u64 *entry, u64 keep, u64 set, unsigned long ip)
{
	u64 old;

	if (update_directly(entry, keep, set, &old))
		return old;
	return bulkhead_call(BULKHEAD_UPDATE, (u64)entry, keep, set, ip).value;
}

/* Returns the old value. */
static __always_inline u64 update(void *entry, u64 keep, u64 set, unsigned long ip)
{
	if (!bulkhead_active())
		return update_before_lock_down(entry, keep, set, ip);

	send_waiting_runs(ip);
	return bulkhead_request_from(ip, BULKHEAD_UPDATE, .update.entry = (u64)entry,
				     .update.keep = keep, .update.set = set).value;
}

void bulkhead_write_entry(void *entry, u64 value)
{
	/* The split of a huge page links its table to a local variable first. */
	if (bulkhead_active() && object_is_on_stack(entry))
		*(u64 *)entry = value;
	else
		update(entry, 0, value, _RET_IP_);
}
EXPORT_SYMBOL(bulkhead_write_entry);

u64 bulkhead_exchange_entry(void *entry, u64 value)
{
	return update(entry, 0, value, _RET_IP_);
}
EXPORT_SYMBOL(bulkhead_exchange_entry);

bool bulkhead_age_entry(void *entry)
{
	return READ_ONCE(*(u64 *)entry) & _PAGE_ACCESSED &&
	       update(entry, ~_PAGE_ACCESSED, 0, _RET_IP_) & _PAGE_ACCESSED;
}

static noinline void set_many(pte_t *ptep, pte_t pte, unsigned int nr, unsigned long ip)
{
	u64 *value;

	if (!bulkhead_active() || !is_user_pte(ptep)) {
		for (; nr; nr--, pte = pte_next_pfn(pte))
			update(ptep++, 0, pte_val(pte), ip);
		return;
	}

	add_run(BULKHEAD_SETS, ptep, nr, ip);
	value = this_cpu_ptr(&bulkhead_new_ptes[offset_in_page(ptep) / sizeof(pte)]);
	for (; nr; nr--, pte = pte_next_pfn(pte))
		*value++ = pte_val(pte);
	if (!is_lazy())
		send_runs(ip);
}

void bulkhead_set_ptes(pte_t *ptep, pte_t pte, unsigned int nr)
{
	if (nr == 1 && !is_lazy())
		update(ptep, 0, pte_val(pte), _RET_IP_);
	else
		set_many(ptep, pte, nr, _RET_IP_);
}
EXPORT_SYMBOL(bulkhead_set_ptes);

pte_t bulkhead_clear_pte(pte_t *ptep, bool exiting)
{
	pte_t pte = READ_ONCE(*ptep);

	/* The caller needs the final value, which is known if no CPU can still set a bit. */
	if (is_lazy() && is_user_pte(ptep) &&
	    (exiting || !(pte_val(pte) & _PAGE_PRESENT) ||
	     (pte_young(pte) && (pte_dirty(pte) || !pte_write(pte))))) {
		add_run(BULKHEAD_CLEARS, ptep, 1, _RET_IP_);
		return pte;
	}
	return native_make_pte(update(ptep, 0, 0, _RET_IP_));
}
EXPORT_SYMBOL(bulkhead_clear_pte);

void bulkhead_wrprotect_entry(void *entry)
{
	if (is_lazy() && is_user_pte(entry))
		add_run(BULKHEAD_WRPROTECTS, entry, 1, _RET_IP_);
	else
		update(entry, KEEP_ALL_BUT_WRITE, 0, _RET_IP_);
}
EXPORT_SYMBOL(bulkhead_wrprotect_entry);
