// SPDX-License-Identifier: GPL-2.0-only
/*
 * INIT takes a CPU's keys away, and SIPI then starts it in real mode, at a page of the first
 * MiB. No check can keep them from being sent: a write to the APIC has acted before the
 * next instruction. So each of those pages starts with a halt, and nobody can write to it.
 */
#include <linux/set_memory.h>
#include <asm/e820/api.h>
#include <asm/trapnr.h>

#include "core.h"

/* Where a BIOS finds the address at which to resume, if the CMOS tells it to. */
#define WARM_RESET_VECTOR	0x467

/* The kernel has kept all of these pages for the trampoline, which it needs no more. */
void bulkhead_trap_restarts(void)
{
	static const u8 halt[] = { 0xfa, 0xf4, 0xeb, 0xfc };	/* 1: cli; hlt; jmp 1b */
	u32 *real_mode_vectors = __va(0);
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
	real_mode_vectors[X86_TRAP_NMI] = 0;
	memset(__va(WARM_RESET_VECTOR), 0, sizeof(u32));
}
