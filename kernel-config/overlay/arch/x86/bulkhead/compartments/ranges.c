// SPDX-License-Identifier: GPL-2.0-only
/*
 * Whose per-CPU memory and device registers are. Per-CPU memory shares its pages, and a device
 * has no frames that the monitor knows. So neither can have a key, and the core emulates the
 * owner's stores.
 */
#include <linux/vmalloc.h>
#include <linux/xarray.h>
#include <asm/sections.h>

#include "compartments.h"

/*
 * The index is the complement of a range's start, so that xa_find() gives the nearest range
 * below an address. The value is its size, and below that its site or its owner.
 */
static DEFINE_XARRAY_FLAGS(percpu_ranges, XA_FLAGS_LOCK_IRQ);
static DEFINE_XARRAY_FLAGS(device_ranges, XA_FLAGS_LOCK_IRQ);

#define HAS_VERDICTS	XA_MARK_0

/* The task that is mapping a device's registers for a compartment. */
static DEFINE_MUTEX(mapping_mutex);
static struct task_struct *mapping_task;
static unsigned int mapping_owner;

static int store(struct xarray *ranges, unsigned long start, void *entry, gfp_t gfp)
{
	unsigned long flags;
	int error;

	xa_lock_irqsave(ranges, flags);
	error = xa_err(__xa_store(ranges, ~start, entry, gfp));
	xa_unlock_irqrestore(ranges, flags);
	return error;
}

static int add(struct xarray *ranges, unsigned long start, size_t size, u32 who, gfp_t gfp)
{
	return store(ranges, start, xa_mk_value(min_t(size_t, size, S32_MAX) << 32 | who), gfp);
}

static void remove(struct xarray *ranges, unsigned long start)
{
	bool had_verdicts;

	if (!xa_load(ranges, ~start))
		return;
	had_verdicts = ranges == &device_ranges || xa_get_mark(ranges, ~start, HAS_VERDICTS);
	store(ranges, start, NULL, 0);
	if (had_verdicts)
		bulkhead_forget_verdicts();
}

static bool find(struct xarray *ranges, unsigned long address, struct tagged_range *range)
{
	unsigned long index = ~address;
	unsigned long value = xa_to_value(xa_find(ranges, &index, ULONG_MAX, XA_PRESENT));
	bool is_owned = (u32)value < MAX_COMPARTMENTS;

	*range = (struct tagged_range){
		~index, value >> 32, is_owned ? 0 : value, is_owned ? value : 0
	};
	return address - range->start < range->size;
}

/* What is allocated before an xarray can be used stays nameless. */
int bulkhead_tag_percpu(void __percpu *ptr, size_t size, unsigned long caller, gfp_t gfp)
{
	if (early_boot_irqs_disabled || !bulkhead_wants_tags())
		return 0;
	return add(&percpu_ranges, (unsigned long)ptr, size, caller,
		   (gfp & (GFP_KERNEL | __GFP_HIGH | __GFP_NOFAIL)) | __GFP_NOWARN);
}

void bulkhead_untag_percpu(void __percpu *ptr)
{
	remove(&percpu_ranges, (unsigned long)ptr);
}

/* This replaces the allocation's tag, and so needs no memory. */
void bulkhead_own_percpu(struct domain *domain, void __percpu *ptr, size_t size)
{
	add(&percpu_ranges, (unsigned long)ptr, size, domain->id, GFP_ATOMIC);
}

/* @address is in the area of any CPU, and most often of this one. Interrupts must be off. */
bool bulkhead_find_percpu(unsigned long address, struct tagged_range *range)
{
	unsigned int cpu;

	for_each_cpu_wrap(cpu, cpu_possible_mask, smp_processor_id()) {
		if (find(&percpu_ranges, address - per_cpu_offset(cpu), range)) {
			range->start += per_cpu_offset(cpu);
			return true;
		}
	}
	return false;
}

static bool watch(unsigned long offset, unsigned int owner, struct tagged_range *range)
{
	if (!find(&percpu_ranges, offset, range) || (owner && range->owner != owner))
		return false;
	xa_set_mark(&percpu_ranges, ~range->start, HAS_VERDICTS);
	return true;
}

/*
 * A verdict is about to be kept on this CPU's memory at @address, so have it forgotten when that
 * is freed. The bounds grow over the neighbours that have the same owner, as the counters of a
 * firewall do. Returns false if the memory is not of that sort. Interrupts must be off.
 */
bool bulkhead_watch_percpu(unsigned long address, unsigned long *start, unsigned long *end)
{
	unsigned long base = this_cpu_read(this_cpu_off);
	struct tagged_range range;
	unsigned int owner;

	if (address - base < (unsigned long)__per_cpu_end + PERCPU_MODULE_RESERVE)
		return true;
	if (!watch(address - base, 0, &range))
		return false;
	owner = range.owner;
	while (owner && *start > (address & PAGE_MASK) && watch(*start - 1 - base, owner, &range))
		*start = base + range.start;
	while (owner && *end < PAGE_ALIGN(address + 1) && watch(*end - base, owner, &range))
		*end = base + range.start + range.size;
	return true;
}

void bulkhead_begin_mapping(struct domain *domain)
{
	mutex_lock(&mapping_mutex);
	mapping_owner = domain->id;
	WRITE_ONCE(mapping_task, current);
}

void bulkhead_end_mapping(void)
{
	WRITE_ONCE(mapping_task, NULL);
	mutex_unlock(&mapping_mutex);
}

int bulkhead_tag_device(struct vm_struct *area)
{
	if (READ_ONCE(mapping_task) != current)
		return 0;
	return add(&device_ranges, (unsigned long)area->addr, get_vm_area_size(area), mapping_owner,
		   GFP_KERNEL);
}

void bulkhead_untag_device(struct vm_struct *area)
{
	remove(&device_ranges, (unsigned long)area->addr);
}

bool bulkhead_find_device(unsigned long address, struct tagged_range *range)
{
	return find(&device_ranges, address, range);
}

static void forget(struct xarray *ranges, unsigned int owner)
{
	unsigned long index;
	void *entry;

	xa_for_each(ranges, index, entry)
		if ((u32)xa_to_value(entry) == owner)
			xa_erase_irq(ranges, index);
}

void bulkhead_forget_ranges(struct domain *domain)
{
	forget(&percpu_ranges, domain->id);
	forget(&device_ranges, domain->id);
}
