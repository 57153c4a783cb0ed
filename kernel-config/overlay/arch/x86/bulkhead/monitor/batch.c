// SPDX-License-Identifier: GPL-2.0-only
/*
 * Runs of updates to user PTEs, as fork and exit make them by the thousand. These loops
 * take the usual case, and leave any other to monitor_update().
 */
#include "monitor.h"

/* A user PTE maps only a frame whose mappings are counted. */
static __always_inline void drop(u64 *frames, unsigned long nr_frames, u64 old)
{
	if (old & _PAGE_PRESENT && entry_pfn(old) < nr_frames)
		arch_atomic64_sub(FRAME_ONE_MAPPING, (atomic64_t *)&frames[entry_pfn(old)]);
}

static void clear_run(u64 *entry, const u64 *end)
{
	unsigned long nr_frames = bulkhead_nr_frames;
	u64 *frames = bulkhead_frames;

	for (; entry < end; entry++)
		drop(frames, nr_frames, arch_xchg(entry, 0));
}

static void wrprotect_run(u64 *entry, const u64 *end)
{
	for (; entry < end; entry++) {
		u64 old = READ_ONCE(*entry);

		while (!arch_try_cmpxchg(entry, &old, write_protected(old)))
			;
	}
}

static long set_run(struct monitor_cpu *cpu, u64 *entry, const u64 *end)
{
	const u64 *value = &cpu->new_ptes[(u64)entry % PAGE_SIZE / sizeof(u64)];
	unsigned long nr_frames = bulkhead_nr_frames;
	u64 *frames = bulkhead_frames, old;
	long error = 0;

	for (; entry < end; entry++, value++) {
		u64 new = READ_ONCE(*value);
		unsigned long pfn = entry_pfn(new);

		if (likely(!(~new & (_PAGE_PRESENT | _PAGE_USER)) && pfn < nr_frames &&
			   count_mapping(&frames[pfn], FRAME_PLAIN))) {
			drop(frames, nr_frames, arch_xchg(entry, new));
		} else {
			cpu->updates--;
			error = monitor_update(cpu, (u64)entry, 0, new, &old) ?: error;
		}
	}
	return error;
}

static long update_run(struct monitor_cpu *cpu, int kind, u64 start, u64 end)
{
	if (frame_type(direct_pfn(start)) != FRAME_USER_PTE ||
	    start % sizeof(u64) || end - start > PAGE_SIZE - start % PAGE_SIZE)
		return monitor_refuse(cpu, BULKHEAD_BAD_TABLE, start, end);

	cpu->updates += (end - start) / sizeof(u64);
	if (kind == BULKHEAD_SETS)
		return set_run(cpu, (u64 *)start, (u64 *)end);
	if (kind == BULKHEAD_CLEARS)
		clear_run((u64 *)start, (u64 *)end);
	else
		wrprotect_run((u64 *)start, (u64 *)end);
	return 0;
}

/* Another CPU can change the mailbox, so each word of it is read once. */
long monitor_update_batch(struct monitor_cpu *cpu)
{
	struct pte_run *run;
	long error = 0;
	u32 count;
	int kind;

	for (kind = 0; kind < BULKHEAD_RUN_KINDS; kind++) {
		count = READ_ONCE(cpu->mailbox->nr_runs[kind]);
		if (count > RUNS_PER_KIND)
			return monitor_refuse(cpu, BULKHEAD_BAD_REQUEST, kind, count);
		for (run = cpu->mailbox->runs[kind]; count; count--, run++)
			if (update_run(cpu, kind, READ_ONCE(run->start), READ_ONCE(run->end)))
				error = -EPERM;
	}
	return error;
}
