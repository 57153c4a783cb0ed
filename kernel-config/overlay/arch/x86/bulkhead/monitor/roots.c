// SPDX-License-Identifier: GPL-2.0-only
/*
 * No check can follow a write to CR3, so the kernel has none. Each CPU keeps one root, and
 * a context switch copies the user half of a PGD into it. The copies are not counted as
 * links: they change before a link is dropped.
 */
#include "monitor.h"

long monitor_switch_root(struct monitor_cpu *cpu, u64 address)
{
	if (!cpu->root || frame_type(address >> PAGE_SHIFT) != FRAME_PGD)
		return monitor_refuse(cpu, BULKHEAD_BAD_PGD, 0, address);

	lock(&cpu->root_lock);
	/* Either the copy has an update, or monitor_update_roots() finds this CPU. */
	arch_xchg(&cpu->pgd, frame_address(address >> PAGE_SHIFT));
	copy_words(cpu->root, cpu->pgd, PTRS_PER_PGD / 2);
	unlock(&cpu->root_lock);

	if (bulkhead_has_invpcid)
		invpcid_flush_all_nonglobals();
	else
		monitor_flush(cpu);
	return 0;
}

/* Call this after an atomic update of @entry, in the user half of a PGD. */
void monitor_update_roots(const u64 *entry)
{
	unsigned int index = (u64)entry % PAGE_SIZE / sizeof(u64);
	struct monitor_cpu *cpu;

	for (cpu = bulkhead_cpus; cpu < bulkhead_cpus + bulkhead_nr_cpus; cpu++) {
		if (READ_ONCE(cpu->pgd) != entry - index)
			continue;
		lock(&cpu->root_lock);
		WRITE_ONCE(cpu->root[index], READ_ONCE(cpu->pgd[index]));
		unlock(&cpu->root_lock);
	}
}
