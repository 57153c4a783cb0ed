// SPDX-License-Identifier: GPL-2.0-only
/*
 * A right that a PTE no longer gives lives on in the TLBs. The kernel sends the IPIs
 * that flush them, but the monitor does not take its word: each CPU has to flush in
 * here.
 */
#include "monitor.h"

/* Lock-down is the first. */
static u64 revocations = 1;

/* Call this after the PTEs have changed, or a flush that came too early would count. */
void monitor_note_revocation(void)
{
	/* Pairs with monitor_flush(). */
	smp_store_release(&revocations, revocations + 1);
}

void monitor_flush(struct monitor_cpu *cpu)
{
	/* Pairs with monitor_note_revocation(). */
	u64 seen = smp_load_acquire(&revocations);
	unsigned long cr4 = native_read_cr4();

	monitor_write_cr4(cr4 ^ X86_CR4_PGE);
	monitor_write_cr4(cr4);
	WRITE_ONCE(cpu->flushed, seen);
}

long monitor_require_flushes(struct monitor_cpu *cpu, u64 address)
{
	unsigned int i;

	for (i = 0; i < bulkhead_nr_cpus; i++)
		if (bulkhead_cpus[i].is_started && READ_ONCE(bulkhead_cpus[i].flushed) < revocations)
			return monitor_refuse(cpu, BULKHEAD_STALE_TLB, address, i);
	return 0;
}
