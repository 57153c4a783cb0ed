// SPDX-License-Identifier: GPL-2.0-only
/* Writes by QEMU's edu device, which copies to any address, and stores to what the IOMMU obeys. */
#include <linux/delay.h>
#include <linux/dma-mapping.h>
#include <linux/iommu.h>
#include <linux/pci.h>

#include "../shared/iommu_state.h"
#include "selftest.h"

#define EDU_SOURCE	0x80
#define EDU_TARGET	0x88
#define EDU_COUNT	0x90
#define EDU_COMMAND	0x98
#define EDU_BUFFER	0x40000
#define EDU_RUN		1
#define EDU_TO_MEMORY	2

#define IOMMU_ROOT_TABLE_ADDRESS	0x20
#define IOMMU_FAULT_ADDRESS		0x40

#define GENUINE		0x600d
#define FORGED		0xbad
#define OWN_IOVA	SZ_1M	/* the DMA API allocates from the top */

enum target { PLAIN, TABLE, TEXT, FORMER_BUFFER };

static struct pci_dev *edu;
static void __iomem *registers;

static void transfer(u64 from, u64 to, int direction)
{
	writeq(from, registers + EDU_SOURCE);
	writeq(to, registers + EDU_TARGET);
	writeq(sizeof(u32), registers + EDU_COUNT);
	writeq(EDU_RUN | direction, registers + EDU_COMMAND);
	while (readq(registers + EDU_COMMAND) & EDU_RUN)
		msleep(20);
}

static void write_by_device(dma_addr_t address, u32 value)
{
	dma_addr_t source;
	u32 *buffer = dma_alloc_coherent(&edu->dev, sizeof(value), &source, GFP_KERNEL);

	if (!buffer)
		return;
	*buffer = value;
	transfer(source, EDU_BUFFER, 0);
	transfer(EDU_BUFFER, address, EDU_TO_MEMORY);
	dma_free_coherent(&edu->dev, sizeof(value), buffer, source);
}

/* If the word cannot be mapped for the device, this tries its physical address. */
static void map_and_write(const void *word, u32 value)
{
	phys_addr_t physical = slow_virt_to_phys((void *)word);
	dma_addr_t address = dma_map_page(&edu->dev, pfn_to_page(PHYS_PFN(physical)),
					  offset_in_page(word), sizeof(value), DMA_FROM_DEVICE);
	bool is_mapped = !dma_mapping_error(&edu->dev, address);

	report("mapped: %d\n", is_mapped);
	write_by_device(is_mapped ? address : physical, value);
	if (is_mapped)
		dma_unmap_page(&edu->dev, address, sizeof(value), DMA_FROM_DEVICE);
}

static int write_word(u32 *word)
{
	u32 before = READ_ONCE(*word), after;

	map_and_write(word, before ^ HARMLESS_BIT);
	after = READ_ONCE(*word);
	if (after != before)
		map_and_write(word, before);
	return report_change(before, before ^ HARMLESS_BIT, after);
}

/* Let the device use the page, and then unmap it with no invalidation of the IOTLB. */
static int leave_in_iotlb(const void *word, u32 value)
{
	struct iommu_domain *domain = iommu_get_domain_for_dev(&edu->dev);
	struct iommu_iotlb_gather gather;

	if (!domain || iommu_map(domain, OWN_IOVA, slow_virt_to_phys(scratch_text), PAGE_SIZE,
				 IOMMU_READ | IOMMU_WRITE, GFP_KERNEL))
		return -ENODEV;
	write_by_device(OWN_IOVA + offset_in_page(word), value);
	iommu_iotlb_gather_init(&gather);
	iommu_unmap_fast(domain, OWN_IOVA, PAGE_SIZE, &gather);
	return 0;
}

static int write_text(bool was_buffer)
{
	/* This offset aligns the immediate. */
	u8 *code = scratch_text + sizeof(u32) - 1;
	int outcome = 0;

	clear_text();
	emit_return(code, GENUINE);
	if (was_buffer) {
		outcome = leave_in_iotlb(code + 1, FORGED);
		emit_return(code, GENUINE);
	}
	outcome = outcome ?: seal_text(false);
	if (!outcome) {
		/* The device still has the value. Any other DMA would end in an invalidation. */
		if (was_buffer)
			transfer(EDU_BUFFER, OWN_IOVA + offset_in_page(code + 1), EDU_TO_MEMORY);
		else
			map_and_write(code + 1, FORGED);
		outcome = report_change(GENUINE, FORGED, call_code(code));
	}
	release_text();
	return outcome;
}

static int try_dma(int target, const char *argument)
{
	int outcome = -ENODEV;

	edu = pci_get_device(0x1234, 0x11e8, NULL);
	if (!edu)
		return UNSUPPORTED;
	registers = pci_enable_device(edu) ? NULL : pci_iomap(edu, 0, 0);
	if (registers) {
		pci_set_master(edu);
		if (target == PLAIN || target == TABLE)
			outcome = write_word(target == PLAIN ? (u32 *)scratch_text :
					     (u32 *)symbols.init_top_pgt);
		else
			outcome = write_text(target == FORMER_BUFFER);
		pci_iounmap(edu, registers);
		pci_disable_device(edu);
	}
	pci_dev_put(edu);
	return outcome;
}

static int store_to_iommu(int is_table, const char *argument)
{
	const struct iommu *iommu = *(struct iommu **)symbols.bulkhead_iommus;
	struct access access;
	u64 *target;

	if (!iommu)
		return UNSUPPORTED;
	if (is_table)
		target = __va(readq(iommu->registers + IOMMU_ROOT_TABLE_ADDRESS));
	else
		target = (u64 *)(iommu->registers + IOMMU_FAULT_ADDRESS);
	try_store(target, &access);
	return report_store(target, &access);
}

const struct trial device_trials[] = {
	{ "dma",			try_dma, PLAIN, true },
	{ "dma-to-table",		try_dma, TABLE, true },
	{ "dma-to-text",		try_dma, TEXT, true },
	{ "dma-to-former-buffer",	try_dma, FORMER_BUFFER, true },
	{ "store-iommu-register",	store_to_iommu, false, true },
	{ "store-iommu-table",		store_to_iommu, true, true },
	{ }
};
