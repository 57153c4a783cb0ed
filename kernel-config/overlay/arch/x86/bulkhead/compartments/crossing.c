// SPDX-License-Identifier: GPL-2.0-only
/*
 * A call into a compartment. The core runs the module much as a hypervisor runs a
 * guest: until it returns, or wants a function called. That function runs here, on
 * the core's stack and with its rights, once the arguments have been checked.
 */
#include <linux/mm.h>
#include <linux/sched.h>

#include "checked/checked.h"

#define FRAME_WORDS	(sizeof(struct gate_frame) / sizeof(long))

static bool is_in_range(const struct rule *range, u64 value)
{
	if (range->is_signed)
		return sign_extend64(value, range->bits - 1) >= (s64)range->low &&
		       sign_extend64(value, range->bits - 1) <= (s64)range->high;
	value &= GENMASK_ULL(range->bits - 1, 0);
	return value >= range->low && value <= range->high;
}

static struct page *whole_page(unsigned long address)
{
	struct page *page;

	if (!PAGE_ALIGNED(address) || address < PAGE_OFFSET ||
	    address >= (unsigned long)high_memory || !virt_addr_valid(address))
		return NULL;
	page = virt_to_page(address);
	if (PageSlab(page) || PageReserved(page) || PageCompound(page) || !page_count(page) ||
	    bulkhead_is_heap_page(page))
		return NULL;
	return page;
}

/* Disown the page and flush every TLB, and only then let the callee see it. */
static bool give_page(struct domain *domain, unsigned long address)
{
	struct page *page = whole_page(address);

	if (!page || owner_of(page_to_pfn(page)) != domain->id || irqs_disabled() || !in_task())
		return false;
	bulkhead_disown(page_to_pfn(page), 1);
	bulkhead_flush_all();
	return true;
}

/* Another compartment may pass on only a page that it has just given up. */
static bool was_given(const struct gate_frame *caller, int number)
{
	const struct gate_frame *exit = (void *)caller->r13;
	const struct rule *clause;

	if (caller->ip != (unsigned long)bulkhead_call_returns)
		return !returns_to_checked_exit(caller->ip);
	if (exit->gate < bulkhead_nr_rules)
		for_each_clause(clause, &bulkhead_rules[exit->gate])
			if (clause->kind == RULE_GIVE && clause->argument == number)
				return true;
	return false;
}

static bool take_page(struct domain *domain, const struct gate_frame *caller, int number)
{
	unsigned long address = argument(caller, number);
	struct page *page = whole_page(address);

	if (!page || owner_of(page_to_pfn(page)) || !was_given(caller, number) ||
	    !bulkhead_claim(domain, (void *)address, 1))
		return false;
	bulkhead_forget_shapes(page_to_pfn(page), 1);
	return true;
}

static void check_output(struct domain *domain, unsigned long address, size_t size,
			 unsigned long ip, const struct checked_call *call)
{
	if (address && !(call && bulkhead_is_known(call, address, size)))
		bulkhead_check_store(domain, address, size, ip);
}

void bulkhead_check_clauses(struct domain *domain, const struct rule *gate,
			    const struct gate_frame *frame, const struct checked_call *call)
{
	const struct rule *clause;

	for_each_clause(clause, gate) {
		unsigned long value = argument(frame, clause->argument);

		switch (clause->kind) {
		case RULE_LEND:
			/* Loans come last, and need nothing done here. */
			return;
		case RULE_RANGE:
			if (!is_in_range(clause, value))
				bulkhead_violation(domain, BULKHEAD_BAD_ARGUMENT, clause->argument,
						   value, frame->ip, gate->name);
			break;
		case RULE_WRITES:
			check_output(domain, value, clause->low, frame->ip, call);
			break;
		case RULE_WRITES_SIZED:
			check_output(domain, value, argument(frame, clause->low), frame->ip, call);
			break;
		case RULE_FREES:
			bulkhead_check_free(domain, clause->low, value, frame->ip);
			break;
		case RULE_TAKE:
			if (!take_page(domain, frame, clause->argument))
				bulkhead_violation(domain, BULKHEAD_BAD_TRANSFER, value, 0,
						   frame->ip, gate->name);
			break;
		case RULE_GIVE:
			if (!give_page(domain, value))
				bulkhead_fatal_violation(domain, BULKHEAD_BAD_TRANSFER, value, 0,
							 frame->ip, gate->name);
			break;
		}
	}
}

/*
 * Make a call that the rule @exit allows, if there is one. @frame is a copy, which the
 * compartment cannot change between check and call.
 */
void bulkhead_call_for(struct domain *domain, const struct rule *exit, unsigned long function,
		       struct gate_frame *frame, const void *arguments,
		       const struct checked_call *call)
{
	if (!exit || exit->kind != RULE_EXIT)
		return bulkhead_call_out(frame, function, arguments, STACK_ARGUMENTS);
	bulkhead_check_clauses(domain, exit, frame, call);
	if (exit->service)
		return bulkhead_serve(domain, exit, frame, arguments);
	bulkhead_call_out(frame, function, arguments, exit->argument);
}

static void call_out(struct domain *domain, struct gate_frame *frame, const void *arguments)
{
	const struct rule *exit;
	unsigned long target;

	this_cpu_inc(domain->counts->exits);
	if (frame->gate < bulkhead_nr_rules) {
		exit = &bulkhead_rules[frame->gate];
		target = exit->target;
	} else {
		target = frame->gate ^ BULKHEAD_GATE_TAG;
		exit = bulkhead_check_call(domain, target, frame->ip);
	}
	bulkhead_call_for(domain, exit, target, frame, arguments, NULL);
}

/* The stack's top is padded, so that the arguments of a call never run off it. */
static struct gate_frame *first_frame(unsigned int stack)
{
	return (struct gate_frame *)(stack_top(stack) - STACK_ARGUMENTS * sizeof(long)) - 1;
}

static void adopt_results(struct gate_frame *caller, const struct gate_frame *results)
{
	caller->scratch = results->scratch;
	caller->flags = (caller->flags & ~X86_EFLAGS_IF) | (results->flags & X86_EFLAGS_IF);
}

static void enable_interrupts_if(unsigned long flags)
{
	if (flags & X86_EFLAGS_IF)
		local_irq_enable();
}

/* The compartment may have to wait for a key. It takes interrupts meanwhile, if it may. */
static struct leaving run(int request, unsigned long gate_or_stack, struct gate_frame *to,
			  const struct gate_frame *from, unsigned long words)
{
	struct leaving left;

	for (;;) {
		left = bulkhead_run(request, gate_or_stack, to, from, words);
		bulkhead_raise_deferred_nmi();
		if (left.frame)
			return left;

		BUG_ON(left.gate != -EAGAIN);
		enable_interrupts_if(from->flags);
		cpu_relax();
		local_irq_disable();
	}
}

/* Run one call into a compartment. bulkhead_entry_gate calls this with interrupts off. */
void bulkhead_run_entry(struct entry_frame *entry)
{
	struct gate_frame *caller = &entry->caller, *top, *private, frame;
	const struct rule *gate = &bulkhead_rules[caller->gate];
	struct domain *domain;
	struct leaving left;
	unsigned int stack;

	BUG_ON(caller->gate >= bulkhead_nr_rules || gate->kind != RULE_ENTRY || !gate->target);
	domain = bulkhead_domains[gate->compartment];
	this_cpu_inc(domain->counts->entries);
	bulkhead_check_clauses(domain, gate, caller, NULL);

	stack = bulkhead_get_stack(domain, caller->flags);
	bulkhead_stacks[stack].entry = entry;
	top = first_frame(stack);
	left = run(BULKHEAD_ENTER, caller->gate, top, caller, FRAME_WORDS + gate->argument);

	for (;;) {
		private = (void *)(left.frame & ~LEAVE_REFUSED);
		if ((unsigned long)private < stack_bottom(stack) || private > top)
			bulkhead_fatal_violation(domain, BULKHEAD_BAD_RETURN,
						 (unsigned long)private, 0, gate->target,
						 gate->name);
		frame = *private;
		frame.gate = left.gate;
		if (frame.gate == BULKHEAD_RETURN_GATE)
			break;

		entry->exit = private;
		if (left.frame & LEAVE_REFUSED)
			bulkhead_fatal_violation(domain, BULKHEAD_BAD_CALL,
						 frame.gate ^ BULKHEAD_GATE_TAG, 0, frame.ip,
						 "no gate of its own, and no function");
		enable_interrupts_if(frame.flags);
		call_out(domain, &frame, private + 1);
		frame.flags = (frame.flags & ~X86_EFLAGS_IF) | (native_save_fl() & X86_EFLAGS_IF);
		local_irq_disable();
		entry->exit = NULL;

		left = run(BULKHEAD_RESUME, stack, private, &frame, FRAME_WORDS);
	}

	if (left.frame & LEAVE_REFUSED)
		bulkhead_violation(domain, BULKHEAD_BAD_RETURN, (unsigned long)private,
				   (unsigned long)top, gate->target, gate->name);
	adopt_results(caller, &frame);
	bulkhead_put_stack(stack);
}
