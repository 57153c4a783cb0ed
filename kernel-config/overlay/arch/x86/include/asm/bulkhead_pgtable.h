/* SPDX-License-Identifier: GPL-2.0-only */
/* What the page-table accessors need to reach the monitor. */
#ifndef _ASM_X86_BULKHEAD_PGTABLE_H
#define _ASM_X86_BULKHEAD_PGTABLE_H

#include <asm/pgtable_types.h>

struct mm_struct;

/* These take effect at once. */
void bulkhead_write_entry(void *entry, u64 value);
pte_t bulkhead_take_pte(pte_t *ptep);
bool bulkhead_age_pte(pte_t *ptep);

/* In lazy MMU mode these may wait for its end. */
void bulkhead_set_pte(struct mm_struct *mm, pte_t *ptep, pte_t pte);
pte_t bulkhead_clear_pte(struct mm_struct *mm, pte_t *ptep, bool exiting);
void bulkhead_wrprotect_pte(struct mm_struct *mm, pte_t *ptep);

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

#else

#define write_table_entry(entry, value)	WRITE_ONCE(*(entry), value)

#endif

#endif /* _ASM_X86_BULKHEAD_PGTABLE_H */
