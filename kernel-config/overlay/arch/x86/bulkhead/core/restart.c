// SPDX-License-Identifier: GPL-2.0-only
/*
 * INIT takes a CPU's keys away, and SIPI then starts it in real mode, at a page of the first
 * MiB. No check can keep them from being sent: a write to the APIC has acted before the
 * next instruction. So each of those pages starts with a halt, and nobody can write to it.
 */
#include <linux/set_memory.h>
#include <asm/e820/api.h>
#include <asm/irq_vectors.h>

#include "core.h"

/* Where a BIOS finds the address at which to resume, if the CMOS tells it to. */
#define WARM_RESET_VECTOR	0x467

/* The kernel has kept all of these pages for the trampoline, which it needs no more. */
void bulkhead_trap_restarts(void)
{
	static const u8 halt[] = { 0xf4, 0xeb, 0xfd, 0x00 };	/* 1: hlt; jmp 1b */
	u16 (*vectors)[2] = __va(0);
	phys_addr_t page;

	if (weakened(BULKHEAD_WEAK_RESTART))
		return;

	for (page = 0; page < PFN_PHYS(LOW_FRAMES); page += PAGE_SIZE) {
		bulkhead_frames[PHYS_PFN(page)] = FRAME_LOW;
		if (page && !e820__mapped_any(page, page + sizeof(halt), E820_TYPE_RAM))
			continue;
		set_memory_nx((unsigned long)__va(page), 1);
		set_memory_rw((unsigned long)__va(page), 1);
		memcpy(__va(page), halt, sizeof(halt));
	}
	/* The other vectors of real mode lead to the first halt, which is also the first vector. */
	memset(vectors + 1, 0, (NR_VECTORS - 1) * sizeof(*vectors));
	memcpy(__va(vectors[0][1] * 16 + vectors[0][0]), halt, sizeof(halt));
	memset(__va(WARM_RESET_VECTOR), 0, sizeof(u32));
}

bool bulkhead_forbids_store(unsigned long pfn)
{
	return frame_type(pfn) == FRAME_LOW;
}
