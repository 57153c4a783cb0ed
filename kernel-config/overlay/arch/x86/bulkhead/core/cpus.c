// SPDX-License-Identifier: GPL-2.0-only
/*
 * The monitor's record of each CPU, and turning its keys on.
 *
 * With nosmt the kernel starts each sibling once and parks it. A parked CPU still runs
 * kernel code, for an NMI or a machine check, so it gets the keys too.
 */
#include <linux/delay.h>
#include <linux/vmalloc.h>
#include <asm/apic.h>
#include <asm/desc.h>
#include <asm/tlbflush.h>

#include "core.h"

#define PARKED_ANSWER_MS	10000

static int asked_cpu = -1;

/* No page has a key yet, so this changes nothing for now. */
static void enable_keys(void *unused)
{
	struct monitor_cpu *cpu = &bulkhead_cpus[smp_processor_id()];

	native_store_gdt(&cpu->gdt);
	store_idt(&cpu->idt);
	wrmsrl(MSR_IA32_PKRS, BULKHEAD_PKRS_CORE);
	cr4_set_bits(X86_CR4_PKS);
}

void bulkhead_parked_nmi(void)
{
	/* Pairs with ask_parked_cpus(). */
	if (smp_load_acquire(&asked_cpu) != smp_processor_id())
		return;
	if (bulkhead_active())
		bulkhead_request(BULKHEAD_FLUSH);
	else
		enable_keys(NULL);
	/* Pairs with ask_parked_cpus(). */
	smp_store_release(&asked_cpu, -1);
}

static bool ask_parked_cpus(void)
{
	unsigned int cpu, waited;

	for_each_cpu_andnot(cpu, &cpus_booted_once_mask, cpu_online_mask) {
		/* Pairs with bulkhead_parked_nmi(). */
		smp_store_release(&asked_cpu, cpu);
		preempt_disable();
		__apic_send_IPI(cpu, NMI_VECTOR);
		preempt_enable();
		/* Pairs with bulkhead_parked_nmi(). */
		for (waited = 0; smp_load_acquire(&asked_cpu) == cpu; waited++) {
			if (waited == PARKED_ANSWER_MS)
				return false;
			fsleep(USEC_PER_MSEC);
		}
	}
	return true;
}

/* Returns what is in the way of the monitor, or NULL. CPU hotplug must be disabled. */
const char *bulkhead_prepare_cpus(void)
{
	unsigned int i;

	/* The monitor reads its CPU's number from a descriptor. */
	if (nr_cpu_ids > VDSO_CPUNODE_MASK + 1)
		return "over 4096 possible CPUs; set nr_cpus=";
	bulkhead_cpus = vzalloc(nr_cpu_ids * sizeof(*bulkhead_cpus));
	if (!bulkhead_cpus)
		return "out of memory";

	bulkhead_nr_cpus = nr_cpu_ids;
	for_each_possible_cpu(i) {
		bulkhead_cpus[i].pkrs = BULKHEAD_PKRS_CORE;
		bulkhead_cpus[i].id = i;
		bulkhead_cpus[i].is_online = cpu_online(i);
		bulkhead_cpus[i].mailbox = per_cpu_ptr(&bulkhead_mailbox, i);
		bulkhead_cpus[i].new_ptes = per_cpu(bulkhead_new_ptes, i);
	}

	if (!ask_parked_cpus())
		return "a parked CPU does not answer";
	on_each_cpu(enable_keys, NULL, true);
	return NULL;
}

void bulkhead_set_cpu_types(void)
{
	struct monitor_cpu *cpu;

	bulkhead_set_type(bulkhead_cpus, nr_cpu_ids * sizeof(*bulkhead_cpus), FRAME_MONITOR);
	for (cpu = bulkhead_cpus; cpu < bulkhead_cpus + nr_cpu_ids; cpu++) {
		if (!cpu->gdt.address)
			continue;
		bulkhead_set_type(cpu->mailbox, sizeof(*cpu->mailbox), FRAME_MAILBOX);
		bulkhead_set_type(cpu->new_ptes, PAGE_SIZE, FRAME_MAILBOX);
		bulkhead_set_type((void *)cpu->idt.address, PAGE_SIZE, FRAME_MONITOR);
		bulkhead_set_type((void *)cpu->gdt.address, PAGE_SIZE, FRAME_MONITOR);
		bulkhead_set_type(&per_cpu(cpu_tss_rw, cpu->id), sizeof(struct tss_struct),
				  FRAME_MONITOR);
	}
}

/* Their TLBs have PTEs from before the keys. */
void bulkhead_flush_parked_cpus(void)
{
	WARN_ON(!ask_parked_cpus());
}

/* Only 32-bit programs have these descriptors, so most context switches change none. */
void bulkhead_load_tls(struct thread_struct *thread, unsigned int cpu)
{
	const u64 *loaded = (u64 *)&get_cpu_gdt_rw(cpu)[GDT_ENTRY_TLS_MIN];
	const u64 *wanted = (u64 *)thread->tls_array;

	if (likely(!((loaded[0] ^ wanted[0]) | (loaded[1] ^ wanted[1]) | (loaded[2] ^ wanted[2]))))
		return;
	if (bulkhead_active())
		bulkhead_request(BULKHEAD_LOAD_TLS, .words = { wanted[0], wanted[1], wanted[2] });
	else
		load_TLS(thread, cpu);
}
