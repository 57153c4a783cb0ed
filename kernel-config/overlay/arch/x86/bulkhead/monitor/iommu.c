// SPDX-License-Identifier: GPL-2.0-only
/*
 * Intel's IOMMUs, in legacy mode. A device reaches only plain frames, and its mappings are
 * counted as a CPU's are. These tables keep their type for good, so links need no count.
 */
#include "monitor.h"

#define FAULT_STATUS		0x34
#define FAULT_ADDRESS		0x40
#define FAULT_UPPER_ADDRESS	0x44
#define QUEUE_TAIL		0x88
#define QUEUE_ERROR		BIT(4)
#define QUEUE_LENGTH		256

#define KIND_MASK		0xe0f
#define INVALIDATE_CONTEXT	1
#define INVALIDATE_IOTLB	2
#define INVALIDATE_IRQS		4
#define ALL_AND_DRAIN		0xd0
#define WAIT_THEN_WRITE_1	(5 | BIT(5) | BIT(6) | BIT_ULL(32))

static bool has_stale_iotlb;

static u32 enqueue(struct iommu *iommu, u32 tail, u64 low, u64 high)
{
	u64 *descriptor = iommu->queue + tail / sizeof(u64);

	zero_words(descriptor, iommu->descriptor_size / sizeof(u64));
	descriptor[0] = low;
	descriptor[1] = high;
	return (tail + iommu->descriptor_size) % (QUEUE_LENGTH * iommu->descriptor_size);
}

/* A queue with an error stands still, and then no frame could be taken from a device again. */
static void invalidate(struct monitor_cpu *cpu, struct iommu *iommu, u64 low, u64 high)
{
	u32 tail;

	lock(&iommu->lock);
	WRITE_ONCE(iommu->is_done, 0);
	tail = enqueue(iommu, readl(iommu->registers + QUEUE_TAIL), low, high);
	tail = enqueue(iommu, tail, WAIT_THEN_WRITE_1, iommu->is_done_at);
	writel(tail, iommu->registers + QUEUE_TAIL);
	while (!READ_ONCE(iommu->is_done))
		if (readl(iommu->registers + FAULT_STATUS) & QUEUE_ERROR)
			monitor_stop(cpu, BULKHEAD_STOP_IOMMU, low, high);
	unlock(&iommu->lock);
}

/* The monitor does not take the driver's word that it has invalidated the IOTLB. */
void monitor_flush_devices(struct monitor_cpu *cpu)
{
	unsigned int i;

	if (!READ_ONCE(has_stale_iotlb) || !arch_xchg(&has_stale_iotlb, false))
		return;
	for (i = 0; i < bulkhead_nr_iommus; i++)
		if (bulkhead_iommus[i].queue)
			invalidate(cpu, &bulkhead_iommus[i], INVALIDATE_IOTLB | ALL_AND_DRAIN, 0);
}

long monitor_set_dma_pte(struct monitor_cpu *cpu, u64 address, u64 old, u64 new, u64 *seen)
{
	int type = frame_type(direct_pfn(address));
	bool is_leaf = type == FRAME_DMA_PTE, is_checked = !is_leaf || !weakened(BULKHEAD_WEAK_DMA);
	u64 dropped;

	if (!is_dma_table(type) || has_wide_entries(type) || address % sizeof(u64) ||
	    (is_checked && !is_valid_dma_entry(type, new, 0)) ||
	    (is_checked && is_leaf && new & DMA_READ_WRITE && !hold_frame(entry_pfn(new), FRAME_PLAIN)))
		return monitor_refuse(cpu, BULKHEAD_BAD_DMA, address, new);

	*seen = arch_cmpxchg((u64 *)address, old, new);
	write_back((void *)address, 1);
	dropped = *seen == old ? old : new;
	if (is_checked && is_leaf && dropped & DMA_READ_WRITE) {
		/* Whoever takes the frame, once its count has dropped, must find this set. */
		WRITE_ONCE(has_stale_iotlb, true);
		drop_frame(entry_pfn(dropped));
	}
	return 0;
}

long monitor_set_iommu_entry(struct monitor_cpu *cpu, u64 address, u64 low, u64 high)
{
	int type = frame_type(direct_pfn(address));
	u128 old = 0;

	if (!has_wide_entries(type) || address % sizeof(old) || !is_valid_dma_entry(type, low, high))
		return monitor_refuse(cpu, BULKHEAD_BAD_DMA, address, low);

	while (!arch_try_cmpxchg128((u128 *)address, &old, (u128)high << 64 | low))
		;
	write_back((void *)address, 1);
	return 0;
}

static struct iommu *iommu_at(u64 address)
{
	struct iommu *iommu = bulkhead_iommus;

	for (; iommu < bulkhead_iommus + bulkhead_nr_iommus; iommu++)
		if (iommu->queue && address - (u64)iommu->registers < iommu->faults_end)
			return iommu;
	return NULL;
}

/* Other kinds write to memory, or wait for a device. */
long monitor_invalidate_iommu(struct monitor_cpu *cpu, u64 registers, u64 low, u64 high)
{
	struct iommu *iommu = iommu_at(registers);
	int kind = low & KIND_MASK;

	if (!iommu || (kind != INVALIDATE_CONTEXT && kind != INVALIDATE_IOTLB && kind != INVALIDATE_IRQS))
		return monitor_refuse(cpu, BULKHEAD_BAD_DMA, registers, low);
	invalidate(cpu, iommu, low, high);
	return 0;
}

static bool is_for_faults(const struct iommu *iommu, u64 offset, u32 value)
{
	if (offset == FAULT_STATUS)
		return !(value & QUEUE_ERROR);
	/* An interrupt is a write to this range of addresses, and to no other. */
	if (offset == FAULT_ADDRESS)
		return value >> 20 == 0xfee || !value;
	return (offset > FAULT_STATUS && offset <= FAULT_UPPER_ADDRESS) || offset >= iommu->faults_start;
}

long monitor_write_iommu_register(struct monitor_cpu *cpu, u64 address, u64 value)
{
	struct iommu *iommu = iommu_at(address);

	if (!iommu || address % sizeof(u32) || !is_for_faults(iommu, address - (u64)iommu->registers, value))
		return monitor_refuse(cpu, BULKHEAD_BAD_DMA, address, value);
	writel(value, (void __iomem *)address);
	return 0;
}
