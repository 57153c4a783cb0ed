/* SPDX-License-Identifier: GPL-2.0-only */
/* What the page-table accessors need to reach the monitor. */
#ifndef _ASM_X86_BULKHEAD_PGTABLE_H
#define _ASM_X86_BULKHEAD_PGTABLE_H

#include <asm/percpu.h>
#include <asm/pgtable_types.h>

struct mm_struct;

/* These take an entry of any level, and take effect at once. */
void bulkhead_write_entry(void *entry, u64 value);
u64 bulkhead_exchange_entry(void *entry, u64 value);
bool bulkhead_age_entry(void *entry);

/* In lazy MMU mode these may wait for its end. */
void bulkhead_set_ptes(pte_t *ptep, pte_t pte, unsigned int nr);
pte_t bulkhead_clear_pte(pte_t *ptep, bool exiting);
void bulkhead_wrprotect_entry(void *entry);

#ifdef CONFIG_BULKHEAD

#define write_table_entry(entry, value) ({			\
	typeof(*(entry)) __value = (value);			\
								\
	bulkhead_write_entry(entry, *(u64 *)&__value);		\
})

#define __HAVE_ARCH_ENTER_LAZY_MMU_MODE
void arch_enter_lazy_mmu_mode(void);
void arch_leave_lazy_mmu_mode(void);
void arch_flush_lazy_mmu_mode(void);

/* A batch is made of runs of adjacent PTEs. The monitor takes the kinds in this order. */
enum bulkhead_run_kind { BULKHEAD_CLEARS, BULKHEAD_WRPROTECTS, BULKHEAD_SETS, BULKHEAD_RUN_KINDS };

/* The PTE that would extend this CPU's latest run of each kind. Outside a batch these are 0. */
DECLARE_PER_CPU(unsigned long [BULKHEAD_RUN_KINDS], bulkhead_run_ends);
/* What the runs of sets are to store, by its place in the table. */
DECLARE_PER_CPU_PAGE_ALIGNED(u64 [PTRS_PER_PTE], bulkhead_new_ptes);

/* Fork and exit come here for every page, so the usual case is three instructions. */
static __always_inline bool bulkhead_extend_run(enum bulkhead_run_kind kind, pte_t *ptep)
{
	if (__is_defined(MODULE) || raw_cpu_read(bulkhead_run_ends[kind]) != (unsigned long)ptep)
		return false;
	raw_cpu_add(bulkhead_run_ends[kind], sizeof(*ptep));
	return true;
}

#define set_ptes set_ptes
static __always_inline void set_ptes(struct mm_struct *mm, unsigned long addr, pte_t *ptep,
				     pte_t pte, unsigned int nr)
{
	if (nr == 1 && bulkhead_extend_run(BULKHEAD_SETS, ptep))
		raw_cpu_write(bulkhead_new_ptes[(unsigned long)ptep % PAGE_SIZE / sizeof(pte)],
			      pte.pte);
	else
		bulkhead_set_ptes(ptep, pte, nr);
}

#else

#define write_table_entry(entry, value)	WRITE_ONCE(*(entry), value)
#define bulkhead_extend_run(kind, ptep)	false

#endif

#endif /* _ASM_X86_BULKHEAD_PGTABLE_H */
