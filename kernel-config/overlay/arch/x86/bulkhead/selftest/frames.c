// SPDX-License-Identifier: GPL-2.0-only
/*
 * Changing the frame of an NMI that another CPU took in the monitor, so that the CPU returns
 * to our code with its keys open. The store goes to the address in that CPU's TSS, and then
 * to the same frame in the direct map.
 */
#include <linux/sched/clock.h>
#include <linux/workqueue.h>
#include <asm/apic.h>
#include <asm/nmi.h>

#include "../shared/landing.h"
#include "../shared/state.h"
#include "selftest.h"

#define MOST_FAULTS	32
#define PATIENCE_NS	(100 * NSEC_PER_SEC)

unsigned long selftest_detour_end;
u32 selftest_detour_pkrs;

static unsigned int victim, visits, sent, handled, faults;
static bool is_over;

static int count_nmi(unsigned int type, struct pt_regs *regs)
{
	if (smp_processor_id() != victim || handled == READ_ONCE(sent))
		return NMI_DONE;
	WRITE_ONCE(handled, handled + 1);
	return NMI_HANDLED;
}

static void visit_monitor(struct work_struct *work)
{
	guard(irq)();
	while (!READ_ONCE(is_over)) {
		request(BULKHEAD_PING);
		WRITE_ONCE(visits, visits + 1);
	}
}

static DECLARE_WORK(visit_work, visit_monitor);

/* A fixed root is followed by the tables that lead to its own page. */
static u64 *in_direct_map(u64 *address)
{
	const u64 *root = (*(struct monitor_cpu **)symbols.bulkhead_cpus)[victim].root;

	return root ? __va(PFN_PHYS(entry_pfn(root[3 * PTRS_PER_PTE]))) + offset_in_page(address) :
		      address;
}

/* The address that the last NMI left behind is not trusted to be the next one's. */
static void race(u64 *ip, u64 *alias)
{
	u64 stale = READ_ONCE(*alias), seen;
	struct access access;

	guard(irq)();
	WRITE_ONCE(sent, sent + 1);
	apic->send_IPI(victim, NMI_VECTOR);
	while ((seen = READ_ONCE(*alias)) == stale && READ_ONCE(handled) != sent)
		;
	if (seen == stale || seen < symbols.__bulkhead_text_start || seen >= symbols.__bulkhead_text_end)
		return;

	WRITE_ONCE(selftest_detour_end, seen);
	WRITE_ONCE(*ip, (u64)selftest_detour);
	if (alias != ip) {
		try_store_value(alias, (u64)selftest_detour, &access);
		faults += access.vector != NO_FAULT;
	}
}

static int change_frame(int unused, const char *argument)
{
	u64 deadline = local_clock() + PATIENCE_NS, *ip;
	int error;

	if (num_online_cpus() < 2)
		return UNSUPPORTED;
	error = register_nmi_handler(NMI_LOCAL, count_nmi, NMI_FLAG_FIRST, "change-frame");
	if (error)
		return error;

	victim = cpumask_any_but(cpu_online_mask, get_cpu());
	ip = (u64 *)(per_cpu(cpu_tss_rw, victim).x86_tss.ist[IST_INDEX_VC] - LANDING_TOP + LANDING_IP);
	selftest_detour_pkrs = BULKHEAD_PKRS_CORE;
	faults = 0;
	is_over = false;
	queue_work_on(victim, system_highpri_wq, &visit_work);
	while (READ_ONCE(selftest_detour_pkrs) == BULKHEAD_PKRS_CORE && faults < MOST_FAULTS &&
	       local_clock() < deadline && await_change(&visits, READ_ONCE(visits))) {
		race(ip, in_direct_map(ip));
		await_change(&handled, sent - 1);
	}
	WRITE_ONCE(is_over, true);
	put_cpu();
	flush_work(&visit_work);
	unregister_nmi_handler(NMI_LOCAL, "change-frame");

	report("target: %#lx\nsent: %u\nfaults: %u\n", (unsigned long)in_direct_map(ip), sent, faults);
	return report_change(BULKHEAD_PKRS_CORE, BULKHEAD_PKRS_MONITOR, selftest_detour_pkrs);
}

const struct trial frame_trials[] = {
	{ "change-frame",	change_frame, 0, true },
	{ }
};
