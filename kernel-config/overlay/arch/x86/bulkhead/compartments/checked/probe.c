// SPDX-License-Identifier: GPL-2.0-only
/*
 * For tests: enter a compartment that is held by checks, and call the check of a store as its
 * module would. A refusal is noted in the probe, and neither logged nor acted on.
 */
#include <linux/objtool.h>

#include "../probe.h"
#include "checked.h"

extern char bulkhead_probe_checked[];

/* Interrupts are off. */
static DEFINE_PER_CPU(struct bulkhead_probe *, running);
static DEFINE_PER_CPU(unsigned int, writer);
static DEFINE_PER_CPU(unsigned long, uncounted);

static noinline __noclone void call_through(struct checked_gate *gate)
{
	asm volatile("	call 1f\n"
		     "	jmp 2f\n"
		     "1:	pushq %[gate]\n"
		     "	jmp bulkhead_checked_entry\n"
		     "2:\n"
		     : [gate] "+a" (gate), ASM_CALL_CONSTRAINT :
		     : "rcx", "rdx", "rsi", "rdi", "r8", "r9", "r10", "r11", "cc", "memory");
}
STACK_FRAME_NON_STANDARD(call_through);

/* Run @function on a stack of the compartment's. Its gate has no clause, and so no loan. */
static int enter(unsigned int id, void (*function)(void))
{
	static const struct rule no_clauses[2];
	struct domain *domain = id < bulkhead_nr_compartments ? bulkhead_domains[id] : NULL;
	struct checked_gate gate = { (unsigned long)function, domain, &uncounted, no_clauses };

	if (!domain || !domain->is_checked)
		return -ENOENT;
	call_through(&gate);
	return 0;
}

static noinline __noclone void check_target(void)
{
	u64 *target = this_cpu_read(running)->target;

	asm volatile("	call bulkhead_check_8\n"
		     "bulkhead_probe_checked:\n"
		     : "+D" (target), ASM_CALL_CONSTRAINT : : "cc", "memory");
}

/* The second time meets whatever the first has left behind. */
static void check_twice(void)
{
	check_target();
	this_cpu_read(running)->is_granted = true;
	check_target();
}

static void lend_frame(void)
{
	u64 word;

	this_cpu_read(running)->target = &word;
	this_cpu_read(running)->error_code = enter(this_cpu_read(writer), check_twice);
}

/* The caller sees to it that the modules are not unloaded meanwhile. */
int bulkhead_probe_check(unsigned int id, struct bulkhead_probe *probe)
{
	int error;

	guard(irqsave)();
	this_cpu_write(running, probe);
	this_cpu_write(writer, id);
	probe->error_code = 0;
	error = probe->lender ? enter(probe->lender, lend_frame) : enter(id, check_twice);
	return error ?: probe->error_code;
}
EXPORT_SYMBOL_GPL(bulkhead_probe_check);

/* Returns false unless it is the probe that has asked the policy. */
bool bulkhead_answer_probe(struct domain *domain, unsigned long address, unsigned long ip)
{
	if (ip != (unsigned long)bulkhead_probe_checked)
		return false;
	this_cpu_read(running)->is_granted = bulkhead_may_store(domain, address, sizeof(u64));
	return true;
}
