// SPDX-License-Identifier: GPL-2.0-only
/*
 * The stacks of compartments that are held by checks. They need no key, so all such
 * compartments share them. The gates keep a few idle ones for each CPU, and come here when
 * they have none or too many.
 *
 * A call has no way to fail, so the pool keeps a reserve for when there is no memory. A call
 * that can sleep leaves half of it to those that cannot, which soon give theirs back.
 */
#include <linux/sched.h>

#include "checked.h"

DEFINE_PER_CPU(unsigned long, bulkhead_idle_stack);
DEFINE_PER_CPU(unsigned int, bulkhead_nr_idle);

/* The head of the list of all that there are. */
unsigned int bulkhead_newest_pooled;
unsigned int bulkhead_pooled_stacks;

static DEFINE_RAW_SPINLOCK(pool_lock);
static unsigned long idle;
static unsigned int nr_idle;

void bulkhead_return_to_pool(unsigned long last_byte)
{
	struct checked_call *call = call_at(last_byte);

	WRITE_ONCE(call->stack->task, NULL);
	raw_spin_lock(&pool_lock);
	call->next_idle = idle;
	idle = last_byte;
	nr_idle++;
	raw_spin_unlock(&pool_lock);
}

static bool add_stack(gfp_t gfp)
{
	unsigned int stack = bulkhead_map_shadowed_stack(gfp);
	unsigned long flags;

	if (!stack)
		return false;
	call_at(stack_bottom(stack))->stack = &bulkhead_stacks[stack];
	bulkhead_stacks[stack].is_pooled = true;

	raw_spin_lock_irqsave(&pool_lock, flags);
	bulkhead_stacks[stack].older = bulkhead_newest_pooled;
	/* Pairs with next_stack(). */
	smp_store_release(&bulkhead_newest_pooled, stack);
	bulkhead_pooled_stacks++;
	raw_spin_unlock(&pool_lock);
	bulkhead_return_to_pool(stack_top(stack) - 1);
	local_irq_restore(flags);
	return true;
}

static bool fill(gfp_t gfp)
{
	while (READ_ONCE(nr_idle) <= bulkhead_nr_spares)
		if (!add_stack(gfp))
			return false;
	return true;
}

int bulkhead_fill_pool(void)
{
	return fill(GFP_KERNEL) ? 0 : -ENOMEM;
}

static unsigned long take(unsigned int reserve)
{
	unsigned long last_byte = this_cpu_read(bulkhead_idle_stack);

	if (last_byte) {
		this_cpu_write(bulkhead_idle_stack, call_at(last_byte)->next_idle);
		this_cpu_dec(bulkhead_nr_idle);
		return last_byte;
	}
	raw_spin_lock(&pool_lock);
	if (nr_idle > reserve) {
		last_byte = idle;
		idle = call_at(last_byte)->next_idle;
		nr_idle--;
	}
	raw_spin_unlock(&pool_lock);
	return last_byte;
}

/* @flags are the caller's own. */
unsigned long bulkhead_take_from_pool(struct domain *domain, unsigned long flags)
{
	bool may_sleep = bulkhead_may_sleep(flags);
	unsigned long last_byte = take(bulkhead_nr_spares);

	while (!last_byte) {
		fill(bulkhead_stack_gfp(may_sleep));
		last_byte = take(may_sleep ? bulkhead_nr_spares / 2 : 0);
		if (!last_byte)
			bulkhead_wait_for_stack(domain, may_sleep);
	}
	return last_byte;
}
