// SPDX-License-Identifier: GPL-2.0-only
/* Handing executable memory to the monitor, and taking the pages back. */
#include <linux/memory.h>
#include <linux/vmalloc.h>
#include <asm/tlbflush.h>

#include "../compartments/compartments.h"

static unsigned long protected_pages(unsigned long start)
{
	unsigned long pages = 0;

	while (is_text(type_at(start + pages * PAGE_SIZE)) ||
	       type_at(start + pages * PAGE_SIZE) == FRAME_FROZEN)
		pages++;
	return pages;
}

static long in_steps(enum bulkhead_request request, unsigned long start, unsigned long pages,
		     bool is_for_jit)
{
	unsigned long step;
	long error = 0;

	for (; pages && !error; pages -= step, start += step * PAGE_SIZE) {
		step = min(pages, BULKHEAD_TEXT_STEP);
		error = bulkhead_request(request, .text.start = start, .text.pages = step,
					 .text.is_for_jit = is_for_jit).error;
		cond_resched();
	}
	return error;
}

/* The caller holds bulkhead_flush_mutex. */
static void release(unsigned long start)
{
	unsigned long pages = protected_pages(start);

	in_steps(BULKHEAD_FREEZE, start, pages, false);
	bulkhead_flush_all();
	in_steps(BULKHEAD_RELEASE, start, pages, false);
	flush_tlb_all();
}

/* After a refusal the pages are writable again, and those that were frozen are wiped. */
int bulkhead_seal_text(void *text, size_t size, bool is_for_jit)
{
	unsigned long start = (unsigned long)text, pages = PFN_UP(size);
	long error;

	mutex_lock(&bulkhead_flush_mutex);
	error = in_steps(BULKHEAD_FREEZE, start, pages, false);
	bulkhead_flush_all();
	if (!error)
		error = in_steps(BULKHEAD_SEAL, start, pages, is_for_jit);
	if (error)
		release(start);
	mutex_unlock(&bulkhead_flush_mutex);
	return error;
}

/* Called before any part of a module, or an area of the BPF JIT, is freed. */
void bulkhead_release_execmem(void *region)
{
	unsigned long start = (unsigned long)region;

	if (!region)
		return;

	bulkhead_forget_functions();
	if (bulkhead_active() && protected_pages(start)) {
		mutex_lock(&bulkhead_flush_mutex);
		release(start);
		mutex_unlock(&bulkhead_flush_mutex);
	}

	mutex_lock(&text_mutex);
	bulkhead_forget_veneers(start, start + get_vm_area_size(find_vm_area(region)));
	mutex_unlock(&text_mutex);
}
