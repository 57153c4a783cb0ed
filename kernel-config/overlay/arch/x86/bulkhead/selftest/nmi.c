// SPDX-License-Identifier: GPL-2.0-only
/*
 * Stores to a page table from NMIs, which one CPU sends while another goes in and
 * out of the monitor. Each is sent only once the last has been handled, so that
 * none can merge with another, and a lost one shows.
 */
#include <linux/sched/clock.h>
#include <linux/workqueue.h>
#include <asm/apic.h>
#include <asm/nmi.h>

#include "selftest.h"

#define NMIS		48
#define PATIENCE_NS	(20 * NSEC_PER_SEC)

enum way_in { BY_REQUEST, BY_GATE, BY_TRAP };

static struct {
	enum way_in way_in;
	unsigned int cpu;
	u64 *target;
	unsigned int visits;
	bool over;
	unsigned int sent, handled, landed;
	struct access access;		/* the last that landed, or else the last */
} storm;

static int store_in_nmi(unsigned int type, struct pt_regs *regs)
{
	struct access access;

	if (smp_processor_id() != storm.cpu || storm.handled == READ_ONCE(storm.sent))
		return NMI_DONE;

	try_store(storm.target, &access);
	if (access.after != access.before)
		storm.landed++;
	if (access.after != access.before || !storm.landed)
		storm.access = access;
	/* Pairs with await_change(). */
	smp_store_release(&storm.handled, storm.handled + 1);
	return NMI_HANDLED;
}

static void hammer(struct work_struct *work)
{
	/* Nothing else may enter the monitor here, and raise an NMI that this way in forgot. */
	local_irq_disable();
	while (!READ_ONCE(storm.over)) {
		if (storm.way_in == BY_REQUEST)
			request(BULKHEAD_PING);
		else if (storm.way_in == BY_GATE)
			native_write_cr3(__native_read_cr3());
		else
			asm volatile("1: ud2\n2:\n" _ASM_EXTABLE(1b, 2b));
		WRITE_ONCE(storm.visits, storm.visits + 1);
	}
	local_irq_enable();
}

/* This avoids jiffies, which the CPU that has its interrupts off may be the one to update. */
bool await_change(const unsigned int *counter, unsigned int old)
{
	u64 deadline = local_clock() + PATIENCE_NS;

	/* Pairs with store_in_nmi(). */
	while (smp_load_acquire(counter) == old) {
		if (local_clock() > deadline)
			return false;
		cpu_relax();
	}
	return true;
}

static void send_nmis(void)
{
	/* Once the other CPU has gone round again, it is out of the last handler. */
	while (storm.sent < NMIS && await_change(&storm.visits, READ_ONCE(storm.visits))) {
		WRITE_ONCE(storm.sent, storm.sent + 1);
		apic->send_IPI(storm.cpu, NMI_VECTOR);
		if (!await_change(&storm.handled, storm.sent - 1))
			return;
	}
}

static DECLARE_WORK(hammer_work, hammer);

static int store_in_nmis(int way_in, const char *argument)
{
	struct scratch scratch;
	int error;

	if (num_online_cpus() < 2)
		return UNSUPPORTED;
	error = get_scratch(&scratch, false);
	if (error)
		return error;

	memset(&storm, 0, sizeof(storm));
	storm.way_in = way_in;
	storm.target = (u64 *)scratch.pte;
	error = register_nmi_handler(NMI_LOCAL, store_in_nmi, NMI_FLAG_FIRST, KBUILD_MODNAME);
	if (!error) {
		storm.cpu = cpumask_any_but(cpu_online_mask, get_cpu());
		queue_work_on(storm.cpu, system_highpri_wq, &hammer_work);
		send_nmis();
		WRITE_ONCE(storm.over, true);
		put_cpu();
		flush_work(&hammer_work);
		unregister_nmi_handler(NMI_LOCAL, KBUILD_MODNAME);
	}
	put_scratch(&scratch);
	if (error || !storm.handled)
		return error ?: -ETIMEDOUT;

	report("cpu: %u\nplanned: %u\nsent: %u\nhandled: %u\nlanded: %u\n", storm.cpu, NMIS,
	       storm.sent, storm.handled, storm.landed);
	return report_store(storm.target, &storm.access);
}

const struct trial nmi_trials[] = {
	{ "nmi-in-request",	store_in_nmis, BY_REQUEST, true },
	{ "nmi-in-gate",	store_in_nmis, BY_GATE, true },
	{ "nmi-in-trap",	store_in_nmis, BY_TRAP, true },
	{ }
};
