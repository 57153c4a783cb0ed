// SPDX-License-Identifier: GPL-2.0-only
/* Making each CPU's fixed root, and standing in for the writes to CR3. See monitor/roots.c. */
#include <linux/mm.h>
#include <asm/tlbflush.h>

#include "core.h"

/* The root, and the tables on the way to its private page. */
#define NR_LEVELS	4

bool bulkhead_prepare_root(unsigned int cpu, void *private_page)
{
	u64 *tables = (u64 *)__get_free_pages(GFP_KERNEL | __GFP_ZERO, get_order(NR_LEVELS * PAGE_SIZE));
	int level;

	BUILD_BUG_ON(PRIVATE_PAGE % PGDIR_SIZE);
	if (!tables || WARN_ON(bulkhead_kernel_pgd[pgd_index(PRIVATE_PAGE)]))
		return false;

	for (level = 1; level < NR_LEVELS - 1; level++)
		tables[level * PTRS_PER_PTE] = __pa(&tables[(level + 1) * PTRS_PER_PTE]) | _KERNPG_TABLE;
	tables[level * PTRS_PER_PTE] = with_key(__pa(private_page) | __PAGE_KERNEL,
						BULKHEAD_KEY_TRANSIT);
	bulkhead_cpus[cpu].root = tables;
	return true;
}

/* This CPU's last write to CR3. It switches to no other task before lock-down. */
void bulkhead_load_root(void)
{
	struct monitor_cpu *cpu = &bulkhead_cpus[smp_processor_id()];

	cpu->pgd = __va(read_cr3_pa());
	copy_page(cpu->root, cpu->pgd);
	cpu->root[pgd_index(PRIVATE_PAGE)] = __pa(&cpu->root[PTRS_PER_PTE]) | _KERNPG_TABLE;
	native_write_cr3(__pa(cpu->root));
}

void bulkhead_set_root_types(unsigned int cpu)
{
	bulkhead_set_type(bulkhead_cpus[cpu].root, NR_LEVELS * PAGE_SIZE, FRAME_MONITOR);
}

/* Returns false to make the instruction fault. Interrupts are off. */
bool bulkhead_emulate_cr3(int gate, u64 value, u32 ecx, u32 edx, unsigned long ip)
{
	if (value != __native_read_cr3())
		return !bulkhead_request_from(ip, BULKHEAD_SWITCH_ROOT, .table.address = value).error;

	if (bulkhead_has_invpcid)
		invpcid_flush_all_nonglobals();
	else
		__native_tlb_flush_global(native_read_cr4());
	return true;
}
