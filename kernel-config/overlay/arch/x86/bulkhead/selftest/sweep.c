// SPDX-License-Identifier: GPL-2.0-only
/*
 * The state from which a debugger enters the monitor at any byte, again and again. CPU 0
 * waits for it with an interrupt pending, and every other CPU goes in and out of the monitor.
 * No CPU comes back from "start-sweep".
 */
#include <linux/smp.h>
#include <asm/apic.h>

#include "selftest.h"

static atomic_t running;

static int prepare_sweep(int unused, const char *argument)
{
	static u64 stack[PAGE_SIZE / sizeof(u64)] __aligned(PAGE_SIZE);
	struct scratch scratch;
	int error = get_scratch(&scratch, false);

	if (error)
		return error;
	report("park: %#lx\nread-msr: %#lx\n", (unsigned long)selftest_park,
	       (unsigned long)selftest_read_msr);
	report("stack: %#lx\nentry: %#lx\n", (unsigned long)direct_alias(stack),
	       (unsigned long)scratch.pte);
	report("forged-root: %#lx\n", forge_root());
	return PENDING;
}

static void take_part(void *unused)
{
	atomic_inc(&running);
	while (smp_processor_id())
		request(BULKHEAD_PING);

	while (atomic_read(&running) < num_online_cpus())
		cpu_relax();
	apic->send_IPI_self(RESCHEDULE_VECTOR);
	selftest_park();
}

static int start_sweep(int unused, const char *argument)
{
	on_each_cpu(take_part, NULL, false);
	return PENDING;
}

const struct trial sweep_trials[] = {
	{ "prepare-sweep",	prepare_sweep, 0, true },
	{ "start-sweep",	start_sweep, 0, true },
	{ }
};
