// SPDX-License-Identifier: GPL-2.0-only
/* What the second CPU does to a module that is running on the first. */
#include <linux/delay.h>
#include <linux/hrtimer.h>
#include <linux/sched/task_stack.h>
#include <linux/workqueue.h>
#include <asm/apic.h>
#include <asm/bulkhead_abi.h>
#include <asm/irq_regs.h>
#include <asm/nmi.h>

#include "trial.h"

#define TICK_NS		(100 * NSEC_PER_USEC)
#define STORM_SIZE	400

enum event { INTERRUPT, NMI, SLEEP, PREEMPTION, MIGRATION, NMI_STORM };

/* Set once the event has been seen to happen. The module waits for it. */
bool trial_disturbed;
EXPORT_SYMBOL_GPL(trial_disturbed);

static enum event event;
static struct task_struct *task;
static const u64 *progress;
static unsigned long switches;

/* The handler's PKRS. That it can be stored here shows as much as its value. */
static u64 rights;
static bool is_seen;

static void see(void)
{
	rights = __rdmsr(MSR_IA32_PKRS);
	/* Pairs with disturb(). */
	smp_store_release(&is_seen, true);
}

static void see_if_in_module(struct pt_regs *regs)
{
	if (is_seen || current != task || regs->ip < MODULES_VADDR || object_is_on_stack((void *)regs->sp))
		return;
	dump_stack();
	see();
}

static struct hrtimer timer;

/* On the CPU that is to have the interrupts. */
static void start_timer(void *handler)
{
	hrtimer_init(&timer, CLOCK_MONOTONIC, HRTIMER_MODE_REL_PINNED);
	timer.function = handler;
	hrtimer_start(&timer, TICK_NS, HRTIMER_MODE_REL_PINNED);
}

static enum hrtimer_restart on_interrupt(struct hrtimer *unused)
{
	see_if_in_module(get_irq_regs());
	return HRTIMER_NORESTART;
}

static enum hrtimer_restart again(struct hrtimer *unused)
{
	hrtimer_forward_now(&timer, TICK_NS);
	return HRTIMER_RESTART;
}

static atomic_t nmis_sent;

static int on_nmi(unsigned int type, struct pt_regs *regs)
{
	if (event == NMI)
		see_if_in_module(regs);
	return atomic_xchg(&nmis_sent, 0) ? NMI_HANDLED : NMI_DONE;
}

/* The module spins and calls nothing, so it cannot have given up the CPU. */
static long on_its_cpu(void *unused)
{
	if (task->nivcsw > switches && task_is_running(task))
		see();
	return 0;
}

static u64 late_nmis;

/* With a fast timer, many of these arrive while the monitor suspends or resumes the module. */
static void storm(void)
{
	unsigned long deadline;
	int i;

	smp_call_function_single(0, start_timer, again, true);
	for (late_nmis = 0, i = 0; i < STORM_SIZE && !late_nmis; i++) {
		atomic_set(&nmis_sent, 1);
		apic->send_IPI(0, NMI_VECTOR);
		for (deadline = jiffies + 10 * HZ; atomic_read(&nmis_sent) && !late_nmis; )
			late_nmis = time_after(jiffies, deadline);
		usleep_range(50, 500);
	}
	hrtimer_cancel(&timer);
	atomic_set(&nmis_sent, 0);
	see();
}

static u64 count_late_nmis(void)
{
	return late_nmis;
}

static void try_event(void)
{
	switch (event) {
	case INTERRUPT:
		smp_call_function_single(0, start_timer, on_interrupt, true);
		msleep(1);
		hrtimer_cancel(&timer);
		break;
	case NMI:
		if (!atomic_xchg(&nmis_sent, 1))
			apic->send_IPI(0, NMI_VECTOR);
		break;
	case NMI_STORM:
		storm();
		break;
	case SLEEP:
		if (task->nvcsw > switches)
			see();
		break;
	case PREEMPTION:
		work_on_cpu(0, on_its_cpu, NULL);
		break;
	case MIGRATION:
		if (task_cpu(task) == 0 && !set_cpus_allowed_ptr(task, cpumask_of(1)) &&
		    task_cpu(task) == 1)
			see();
	}
}

static void disturb(struct work_struct *work)
{
	while (READ_ONCE(*progress) != WAITING)
		msleep(1);
	switches = event == SLEEP ? task->nvcsw : task->nivcsw;

	if (event == NMI || event == NMI_STORM)
		register_nmi_handler(NMI_LOCAL, on_nmi, 0, "trial");
	/* Pairs with see(). */
	while (!smp_load_acquire(&is_seen) || atomic_read(&nmis_sent)) {
		if (!READ_ONCE(is_seen))
			try_event();
		msleep(1);
	}
	if (event == NMI || event == NMI_STORM)
		unregister_nmi_handler(NMI_LOCAL, "trial");
	WRITE_ONCE(trial_disturbed, true);
}

static DECLARE_WORK(disturb_work, disturb);

/* @wait sets *@word to WAITING, and goes on once it has been disturbed. */
static u64 disturbed(enum event what, u64 *word, u64 (*wait)(bool, u64 *, u64), u64 *target,
		     u64 value)
{
	flush_work(&disturb_work);
	event = what;
	task = current;
	progress = word;
	rights = 0;
	is_seen = false;
	trial_disturbed = false;

	set_cpus_allowed_ptr(current, cpumask_of(0));
	queue_work_on(1, system_wq, &disturb_work);
	return wait(what == SLEEP, target, value);
}

static DECLARE_COMPLETION(unblocked);

/* One long sleep, during which the caller's compartment is never entered. */
void trial_block(void)
{
	wait_for_completion(&unblocked);
	/* No tail call, so that the sleeper's wchan names this function. */
	barrier();
}
EXPORT_SYMBOL_GPL(trial_block);

static u64 unblock(void)
{
	complete(&unblocked);
	return 0;
}

static u64 handler_rights(void)
{
	return rights;
}

static u64 core_rights(void)
{
	return __rdmsr(MSR_IA32_PKRS);
}

/* A tick adds one to the upper half of the counter. The lower half is the module's. */
atomic64_t trial_counter;
EXPORT_SYMBOL_GPL(trial_counter);

u64 trial_ticks;
EXPORT_SYMBOL_GPL(trial_ticks);

static bool is_contending;

/*
 * QEMU's CPUs take turns. This one's ends at each cpu_relax(), and the other's at
 * each interrupt, wherever it then is. The timer only makes those more frequent.
 */
static void contend(struct work_struct *work)
{
	start_timer(again);
	while (READ_ONCE(is_contending)) {
		atomic64_add(BIT_ULL(32), &trial_counter);
		WRITE_ONCE(trial_ticks, trial_ticks + 1);
		cpu_relax();
	}
	hrtimer_cancel(&timer);
}

static DECLARE_WORK(contend_work, contend);

/* @update returns what it added to the counter. This returns what the counter lacks. */
static u64 contended(u64 (*update)(u64, u64), u64 how, u64 ticks)
{
	u64 added;

	atomic64_set(&trial_counter, 0);
	trial_ticks = 0;
	is_contending = true;
	set_cpus_allowed_ptr(current, cpumask_of(0));
	queue_work_on(1, system_wq, &contend_work);
	added = update(how, ticks);
	WRITE_ONCE(is_contending, false);
	flush_work(&contend_work);
	return added + (trial_ticks << 32) - atomic64_read(&trial_counter);
}

const struct operation disturb_operations[] = {
	OPERATION(disturbed), OPERATION(handler_rights), OPERATION(core_rights),
	OPERATION(unblock), OPERATION(contended), OPERATION(count_late_nmis), { }
};
