// SPDX-License-Identifier: GPL-2.0-only
/*
 * The monitor's record of each CPU, and turning its keys on.
 *
 * With nosmt the kernel starts each sibling once and parks it. A parked CPU still runs
 * kernel code, for an NMI or a machine check, so it gets the keys too, and has to flush
 * its TLB whenever the others do.
 */
#include <linux/console.h>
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

/* An online CPU gets its landing only at lock-down, because it may switch tasks until then. */
static void prepare_parked_cpu(void)
{
	enable_keys(NULL);
	bulkhead_use_landing();
}

void bulkhead_parked_nmi(void)
{
	if (bulkhead_active()) {
		bulkhead_request(BULKHEAD_FLUSH);
		return;
	}
	/* Pairs with ask_parked_cpus(). */
	if (smp_load_acquire(&asked_cpu) != smp_processor_id())
		return;
	prepare_parked_cpu();
	/* Pairs with ask_parked_cpus(). */
	smp_store_release(&asked_cpu, -1);
}

#define for_each_parked_cpu(cpu) for_each_cpu_andnot(cpu, &cpus_booted_once_mask, cpu_online_mask)

static bool ask_parked_cpus(void)
{
	unsigned int cpu, waited;

	for_each_parked_cpu(cpu) {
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

static void prepare_to_stop(void)
{
	static const u16 ports[] = { 0x3f8, 0x2f8, 0x3e8, 0x2e8 };
	struct console *console;

	if (!x2apic_enabled())
		bulkhead_xapic_icr = (u32 *)(APIC_BASE + APIC_ICR);

	bulkhead_serial_port = ports[0];
	console_list_lock();
	for_each_console(console)
		if (!strcmp(console->name, "ttyS") && console->index < ARRAY_SIZE(ports))
			bulkhead_serial_port = ports[console->index];
	console_list_unlock();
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
		bulkhead_cpus[i].is_started = cpumask_test_cpu(i, &cpus_booted_once_mask);
		bulkhead_cpus[i].mailbox = per_cpu_ptr(&bulkhead_mailbox, i);
		bulkhead_cpus[i].new_ptes = per_cpu(bulkhead_new_ptes, i);
	}

	bulkhead_has_fixed_roots = bulkhead_wants_fixed_roots();
	bulkhead_has_invpcid = boot_cpu_has(X86_FEATURE_INVPCID);
	for_each_cpu(i, &cpus_booted_once_mask)
		if (!bulkhead_prepare_landing(i))
			return "out of memory";
	prepare_to_stop();

	if (!ask_parked_cpus())
		return "a parked CPU does not answer";
	on_each_cpu(enable_keys, NULL, true);
	return NULL;
}

void bulkhead_set_cpu_types(void)
{
	struct monitor_cpu *cpu;

	bulkhead_set_type(bulkhead_deferred_nmis, PAGE_SIZE, FRAME_TRANSIT);
	bulkhead_set_type(bulkhead_cpus, nr_cpu_ids * sizeof(*bulkhead_cpus), FRAME_MONITOR);
	for (cpu = bulkhead_cpus; cpu < bulkhead_cpus + nr_cpu_ids; cpu++) {
		if (!cpu->gdt.address)
			continue;
		bulkhead_set_landing_types(cpu->id);
		bulkhead_set_type(cpu->mailbox, sizeof(*cpu->mailbox), FRAME_MAILBOX);
		bulkhead_set_type(cpu->new_ptes, PAGE_SIZE, FRAME_MAILBOX);
		bulkhead_set_type((void *)cpu->idt.address, PAGE_SIZE, FRAME_MONITOR);
		bulkhead_set_type((void *)cpu->gdt.address, PAGE_SIZE, FRAME_MONITOR);
		bulkhead_set_type(&per_cpu(cpu_tss_rw, cpu->id), sizeof(struct tss_struct),
				  FRAME_MONITOR);
	}
}

/* This CPU has just flushed. One that does not follow makes the monitor refuse the next step. */
void bulkhead_flush_parked_cpus(void)
{
	unsigned long deadline = jiffies + msecs_to_jiffies(PARKED_ANSWER_MS);
	u64 wanted = READ_ONCE(bulkhead_cpus[raw_smp_processor_id()].flushed);
	unsigned int cpu;

	for_each_parked_cpu(cpu) {
		guard(preempt)();
		__apic_send_IPI(cpu, NMI_VECTOR);
	}
	for_each_parked_cpu(cpu)
		while (READ_ONCE(bulkhead_cpus[cpu].flushed) < wanted && time_before(jiffies, deadline))
			cond_resched();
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
