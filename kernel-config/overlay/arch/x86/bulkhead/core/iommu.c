// SPDX-License-Identifier: GPL-2.0-only
/* Handing Intel's IOMMUs to the monitor, and the requests that their driver makes after that. */
#include <linux/dmar.h>
#include <linux/pci.h>
#include <linux/vmalloc.h>
#include <asm/bulkhead_iommu.h>

#include "../../../../drivers/iommu/intel/iommu.h"
#include "core.h"

#define CAP_LARGE_PAGES		GENMASK_ULL(37, 34)
#define ECAP_DEVICE_TLB		BIT_ULL(2)
#define ECAP_PASS_THROUGH	BIT_ULL(6)
#define ECAP_COUNTERS		BIT_ULL(51)

static_assert(FRAME_DMA_PTE - 1 + IOMMU_CONTEXT_TABLE == FRAME_DMA_CONTEXT);
static_assert(FRAME_DMA_PTE - 1 + IOMMU_ROOT_TABLE == FRAME_DMA_ROOT);

static bool has_idle_unit;

/* The firmware's tables need not cover every bus, and devices come and go. */
const char *bulkhead_describe_dma(void)
{
	struct pci_dev *device = NULL;

	if (!bulkhead_nr_iommus)
		return "open (no IOMMU in use)";
	if (has_idle_unit)
		return "open (an IOMMU does not translate)";
	for_each_pci_dev(device) {
		if (!pci_is_bridge(device) && !device_iommu_mapped(&device->dev)) {
			pci_dev_put(device);
			return "open (a PCI device is behind no IOMMU)";
		}
	}
	return "confined";
}

/* Hide from the driver what the monitor would refuse. */
void bulkhead_limit_iommu(u64 *cap, u64 *ecap)
{
	if (!bulkhead_wanted())
		return;
	*cap &= ~CAP_LARGE_PAGES;
	*ecap &= ~(ECAP_DEVICE_TLB | ECAP_PASS_THROUGH | ECAP_COUNTERS);
}

struct page *bulkhead_alloc_iommu_table(int level, gfp_t gfp)
{
	return bulkhead_take_table(FRAME_DMA_PTE - 1 + level, gfpflags_allow_blocking(gfp));
}

static bool has_devices(struct dmar_drhd_unit *drhd)
{
	return drhd->include_all || drhd->gfx_dedicated || !drhd->ignored;
}

/* Returns what is in the way of the monitor, or NULL. */
const char *bulkhead_prepare_iommus(void)
{
	struct dmar_drhd_unit *drhd;
	struct intel_iommu *unit;
	unsigned int count = 0;

	if (!intel_iommu_enabled)
		return NULL;

	guard(rwsem_read)(&dmar_global_lock);
	for_each_iommu(unit, drhd) {
		if (!drhd->ignored && (!unit->qi || cap_rwbf(unit->cap)))
			return "the monitor cannot drive this IOMMU; set intel_iommu=off";
		count++;
	}
	bulkhead_iommus = vcalloc(count, sizeof(*bulkhead_iommus));
	return bulkhead_iommus ? NULL : "out of memory";
}

static void adopt_unit(struct intel_iommu *unit, struct iommu *iommu)
{
	unsigned long pfn;

	iommu->registers = unit->reg;
	iommu->first_frame = PFN_DOWN(unit->reg_phys);
	iommu->end_frame = PFN_UP(unit->reg_phys + unit->reg_size);
	for (pfn = iommu->first_frame; pfn < min(iommu->end_frame, bulkhead_nr_frames); pfn++)
		bulkhead_frames[pfn] = FRAME_MONITOR;
	if (!unit->qi)
		return;

	iommu->faults_start = cap_fault_reg_offset(unit->cap);
	iommu->faults_end = cap_max_fault_reg_offset(unit->cap);
	iommu->queue = unit->qi->desc;
	iommu->descriptor_size = 1 << qi_shift(unit);
	iommu->is_done_at = slow_virt_to_phys(&iommu->is_done);
	bulkhead_set_type(iommu->queue, QI_LENGTH * iommu->descriptor_size, FRAME_MONITOR);
#ifdef CONFIG_IRQ_REMAP
	if (unit->ir_table)
		bulkhead_set_type(unit->ir_table->base, PAGE_SIZE << INTR_REMAP_PAGE_ORDER,
				  FRAME_DMA_IRQS);
#endif
}

/* Count the mappings in a table, and remove the entries that the monitor would have refused. */
static unsigned int adopt_table(u64 *table, int type)
{
	unsigned int words = has_wide_entries(type) ? 2 : 1, removed = 0;
	u64 *entry;

	for (entry = table; entry < table + PTRS_PER_PTE; entry += words) {
		if (!is_valid_dma_entry(type, entry[0], entry[words - 1])) {
			WRITE_ONCE(*entry, 0);
			clflush(entry);
			removed++;
		} else if (type == FRAME_DMA_PTE && *entry & DMA_READ_WRITE &&
			   entry_pfn(*entry) < bulkhead_nr_frames) {
			bulkhead_frames[entry_pfn(*entry)] += FRAME_ONE_MAPPING;
		}
	}
	return removed;
}

/* The machine is stopped, and every other protected frame has its type. */
void bulkhead_adopt_iommus(void)
{
	unsigned int count = 0, removed = 0;
	struct dmar_drhd_unit *drhd;
	struct intel_iommu *unit;
	unsigned long pfn;

	if (!bulkhead_iommus)
		return;

	guard(rcu)();
	for_each_iommu(unit, drhd) {
		adopt_unit(unit, &bulkhead_iommus[count++]);
		if (has_devices(drhd) && !(readl(unit->reg + DMAR_GSTS_REG) & DMA_GSTS_TES))
			has_idle_unit = true;
	}
	bulkhead_set_type(bulkhead_iommus, count * sizeof(*bulkhead_iommus), FRAME_MONITOR);

	for (pfn = 0; pfn < bulkhead_nr_frames; pfn++)
		if (is_dma_table(frame_type(pfn)))
			removed += adopt_table(frame_address(pfn), frame_type(pfn));
	if (removed)
		printk_deferred(KERN_WARNING pr_fmt("took %u protected pages away from devices\n"),
				removed);

	/* The driver may have invalidations outstanding, for frames that are protected by now. */
	for_each_active_iommu(unit, drhd) {
		unit->flush.flush_context(unit, 0, 0, 0, DMA_CCMD_GLOBAL_INVL);
		unit->flush.flush_iotlb(unit, 0, 0, 0, DMA_TLB_GLOBAL_FLUSH);
	}
	bulkhead_nr_iommus = count;
}

bool bulkhead_set_iommu_entry(void *entry, u64 low, u64 high)
{
	if (!bulkhead_owns_iommus())
		return false;
	bulkhead_request_from(_RET_IP_, BULKHEAD_SET_IOMMU_ENTRY, .wide.address = (u64)entry,
			      .wide.low = low, .wide.high = high);
	return true;
}

/* As try_cmpxchg64(). After a refusal, @old is as it was. */
bool bulkhead_set_dma_pte(u64 *pte, u64 *old, u64 new)
{
	struct bulkhead_reply reply = bulkhead_request_from(_RET_IP_, BULKHEAD_SET_DMA_PTE,
							    .update.entry = (u64)pte,
							    .update.keep = *old, .update.set = new);

	if (reply.error)
		return false;
	swap(*old, reply.value);
	return *old == reply.value;
}

void bulkhead_clear_dma_pte(u64 *pte)
{
	u64 old = READ_ONCE(*pte);

	if (old)
		bulkhead_set_dma_pte(pte, &old, 0);
}

void bulkhead_iommu_writel(u32 value, void __iomem *address)
{
	if (bulkhead_owns_iommus())
		bulkhead_request_from(_RET_IP_, BULKHEAD_WRITE_IOMMU_REGISTER,
				      .wide.address = (u64)address, .wide.low = value);
	else
		writel(value, address);
}

int bulkhead_invalidate_iommu(struct intel_iommu *iommu, const struct qi_desc *descriptors,
			      unsigned int count)
{
	long error = 0;

	for (; count && !error; count--, descriptors++)
		error = bulkhead_request(BULKHEAD_INVALIDATE_IOMMU, .wide.address = (u64)iommu->reg,
					 .wide.low = descriptors->qw0,
					 .wide.high = descriptors->qw1).error;
	return error;
}
