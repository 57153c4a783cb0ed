// SPDX-License-Identifier: GPL-2.0-only
/* Pages that hold the identity of tasks. The kernel may change them, but only by asking. */
#include "monitor.h"

long monitor_seal_record(struct monitor_cpu *cpu, u64 address)
{
	u64 *leaf = kernel_leaf(address);

	if (!leaf || !(*leaf & _PAGE_RW) ||
	    !monitor_protect_frame(cpu, leaf, FRAME_RECORD, key_for(FRAME_RECORD)))
		return monitor_refuse(cpu, BULKHEAD_ALIAS, address, 0);
	return 0;
}

long monitor_write_record(struct monitor_cpu *cpu, u64 address, u64 words)
{
	u64 *leaf = kernel_leaf(address);

	if (!leaf || frame_type(entry_pfn(*leaf)) != FRAME_RECORD || !(*leaf & _PAGE_RW) ||
	    address % sizeof(u64) || words > (PAGE_SIZE - address % PAGE_SIZE) / sizeof(u64))
		return monitor_refuse(cpu, BULKHEAD_BAD_CREDENTIALS, address, words);
	copy_words((void *)address, cpu->mailbox->message, words);
	return 0;
}

long monitor_unseal_record(struct monitor_cpu *cpu, u64 address)
{
	if (type_at(address) != FRAME_RECORD)
		return monitor_refuse(cpu, BULKHEAD_BAD_CREDENTIALS, address, 0);
	monitor_unprotect_frame(kernel_leaf(address));
	return 0;
}
