// SPDX-License-Identifier: GPL-2.0-only
/*
 * The monitor gives a compartment's rights to whoever enters by one of its switch
 * gates. The probe enters that way, and makes one store in place of calling the
 * entry's function.
 */
#include <linux/objtool.h>

#include "compartments.h"
#include "probe.h"

extern char bulkhead_probe_stores[], bulkhead_probe_stored[];

/* As in switch_gates.S, the way back with the core's rights is not on the private stack. */
static noinline __noclone long store_inside(unsigned long gate, unsigned long top,
					    struct bulkhead_probe *probe)
{
	register unsigned long private_sp asm("r12") = top;
	register struct bulkhead_probe *request asm("r14") = probe;
	long error;

	asm volatile("	leaq 1f(%%rip), %%r8\n"
		     "	pushq %%r8\n"
		     "	movq %%rsp, %%rbx\n"
		     "	movl %[enter], %%edi\n"
		     "	movq %%r12, %%rdx\n"
		     "	movq %%rsp, %%rcx\n"
		     "	call bulkhead_enter\n"
		     "	testq %%rax, %%rax\n"
		     "	jz 2f\n"
		     "	popq %%r8\n"
		     "	jmp 1f\n"
		     "2:	movq %%r12, %%rsp\n"
		     "	movq %c[target](%%r14), %%rdi\n"
		     "	movq %c[value](%%r14), %%rax\n"
		     "bulkhead_probe_stores:\n"
		     "	movq %%rax, (%%rdi)\n"
		     "bulkhead_probe_stored:\n"
		     "	movl %[leave], %%edi\n"
		     "	movl %[return_gate], %%esi\n"
		     "	movq %%r12, %%rdx\n"
		     "	movq %%rbx, %%rsp\n"
		     "	jmp bulkhead_enter\n"
		     "1:\n"
		     : "=&a" (error), "+S" (gate), ASM_CALL_CONSTRAINT
		     : "r" (private_sp), "r" (request), [enter] "i" (BULKHEAD_ENTER),
		       [leave] "i" (BULKHEAD_LEAVE), [return_gate] "i" (BULKHEAD_RETURN_GATE),
		       [target] "i" (offsetof(struct bulkhead_probe, target)),
		       [value] "i" (offsetof(struct bulkhead_probe, value))
		     : "rbx", "rcx", "rdx", "rdi", "r8", "r9", "r10", "r11", "cc", "memory");
	return error;
}
STACK_FRAME_NON_STANDARD(store_inside);

/* Returns 0 if the compartment has no entry. */
static unsigned int any_entry(const struct compartment *compartment)
{
	unsigned int gate;

	for (gate = compartment->first_rule; gate < compartment->end_rule; gate++)
		if (bulkhead_rules[gate].kind == RULE_ENTRY && bulkhead_rules[gate].target)
			return gate;
	return 0;
}

/* The caller sees to it that the module is not unloaded meanwhile. */
int bulkhead_probe_store(unsigned int id, struct bulkhead_probe *probe)
{
	struct domain *domain = id < bulkhead_nr_compartments ? bulkhead_domains[id] : NULL;
	unsigned int gate = domain && !domain->is_checked ? any_entry(domain->compartment) : 0;
	unsigned int stack;
	unsigned long flags;
	long error;

	if (!gate)
		return -ENOENT;
	probe->error_code = 0;
	probe->fault_address = 0;

	local_irq_save(flags);
	stack = bulkhead_get_stack(domain, 0);
	do {
		error = store_inside(gate, stack_top(stack) - 2 * sizeof(long), probe);
	} while (error == -EAGAIN);
	bulkhead_raise_deferred_nmi();
	probe->is_granted = probe->error_code &&
			    bulkhead_may_store(domain, probe->fault_address, sizeof(probe->value));
	bulkhead_put_stack(stack);
	local_irq_restore(flags);
	return error;
}
EXPORT_SYMBOL_GPL(bulkhead_probe_store);

/* If a key stopped the probe, say so and skip the store. It is neither emulated nor logged. */
bool bulkhead_probe_fault(struct pt_regs *regs, unsigned long error_code, unsigned long address)
{
	struct bulkhead_probe *probe = (void *)regs->r14;

	if (regs->ip != (unsigned long)bulkhead_probe_stores)
		return false;
	probe->error_code = error_code;
	probe->fault_address = address;
	regs->ip = (unsigned long)bulkhead_probe_stored;
	return true;
}
