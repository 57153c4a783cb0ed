// SPDX-License-Identifier: GPL-2.0-only
/*
 * Private stacks. A call into a compartment has one to itself until it returns, so it
 * can sleep, migrate and be entered again. A compartment keeps its stacks for later
 * calls.
 *
 * One may be needed in any context, and a call has no way to fail. So the page tables are
 * made at boot, and so are spare stacks, each of which is lent for one call when there is
 * no memory. A call that can sleep leaves half of them to those that cannot, which soon
 * give theirs back.
 *
 * The area is followed by another of the same size, for the shadows of the stacks in the pool.
 */
#include <linux/mm.h>
#include <linux/vmalloc.h>
#include <asm/stacktrace.h>
#include <asm/tlbflush.h>

#include "checked/checked.h"

#define SPARES_PER_CPU	8

struct private_stack *bulkhead_stacks;

static DECLARE_BITMAP(used_slots, NR_STACKS) = { BIT(0) };

/* The spares are the stacks from 1 to bulkhead_nr_spares. They always have their pages. */
unsigned int bulkhead_nr_spares;

static struct vm_struct *area;

#define for_each_stack_page(address, stack) \
	for (address = stack_bottom(stack); address < stack_top(stack); address += PAGE_SIZE)

/* The shadow's pages follow the stack's own. */
static unsigned long page_of(unsigned int stack, unsigned int number)
{
	return stack_bottom(stack) + number % STACK_PAGES * PAGE_SIZE +
	       number / STACK_PAGES * SHADOW_OFFSET;
}

static bool map_stack(unsigned int stack, unsigned int nr_pages, gfp_t gfp)
{
	struct page *pages[2 * STACK_PAGES];
	unsigned int i;

	for (i = 0; i < nr_pages; i++) {
		pages[i] = alloc_page(gfp | __GFP_ZERO);
		if (!pages[i]) {
			while (i--)
				__free_page(pages[i]);
			return false;
		}
	}
	for (i = 0; i < nr_pages; i++) {
		/* These have no owner, and this keeps grants from their other mapping. */
		if (nr_pages > STACK_PAGES)
			bulkhead_set_area(pages[i], area);
		set_pte(virt_to_kpte(page_of(stack, i)), mk_pte(pages[i], PAGE_KERNEL));
	}
	atomic_long_add(nr_pages * PAGE_SIZE, &bulkhead_overhead);
	return true;
}

int bulkhead_reserve_stacks(void)
{
	unsigned long start;
	unsigned int stack;

	area = get_vm_area(2 * STACK_AREA_SIZE + STACK_SLOT_SIZE, VM_MAP);
	bulkhead_stacks = bulkhead_alloc_overhead(NR_STACKS * sizeof(*bulkhead_stacks));
	if (!area || !bulkhead_stacks)
		return -ENOMEM;
	start = ALIGN((unsigned long)area->addr, STACK_SLOT_SIZE);
	if (bulkhead_make_kernel_tables(start, 2 * STACK_AREA_SIZE))
		return -ENOMEM;

	atomic_long_add(2 * STACK_AREA_SIZE / PTRS_PER_PTE, &bulkhead_overhead);
	bulkhead_stack_area = start;

	bulkhead_nr_spares = min(SPARES_PER_CPU * (num_online_cpus() + 1), NR_STACKS / 4);
	for (stack = 1; stack <= bulkhead_nr_spares; stack++)
		if (!map_stack(stack, STACK_PAGES, GFP_KERNEL))
			return -ENOMEM;
	return 0;
}

/* Returns 0 if all the slots from @first to before @end are in use. */
static unsigned int take_slot(unsigned int first, unsigned int end)
{
	unsigned int stack;

	do {
		stack = find_next_zero_bit(used_slots, end, first);
		if (stack == end)
			return 0;
	} while (test_and_set_bit(stack, used_slots));
	return stack;
}

/* For the pool, which keeps it for good. Returns 0 if there is no memory or no slot. */
unsigned int bulkhead_map_shadowed_stack(gfp_t gfp)
{
	unsigned int stack = take_slot(bulkhead_nr_spares + 1, NR_STACKS);

	if (!stack || map_stack(stack, 2 * STACK_PAGES, gfp))
		return stack;
	clear_bit_unlock(stack, used_slots);
	return 0;
}

void bulkhead_wait_for_stack(struct domain *domain, bool may_sleep)
{
	if (find_next_zero_bit(used_slots, NR_STACKS, bulkhead_nr_spares + 1) == NR_STACKS)
		bulkhead_fatal_violation(domain, BULKHEAD_OVERFLOW, 0, NR_STACKS, _RET_IP_,
					 "every private stack is in use");
	if (may_sleep) {
		local_irq_enable();
		schedule_timeout_uninterruptible(1);
		local_irq_disable();
	}
	cpu_relax();
}

/* Returns 0 if there is neither memory nor a spare. */
static unsigned int new_stack(struct domain *domain, bool may_sleep)
{
	unsigned int stack = take_slot(bulkhead_nr_spares + 1, NR_STACKS);

	if (!stack)
		return 0;
	if (map_stack(stack, STACK_PAGES, bulkhead_stack_gfp(may_sleep))) {
		raw_spin_lock(&domain->stack_lock);
		domain->stacks++;
		bulkhead_stacks[stack].older = domain->newest_stack;
		/* Pairs with next_stack(). */
		smp_store_release(&domain->newest_stack, stack);
		raw_spin_unlock(&domain->stack_lock);
	} else {
		clear_bit_unlock(stack, used_slots);
		stack = take_slot(may_sleep ? 1 + bulkhead_nr_spares / 2 : 1,
				  1 + bulkhead_nr_spares);
		if (!stack)
			return 0;
	}

	bulkhead_claim_new(domain, (void *)stack_bottom(stack), STACK_PAGES);
	bulkhead_stacks[stack].domain = domain;
	return stack;
}

static unsigned int idle_stack(struct domain *domain)
{
	unsigned int stack;

	raw_spin_lock(&domain->stack_lock);
	stack = domain->idle_stack;
	if (stack)
		domain->idle_stack = bulkhead_stacks[stack].next_idle;
	raw_spin_unlock(&domain->stack_lock);
	return stack;
}

/* Interrupts must be off, here and in bulkhead_put_stack(). @flags are the caller's own. */
unsigned int bulkhead_get_stack(struct domain *domain, unsigned long flags)
{
	bool may_sleep = bulkhead_may_sleep(flags);
	unsigned int stack;

	while (!(stack = idle_stack(domain) ?: new_stack(domain, may_sleep)))
		bulkhead_wait_for_stack(domain, may_sleep);
	bulkhead_stacks[stack].entry = NULL;
	bulkhead_stacks[stack].task = current;
	return stack;
}

/* Go through a compartment's own stacks or the pool, and then the spares. Both ends are 0. */
static unsigned int next_stack(struct domain *domain, unsigned int stack)
{
	unsigned int *newest = domain->is_checked ? &bulkhead_newest_pooled : &domain->newest_stack;

	if (stack && stack <= bulkhead_nr_spares)
		return stack - 1;
	/* Pairs with new_stack() and add_stack(). */
	stack = stack ? bulkhead_stacks[stack].older : smp_load_acquire(newest);
	return stack ?: bulkhead_nr_spares;
}

/* The stack of another call that the current task is making into @domain, or 0. Start with 0. */
unsigned int bulkhead_next_call(struct domain *domain, unsigned int after)
{
	struct private_stack *stack;
	struct stack_info info;

	while ((after = next_stack(domain, after))) {
		stack = &bulkhead_stacks[after];
		/* A task that oopsed has left its call open, and current may have its address. */
		if (stack->task == current && stack->domain == domain && stack->entry &&
		    get_stack_info_noinstr((void *)stack->entry, current, &info))
			break;
	}
	return after;
}

static void free_slot(unsigned int stack)
{
	bulkhead_stacks[stack] = (struct private_stack){ };
	clear_bit_unlock(stack, used_slots);
}

void bulkhead_put_stack(unsigned int stack)
{
	struct domain *domain = bulkhead_stacks[stack].domain;
	unsigned long address;

	if (unlikely(stack <= bulkhead_nr_spares)) {
		for_each_stack_page(address, stack)
			bulkhead_disown(entry_pfn(*kernel_leaf(address)), 1);
		return free_slot(stack);
	}

	bulkhead_stacks[stack].task = NULL;
	raw_spin_lock(&domain->stack_lock);
	bulkhead_stacks[stack].next_idle = domain->idle_stack;
	domain->idle_stack = stack;
	raw_spin_unlock(&domain->stack_lock);
}

/* The task is about to exit, from inside one compartment or several. */
void bulkhead_abandon_stacks(void)
{
	unsigned long flags;
	unsigned int stack;
	long error;

	local_irq_save(flags);
	for_each_set_bit(stack, used_slots, NR_STACKS) {
		if (bulkhead_stacks[stack].task != current)
			continue;
		if (bulkhead_stacks[stack].is_pooled) {
			bulkhead_return_to_pool(stack_top(stack) - 1);
			continue;
		}
		error = bulkhead_request(BULKHEAD_ABANDON, .abandon.stack = stack).error;
		if (!error)
			bulkhead_put_stack(stack);
	}
	local_irq_restore(flags);
}

static void unmap_stack(unsigned int stack)
{
	struct page *pages[STACK_PAGES];
	unsigned int i;

	for (i = 0; i < STACK_PAGES; i++)
		pages[i] = pte_page(native_ptep_get_and_clear(virt_to_kpte(stack_bottom(stack) +
									   i * PAGE_SIZE)));
	flush_tlb_kernel_range(stack_bottom(stack), stack_top(stack));
	for (i = 0; i < STACK_PAGES; i++)
		__free_page(pages[i]);
	atomic_long_sub(STACK_PAGES * PAGE_SIZE, &bulkhead_overhead);
}

/* Called once the monitor has disowned the stacks. Those of tasks that oopsed are freed too. */
void bulkhead_free_stacks(struct domain *domain)
{
	unsigned int stack;

	for_each_set_bit(stack, used_slots, NR_STACKS) {
		if (runs_on(domain, stack)) {
			local_irq_disable();
			bulkhead_return_to_pool(stack_top(stack) - 1);
			local_irq_enable();
		}
		if (bulkhead_stacks[stack].is_pooled || bulkhead_stacks[stack].domain != domain)
			continue;
		if (stack > bulkhead_nr_spares)
			unmap_stack(stack);
		free_slot(stack);
	}
}

void bulkhead_stack_overflowed(unsigned long sp, unsigned long ip)
{
	bulkhead_fatal_violation(bulkhead_domain_of_stack(sp), BULKHEAD_OVERFLOW, sp, 0, ip,
				 "its stack");
}

/* The CPU could not push a frame. If that was a compartment's guard page, the core is unharmed. */
void bulkhead_double_fault(struct pt_regs *regs)
{
	unsigned int stack = stack_at(regs->sp);

	if (!user_mode(regs) && bulkhead_domain_of_stack(regs->sp))
		bulkhead_leave_ist_stack(bulkhead_stacks[stack].is_pooled ?
					 (unsigned long)bulkhead_stacks[stack].entry :
					 bulkhead_activations[stack].core_sp, regs->sp, regs->ip);
}
