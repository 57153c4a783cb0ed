/* SPDX-License-Identifier: GPL-2.0-only */
/* Where the driver of Intel's IOMMU calls into arch/x86/bulkhead. */
#ifndef _ASM_X86_BULKHEAD_IOMMU_H
#define _ASM_X86_BULKHEAD_IOMMU_H

#include <linux/io.h>
#include <asm/bulkhead.h>

struct intel_iommu;
struct qi_desc;

/* These follow the five levels of page tables. */
#define IOMMU_CONTEXT_TABLE	6
#define IOMMU_ROOT_TABLE	7

#if defined(CONFIG_BULKHEAD) && defined(CONFIG_INTEL_IOMMU)

extern unsigned int bulkhead_nr_iommus;

static inline bool bulkhead_owns_iommus(void)
{
	return bulkhead_active() && bulkhead_nr_iommus;
}

void bulkhead_limit_iommu(u64 *cap, u64 *ecap);
struct page *bulkhead_alloc_iommu_table(int level, gfp_t gfp);

/* This returns false if the monitor owns no IOMMU, so that the driver is to do the write. */
bool bulkhead_set_iommu_entry(void *entry, u64 low, u64 high);
void bulkhead_iommu_writel(u32 value, void __iomem *address);

bool bulkhead_set_dma_pte(u64 *pte, u64 *old, u64 new);
void bulkhead_clear_dma_pte(u64 *pte);
int bulkhead_invalidate_iommu(struct intel_iommu *iommu, const struct qi_desc *descriptors,
			      unsigned int count);

#else

#define bulkhead_iommu_writel writel

static inline bool bulkhead_owns_iommus(void) { return false; }
static inline void bulkhead_limit_iommu(u64 *cap, u64 *ecap) { }
static inline struct page *bulkhead_alloc_iommu_table(int level, gfp_t gfp) { return NULL; }
static inline bool bulkhead_set_iommu_entry(void *entry, u64 low, u64 high) { return false; }
static inline bool bulkhead_set_dma_pte(u64 *pte, u64 *old, u64 new) { return false; }
static inline void bulkhead_clear_dma_pte(u64 *pte) { }

static inline int bulkhead_invalidate_iommu(struct intel_iommu *iommu,
					    const struct qi_desc *descriptors, unsigned int count)
{
	return 0;
}

#endif

#define try_set_dma_pte(try_cmpxchg, pte, old, new) \
	(bulkhead_owns_iommus() ? bulkhead_set_dma_pte(pte, old, new) : try_cmpxchg(pte, old, new))

#endif /* _ASM_X86_BULKHEAD_IOMMU_H */
