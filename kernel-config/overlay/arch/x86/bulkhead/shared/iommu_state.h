/* SPDX-License-Identifier: GPL-2.0-only */
/* What the monitor knows of IOMMUs. As in state.h, only the monitor can write it. */
#ifndef _BULKHEAD_IOMMU_STATE_H
#define _BULKHEAD_IOMMU_STATE_H

#include "state.h"

#define DMA_READ_WRITE		3
#define DMA_NO_TARGET		(-1)
#define DMA_FORBIDDEN		(-2)

struct iommu {
	void __iomem *registers;
	unsigned long first_frame, end_frame;	/* of the registers */
	u32 faults_start, faults_end;		/* the offsets of the fault recording registers */
	struct monitor_lock lock;
	u64 *queue;				/* NULL if the unit is not in use */
	unsigned int descriptor_size;
	u32 is_done;				/* the unit sets this when it has caught up */
	u64 is_done_at;				/* its physical address */
};

extern unsigned int bulkhead_nr_iommus;
extern struct iommu *bulkhead_iommus;

/* Registers may lie beyond the frames that have a type. */
static inline bool has_iommu_registers(unsigned long pfn, unsigned long pages)
{
	unsigned int i;

	for (i = 0; i < bulkhead_nr_iommus; i++)
		if (pfn < bulkhead_iommus[i].end_frame && pfn + pages > bulkhead_iommus[i].first_frame)
			return true;
	return false;
}

static inline bool has_wide_entries(int type)
{
	return type >= FRAME_DMA_CONTEXT && type <= FRAME_DMA_IRQS;
}

/* The type of frame that an entry in a table of @type must point to. */
static inline int dma_target(int type, u64 low, u64 high)
{
	unsigned int width = high & 7;

	/* A posted interrupt is a write to memory. */
	if (type == FRAME_DMA_IRQS)
		return low & BIT(15) ? DMA_FORBIDDEN : DMA_NO_TARGET;
	if (!(low & (has_wide_entries(type) ? 1 : DMA_READ_WRITE)))
		return DMA_NO_TARGET;
	if (type == FRAME_DMA_ROOT)
		return FRAME_DMA_CONTEXT;
	/* Bits 2 and 3 would let a device pass through, or translate for itself. */
	if (type == FRAME_DMA_CONTEXT)
		return low & 0xc || width < 1 || width > 3 ? DMA_FORBIDDEN : FRAME_DMA_PTE + width + 1;
	if (low & _PAGE_PSE)
		return DMA_FORBIDDEN;
	return type == FRAME_DMA_PTE ? FRAME_PLAIN : type - 1;
}

static inline bool is_valid_dma_entry(int type, u64 low, u64 high)
{
	int target = dma_target(type, low, high);

	return target == DMA_NO_TARGET || target == frame_type(entry_pfn(low));
}

#endif /* _BULKHEAD_IOMMU_STATE_H */
