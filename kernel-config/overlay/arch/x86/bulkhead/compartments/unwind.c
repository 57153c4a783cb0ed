// SPDX-License-Identifier: GPL-2.0-only
/* Backtraces through compartments, as if the switch gates and private stacks were not there. */
#include <linux/sched.h>
#include <asm/stacktrace.h>
#include <asm/unwind.h>

#include "checked/checked.h"

/* x86-64 has no stack of this type otherwise. */
#define STACK_TYPE_PRIVATE	STACK_TYPE_SOFTIRQ

static struct private_stack *stack_of(struct task_struct *task, unsigned long address)
{
	unsigned int stack = stack_at(address);

	if (!stack || address < stack_bottom(stack) ||
	    READ_ONCE(bulkhead_stacks[stack].task) != task)
		return NULL;
	return &bulkhead_stacks[stack];
}

bool bulkhead_in_private_stack(unsigned long *sp, struct task_struct *task, struct stack_info *info)
{
	struct private_stack *stack = stack_of(task, (unsigned long)sp);

	if (!stack)
		return false;
	info->type = STACK_TYPE_PRIVATE;
	info->begin = (unsigned long *)stack_bottom(stack - bulkhead_stacks);
	info->end = (unsigned long *)stack_top(stack - bulkhead_stacks);
	info->next_sp = NULL;
	return true;
}

/* Both kinds of frame end with the return address, and hold the frame pointer at @bp. */
static bool return_to(struct unwind_state *state, unsigned long *bp, unsigned long *ip)
{
	/* The core's stack comes up again after each private one. */
	state->stack_mask = 0;
	if (get_stack_info(bp, state->task, &state->stack_info, &state->stack_mask) ||
	    !on_stack(&state->stack_info, bp, (void *)(ip + 1) - (void *)bp))
		return false;

	state->ip = READ_ONCE_NOCHECK(*ip);
	state->bp = READ_ONCE_NOCHECK(*bp);
	state->sp = (unsigned long)(ip + 1);
	state->regs = NULL;
	state->prev_regs = NULL;
	state->signal = false;
	return true;
}

/* If the frame is a switch gate's, step to the other stack and return true. */
bool bulkhead_unwind_gate(struct unwind_state *state)
{
	struct entry_frame *entry = (void *)state->sp;
	struct private_stack *stack;

	if (state->ip == (unsigned long)bulkhead_entry_returns &&
	    on_stack(&state->stack_info, entry, sizeof(*entry))) {
		struct gate_frame *exit = READ_ONCE_NOCHECK(entry->exit);

		return stack_of(state->task, (unsigned long)exit) &&
		       return_to(state, &exit->bp, &exit->ip);
	}
	if (returns_to_checked_exit(state->ip) && !state->signal) {
		struct checked_exit *exit = (void *)state->bp;

		return stack_of(state->task, state->bp) && return_to(state, &exit->bp, &exit->ip);
	}

	if (state->ip != (unsigned long)bulkhead_return_gate &&
	    state->ip != (unsigned long)bulkhead_checked_returns)
		return false;
	stack = stack_of(state->task, state->sp);
	return stack && return_to(state, &stack->entry->caller.bp, &stack->entry->caller.ip);
}

/* An oops scans the stack beside the unwinder. Have it change stacks too. */
void bulkhead_follow_unwinder(struct unwind_state *state, unsigned long **stack,
			      struct stack_info *info)
{
	unsigned long *next = unwind_get_return_address_ptr(state);

	if (!next || on_stack(info, next, sizeof(*next)))
		return;
	if (info->type != STACK_TYPE_PRIVATE && !stack_at((unsigned long)next))
		return;
	if (!get_stack_info(next, state->task, info, NULL))
		*stack = next - 1;
}
