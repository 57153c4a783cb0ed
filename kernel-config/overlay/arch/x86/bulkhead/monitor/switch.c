// SPDX-License-Identifier: GPL-2.0-only
/*
 * The switch gate table, and the crossings that it allows.
 *
 * Rights are never saved as a value. A CPU's record names the stack that it runs
 * on, the stack's record names the compartment, and the rights follow from that.
 */
#include <asm/trap_pf.h>

#include "monitor.h"

static bool within(u64 text, unsigned long address)
{
	return address >= MODULES_VADDR && (u32)address >= text >> 32 && (u32)address < (u32)text;
}

long monitor_load(struct monitor_cpu *cpu, u64 id, u64 core_text, u64 init_text)
{
	struct compartment *compartment;

	if (!id || id >= bulkhead_nr_compartments || loaded_compartment(id))
		return monitor_refuse(cpu, BULKHEAD_BAD_REQUEST, 0, id);

	compartment = &bulkhead_compartments[id];
	arch_atomic_set(&compartment->binding, BULKHEAD_KEY_PARKED);
	if (compartment->is_sealed && !monitor_take_sealed_key(compartment))
		return -ENOSPC;
	compartment->core_text = core_text;
	compartment->init_text = init_text;
	compartment->is_loaded = true;
	return 0;
}

static bool policy_allows(struct compartment *compartment, u64 gate, u64 target)
{
	struct rule *rule;
	bool is_own;

	if (!compartment || gate < compartment->first_rule || gate >= compartment->end_rule)
		return false;

	rule = &bulkhead_rules[gate];
	if (rule->kind > RULE_EXIT || rule->target || !is_text(type_at(target)))
		return false;

	is_own = within(compartment->core_text, target) || within(compartment->init_text, target);
	if (rule->kind == RULE_ENTRY)
		return is_own;
	return rule->export ? target == rule->export : target >= MODULES_VADDR && !is_own;
}

long monitor_register(struct monitor_cpu *cpu, u64 id, u64 gate, u64 target)
{
	if (!policy_allows(loaded_compartment(id), gate, target))
		return monitor_refuse(cpu, BULKHEAD_BAD_GATE, target, gate);
	WRITE_ONCE(bulkhead_rules[gate].target, target);
	return 0;
}

long monitor_unload(struct monitor_cpu *cpu, u64 id)
{
	struct compartment *compartment = loaded_compartment(id);
	unsigned int i;

	if (!compartment || arch_atomic_read(&compartment->binding) >= BINDING_ONE_CPU)
		return monitor_refuse(cpu, BULKHEAD_BAD_REQUEST, 0, id);

	for (i = compartment->first_rule; i < compartment->end_rule; i++)
		if (bulkhead_rules[i].kind <= RULE_EXIT)
			WRITE_ONCE(bulkhead_rules[i].target, 0);
	if (!monitor_give_up_key(compartment))
		return -EAGAIN;

	/* A task that oopsed inside has left its call open. One that runs is another's by now. */
	for (i = 1; i < NR_STACKS; i++) {
		int state = READ_ONCE(bulkhead_activations[i].state);

		if (state > RUNNING && READ_ONCE(bulkhead_activations[i].compartment) == id)
			arch_cmpxchg(&bulkhead_activations[i].state, state, IDLE);
	}
	compartment->is_loaded = false;
	return 0;
}

static struct rule *registered(u64 gate, enum rule_kind kind)
{
	struct rule *rule = gate < bulkhead_nr_rules ? &bulkhead_rules[gate] : NULL;

	return rule && rule->kind == kind && READ_ONCE(rule->target) ? rule : NULL;
}

static bool start_running(u64 stack, int state)
{
	return stack && stack < NR_STACKS && bulkhead_activations &&
	       arch_cmpxchg(&bulkhead_activations[stack].state, state, RUNNING) == state;
}

long monitor_abandon(struct monitor_cpu *cpu, u64 stack)
{
	if (!start_running(stack, CALLING_OUT) && !start_running(stack, TRAPPED) &&
	    !start_running(stack, IDLE))
		return monitor_refuse(cpu, BULKHEAD_BAD_REQUEST, 0, stack);
	WRITE_ONCE(bulkhead_activations[stack].state, IDLE);
	return 0;
}

/* If the compartment has no key yet, its call goes back to @state. */
static long run(struct monitor_cpu *cpu, unsigned int stack, int state)
{
	struct activation *activation = &bulkhead_activations[stack];

	if (!monitor_pin_key(cpu, &bulkhead_compartments[activation->compartment])) {
		/* Pairs with start_running(). */
		smp_store_release(&activation->state, state);
		return -EAGAIN;
	}
	cpu->stack = stack;
	return 0;
}

static struct bulkhead_reply stop(struct monitor_cpu *cpu, int state, long error)
{
	struct activation *activation = &bulkhead_activations[cpu->stack];
	struct bulkhead_reply reply = { error, activation->core_sp };

	monitor_unpin_key(cpu, &bulkhead_compartments[activation->compartment]);
	cpu->stack = 0;
	/* Pairs with start_running(). */
	smp_store_release(&activation->state, state);
	return reply;
}

struct bulkhead_reply monitor_enter(struct monitor_cpu *cpu, u64 gate, u64 frame, u64 core_sp)
{
	struct rule *entry = registered(gate, RULE_ENTRY);
	unsigned int stack = stack_at(frame);

	if (!entry || !start_running(stack, IDLE))
		return (struct bulkhead_reply){ monitor_refuse(cpu, BULKHEAD_BAD_GATE, frame, gate) };

	WRITE_ONCE(bulkhead_activations[stack].compartment, entry->compartment);
	bulkhead_activations[stack].return_frame = frame;
	bulkhead_activations[stack].core_sp = core_sp;
	return (struct bulkhead_reply){ run(cpu, stack, IDLE), READ_ONCE(entry->target) };
}

/*
 * Control goes back to the core whatever the verdict, for the core to log and act on.
 * A @gate beyond the switch gate table is the tagged target of an indirect call, which
 * the core checks against the policy.
 */
struct bulkhead_reply monitor_leave(struct monitor_cpu *cpu, u64 gate, u64 frame)
{
	struct activation *activation = &bulkhead_activations[cpu->stack];
	struct rule *exit = registered(gate, RULE_EXIT);
	bool is_allowed;

	if (gate == BULKHEAD_RETURN_GATE)
		return stop(cpu, IDLE, frame == activation->return_frame ? 0 : -EPERM);

	if (gate < bulkhead_nr_rules)
		is_allowed = exit && exit->compartment == activation->compartment;
	else
		is_allowed = is_text(type_at(gate ^ BULKHEAD_GATE_TAG));
	return stop(cpu, CALLING_OUT, is_allowed && stack_at(frame) == cpu->stack ? 0 : -EPERM);
}

/* Suspending cannot fail, so the reply has the private stack's number in place of an error. */
struct bulkhead_reply monitor_suspend(struct monitor_cpu *cpu, u64 ip, u64 error_code)
{
	unsigned int i;

	if (error_code == (X86_PF_PK | X86_PF_WRITE | X86_PF_PROT))
		for (i = 0; i < sizeof(cpu->store); i++)
			cpu->store[i] = monitor_read_text(ip + i);
	return stop(cpu, TRAPPED, cpu->stack);
}

struct bulkhead_reply monitor_resume(struct monitor_cpu *cpu, u64 stack, u64 core_sp)
{
	int state = core_sp ? CALLING_OUT : TRAPPED;

	if (!start_running(stack, state))
		return (struct bulkhead_reply){ monitor_refuse(cpu, BULKHEAD_BAD_RETURN, core_sp, stack) };

	if (core_sp)
		bulkhead_activations[stack].core_sp = core_sp;
	return (struct bulkhead_reply){ run(cpu, stack, state) };
}
