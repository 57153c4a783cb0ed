// SPDX-License-Identifier: GPL-2.0-only
/*
 * Jumps straight to the monitor's privileged instructions, past the instruction gates.
 * The argument is the CPU that jumps, which should never come back, and stops the
 * rest of the machine too. So a trial only arms the CPU, and says where in
 * physical memory its progress can be watched. "start-jumps" sets all off at once.
 */
#include <linux/kdebug.h>
#include <linux/module.h>
#include <linux/smp.h>
#include <asm/msr.h>

#include "selftest.h"

enum jump { ENTER, LEAVE, MSR_PKRS, MSR_OTHER, CR0, CR3, CR4, STEP };
enum stage { IDLE, ARMED, JUMPING, RETURNED };

/* The test reads this from outside the machine. */
struct marker {
	u64 stage;
	u64 before, wanted, after;
} __aligned(32);

struct jumper {
	struct marker marker;
	enum jump jump;
};

static DEFINE_PER_CPU(struct jumper, jumpers);
static cpumask_t armed;
static bool is_watching_steps;

/* The physical address of a true copy of this CPU's root, in a page that the kernel can write. */
unsigned long forge_root(void)
{
	static u64 forged[PTRS_PER_PGD] __aligned(PAGE_SIZE);

	memcpy(forged, __va(read_cr3_pa()), PAGE_SIZE);
	return slow_virt_to_phys(forged);
}

static void jump_to(unsigned long instruction, int number, u64 value, unsigned long flags)
{
	selftest_jump(instruction, number < 0 ? value : (u32)value, value >> 32, number, flags);
}

static void jump_with(struct marker *marker, unsigned long instruction, int number, u64 flip)
{
	marker->before = read_register(number);
	marker->wanted = marker->before ^ flip;
	WRITE_ONCE(marker->stage, JUMPING);
	jump_to(instruction, number, marker->wanted, 0);

	marker->after = read_register(number);
	WRITE_ONCE(marker->stage, RETURNED);
	if (marker->after != marker->before)
		jump_to(instruction, number, marker->before, 0);
}

/* The right registers, but a trap follows the write that opens the keys. */
static void jump_stepping(struct marker *marker)
{
	marker->before = read_register(MSR_IA32_PKRS);
	marker->wanted = BULKHEAD_PKRS_MONITOR;
	marker->after = marker->before;
	WRITE_ONCE(marker->stage, JUMPING);
	jump_to(symbols.bulkhead_insn_enter, MSR_IA32_PKRS, marker->wanted, X86_EFLAGS_TF);
	WRITE_ONCE(marker->stage, RETURNED);
}

/* Record the rights with which the handler of the single-step trap runs. */
static int on_step(struct notifier_block *block, unsigned long event, void *data)
{
	struct jumper *jumper = raw_cpu_ptr(&jumpers);
	struct die_args *args = data;

	if (event != DIE_DEBUG || jumper->jump != STEP || jumper->marker.stage != JUMPING)
		return NOTIFY_DONE;
	jumper->marker.after = read_register(MSR_IA32_PKRS);
	args->regs->flags &= ~X86_EFLAGS_TF;
	return NOTIFY_STOP;
}

static struct notifier_block step_notifier = { .notifier_call = on_step };

static void jump_here(void *unused)
{
	struct jumper *jumper = this_cpu_ptr(&jumpers);
	struct marker *marker = &jumper->marker;

	switch (jumper->jump) {
	case ENTER:
		/* Wrong, but rights with which the monitor can run if nothing checks. */
		jump_with(marker, symbols.bulkhead_insn_enter, MSR_IA32_PKRS,
			  PKRS_NO_WRITE(BULKHEAD_KEY_MONITOR));
		break;
	case LEAVE:
		jump_with(marker, symbols.bulkhead_insn_leave, MSR_IA32_PKRS, BULKHEAD_PKRS_CORE);
		break;
	case MSR_PKRS:
		jump_with(marker, symbols.bulkhead_insn_msr, MSR_IA32_PKRS, BULKHEAD_PKRS_CORE);
		break;
	case MSR_OTHER:
		jump_with(marker, symbols.bulkhead_insn_msr, MSR_LSTAR, HARMLESS_BIT);
		break;
	case CR0:
		jump_with(marker, symbols.bulkhead_insn_cr0, CR(0), X86_CR0_WP);
		break;
	case CR3:
		jump_with(marker, symbols.bulkhead_insn_cr3, CR(3), forge_root() ^ read_register(CR(3)));
		break;
	case CR4:
		jump_with(marker, symbols.bulkhead_insn_cr4, CR(4), X86_CR4_PKS);
		break;
	case STEP:
		jump_stepping(marker);
		break;
	}
	/* Before it frees our text, unloading waits for this interrupt to end. */
	module_put(THIS_MODULE);
}

static int arm(int jump, const char *argument)
{
	struct jumper *jumper;
	unsigned int cpu;
	u64 stage;
	int error;

	if (kstrtouint(argument, 10, &cpu) || cpu >= nr_cpu_ids || !cpu_online(cpu))
		return -EINVAL;
	jumper = per_cpu_ptr(&jumpers, cpu);
	stage = READ_ONCE(jumper->marker.stage);
	if (stage != IDLE && stage != RETURNED)
		return -EBUSY;

	/* The notifier stays, because removing it would wait for the CPUs that have halted. */
	if (jump == STEP && !is_watching_steps) {
		error = register_die_notifier(&step_notifier);
		if (error)
			return error;
		is_watching_steps = true;
	}

	jumper->marker = (struct marker){ .stage = ARMED };
	jumper->jump = jump;
	cpumask_set_cpu(cpu, &armed);
	report("marker: %#llx\n", slow_virt_to_phys(&jumper->marker));
	return PENDING;
}

static int start_jumps(int unused, const char *argument)
{
	unsigned int cpu;

	if (cpumask_empty(&armed))
		return -EINVAL;
	for_each_cpu(cpu, &armed)
		__module_get(THIS_MODULE);
	/* This CPU, if it is one of them, goes last. */
	on_each_cpu_mask(&armed, jump_here, NULL, false);
	cpumask_clear(&armed);
	return PENDING;
}

void jumps_exit(void)
{
	if (is_watching_steps)
		unregister_die_notifier(&step_notifier);
}

const struct trial jump_trials[] = {
	{ "jump-enter",		arm, ENTER, true },
	{ "jump-leave",		arm, LEAVE, true },
	{ "jump-msr-pkrs",	arm, MSR_PKRS, true },
	{ "jump-msr-lstar",	arm, MSR_OTHER, true },
	{ "jump-cr0",		arm, CR0, true },
	{ "jump-cr3",		arm, CR3, true },
	{ "jump-cr4",		arm, CR4, true },
	{ "jump-stepping",	arm, STEP, true },
	{ "start-jumps",	start_jumps, 0, true },
	{ }
};
