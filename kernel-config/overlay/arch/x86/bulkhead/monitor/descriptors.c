// SPDX-License-Identifier: GPL-2.0-only
/* The only descriptors that change after lock-down: those for the TLS of 32-bit programs. */
#include <asm/segment.h>

#include "monitor.h"

/* The S, DPL and "executable" bits. A gate or a code segment could lead into ring 0. */
#define KIND_MASK	GENMASK_ULL(46, 43)
#define USER_DATA	GENMASK_ULL(46, 44)

static_assert(sizeof_field(union bulkhead_args, words) == GDT_ENTRY_TLS_ENTRIES * sizeof(u64));

long monitor_load_tls(struct monitor_cpu *cpu, const u64 *descriptors)
{
	/* The CPU uses a read-only mapping. */
	u64 *gdt = frame_address(entry_pfn(*kernel_leaf(cpu->gdt.address)));
	unsigned int i;

	for (i = 0; i < GDT_ENTRY_TLS_ENTRIES; i++)
		if (descriptors[i] && (descriptors[i] & KIND_MASK) != USER_DATA)
			return monitor_refuse(cpu, BULKHEAD_BAD_DESCRIPTORS, GDT_ENTRY_TLS_MIN + i,
					      descriptors[i]);

	for (i = 0; i < GDT_ENTRY_TLS_ENTRIES; i++)
		WRITE_ONCE(gdt[GDT_ENTRY_TLS_MIN + i], descriptors[i]);
	return 0;
}
