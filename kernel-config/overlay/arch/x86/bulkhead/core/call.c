// SPDX-License-Identifier: GPL-2.0-only
/* Calling the monitor. */
#include <linux/export.h>
#include <linux/irqflags.h>
#include <linux/smp.h>
#include <asm/apic.h>
#include <asm/irq_vectors.h>

#include "core.h"

/*
 * monitor/traps.S sets a CPU's bit here, because it cannot trust the per-CPU
 * segment. On the way into or out of the monitor the CPU may have a compartment's
 * rights, so this page has BULKHEAD_KEY_TRANSIT.
 */
DECLARE_BITMAP(bulkhead_deferred_nmis, PAGE_SIZE * BITS_PER_BYTE) __page_aligned_bss;
DEFINE_PER_CPU(u64, bulkhead_raised_nmis);

DEFINE_PER_CPU_PAGE_ALIGNED(struct bulkhead_mailbox, bulkhead_mailbox);

/* The user's stack pointer during SYSCALL. Stock code keeps it in the TSS, which is read-only. */
DEFINE_PER_CPU(unsigned long, bulkhead_syscall_scratch);

/*
 * Held from a freeze or a retirement to its last step. Another revocation in between
 * would make the monitor demand the TLB flushes again.
 */
DEFINE_MUTEX(bulkhead_flush_mutex);

/*
 * Raise the NMI that this CPU deferred in the monitor, if any. Interrupts must be off.
 * `int $2` would be quicker than an IPI, but would not block a second NMI, which would
 * overwrite the frame of the first.
 */
bool bulkhead_raise_deferred_nmi(void)
{
	unsigned int cpu = smp_processor_id();

	if (likely(!test_bit(cpu, bulkhead_deferred_nmis)))
		return false;

	clear_bit(cpu, bulkhead_deferred_nmis);
	this_cpu_inc(bulkhead_raised_nmis);
	__apic_send_IPI(cpu, NMI_VECTOR);
	return true;
}

struct bulkhead_reply bulkhead_call(enum bulkhead_request request, u64 word0, u64 word1, u64 word2,
				    unsigned long ip)
{
	struct bulkhead_reply reply;
	unsigned long flags;

	local_irq_save(flags);
	reply = bulkhead_enter(request, word0, word1, word2, ip);
	bulkhead_raise_deferred_nmi();
	local_irq_restore(flags);

	if (unlikely(reply.error))
		bulkhead_print_violations();
	return reply;
}
EXPORT_SYMBOL_GPL(bulkhead_call);

static void flush_this_cpu(void *unused)
{
	bulkhead_request(BULKHEAD_FLUSH);
	bulkhead_forget_recent();
}

void bulkhead_flush_all(void)
{
	on_each_cpu(flush_this_cpu, NULL, true);
	bulkhead_flush_parked_cpus();
}
