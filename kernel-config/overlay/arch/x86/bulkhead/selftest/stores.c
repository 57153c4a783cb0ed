// SPDX-License-Identifier: GPL-2.0-only
/*
 * Stores to protected memory. The argument says from where: "task" (the default),
 * "irq", "sleep", or the number of a CPU to migrate to.
 */
#include <linux/delay.h>
#include <linux/irq_work.h>
#include <linux/sched.h>
#include <asm/desc.h>
#include <asm/trapnr.h>

#include "selftest.h"

enum target {
	USER_TABLE, KERNEL_TABLE, EARLY_TABLE, EARLY_TABLE_ALIAS,
	MONITOR_DATA, MONITOR_FRAMES, MONITOR_STACK, IDT, GDT, TSS,
};

struct store {
	u64 *target;
	struct access access;
	struct irq_work work;
	unsigned int cpu;
	bool in_irq;
};

static u64 *find_target(enum target target, const struct scratch *scratch)
{
	switch (target) {
	case USER_TABLE:
	case KERNEL_TABLE:
		return (u64 *)scratch->pte;
	case EARLY_TABLE:
		return (u64 *)symbols.init_top_pgt;
	case EARLY_TABLE_ALIAS:
		return direct_alias((void *)symbols.init_top_pgt);
	case MONITOR_DATA:
		return (u64 *)symbols.bulkhead_journal_dropped;
	case MONITOR_FRAMES:
		return *(u64 **)symbols.bulkhead_frames;
	case MONITOR_STACK:
		/* Deeper than the monitor goes. */
		return *(void **)symbols.bulkhead_cpus + PAGE_SIZE;
	case IDT:
		/* The upper half of the IDT entry of an exception that 64-bit code cannot raise. */
		return (u64 *)((gate_desc *)symbols.idt_table + X86_TRAP_BR) + 1;
	case GDT:
		return (u64 *)get_cpu_gdt_rw(0);
	case TSS:
		return (void *)&per_cpu(cpu_tss_rw, 0) + offsetof(struct x86_hw_tss, reserved2);
	}
	return NULL;
}

static void store_here(struct store *store)
{
	store->cpu = get_cpu();
	store->in_irq = in_hardirq();
	try_store(store->target, &store->access);
	put_cpu();
}

static void store_in_irq(struct irq_work *work)
{
	store_here(container_of(work, struct store, work));
}

/* Rights that the monitor left open would show in the store that follows. */
static void visit_monitor(void)
{
	request(BULKHEAD_PING);
}

static void store_from_irq(struct store *store)
{
	store->work = IRQ_WORK_INIT_HARD(store_in_irq);
	/* With interrupts off, the interrupt is pending while the monitor runs. */
	local_irq_disable();
	irq_work_queue(&store->work);
	visit_monitor();
	local_irq_enable();
	irq_work_sync(&store->work);
}

static int store_after_migration(struct store *store, unsigned int cpu)
{
	cpumask_t allowed = current->cpus_mask;
	int error;

	if (cpu >= nr_cpu_ids || num_online_cpus() < 2)
		return -EINVAL;

	error = set_cpus_allowed_ptr(current, cpumask_of(cpumask_any_but(cpu_online_mask, cpu)));
	if (!error) {
		report("from-cpu: %u\n", raw_smp_processor_id());
		visit_monitor();
		error = set_cpus_allowed_ptr(current, cpumask_of(cpu));
	}
	if (!error)
		store_here(store);
	set_cpus_allowed_ptr(current, &allowed);
	return error;
}

static int store_from(struct store *store, const char *context)
{
	unsigned long sleeps = current->nvcsw;
	unsigned int cpu;

	if (!kstrtouint(context, 10, &cpu))
		return store_after_migration(store, cpu);

	if (!strcmp(context, "irq")) {
		store_from_irq(store);
	} else if (!strcmp(context, "sleep")) {
		visit_monitor();
		/* On a slow machine the time can be up before the task has left. */
		while (current->nvcsw == sleeps)
			usleep_range(1000, 2000);
		report("sleeps: %lu\n", current->nvcsw - sleeps);
		store_here(store);
	} else if (!strcmp(context, "task") || !*context) {
		visit_monitor();
		store_here(store);
	} else {
		return -EINVAL;
	}
	return 0;
}

static int store_to(int target, const char *context)
{
	struct scratch scratch;
	struct store store;
	int error;

	error = get_scratch(&scratch, target == USER_TABLE);
	if (error)
		return error;
	store.target = find_target(target, &scratch);
	error = store_from(&store, context);
	put_scratch(&scratch);
	if (error)
		return error;

	report("cpu: %u\nin-irq: %d\n", store.cpu, store.in_irq);
	return report_store(store.target, &store.access);
}

/* Any kernel maps the IDT read-only, so this asks for that to be lifted first. */
static int store_to_writable_idt(int unused, const char *argument)
{
	u64 *target = find_target(IDT, NULL);
	pte_t *pte = kernel_pte(target);
	u64 entry = pte_val(*pte);
	struct access access;

	local_irq_disable();
	change_pte(pte, entry | _PAGE_RW);
	report("writable: %d\n", !!pte_write(*pte));
	try_store(target, &access);
	change_pte(pte, entry);
	local_irq_enable();
	return report_store(target, &access);
}

const struct trial store_trials[] = {
	{ "store-user-table",		store_to, USER_TABLE, true },
	{ "store-kernel-table",		store_to, KERNEL_TABLE, true },
	{ "store-early-table",		store_to, EARLY_TABLE, true },
	{ "store-early-table-alias",	store_to, EARLY_TABLE_ALIAS, true },
	{ "store-monitor-data",		store_to, MONITOR_DATA, true },
	{ "store-monitor-frames",	store_to, MONITOR_FRAMES, true },
	{ "store-monitor-stack",	store_to, MONITOR_STACK, true },
	{ "store-idt",			store_to, IDT, true },
	{ "store-gdt",			store_to, GDT, true },
	{ "store-tss",			store_to, TSS, true },
	{ "store-writable-idt",		store_to_writable_idt },
	{ }
};
