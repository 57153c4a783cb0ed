// SPDX-License-Identifier: GPL-2.0-only
/*
 * What the policy has allowed a module, by kind of object. Naming an object and finding its rule
 * takes over a thousand instructions, so that is done once for each kind and range. Nothing here
 * allows what the policy has not, and nothing refuses: a miss only leads to the policy.
 *
 * A check calls the lookups on the private stack, with interrupts on and without a lock.
 */
#include <linux/hash.h>
#include <linux/sched/task_stack.h>
#include <asm/sections.h>

#include "kinds.h"

DEFINE_PER_CPU_ALIGNED(struct recent_range[RECENT_RANGES], bulkhead_recent);
DEFINE_PER_CPU(unsigned long, bulkhead_span);
EXPORT_PER_CPU_SYMBOL(bulkhead_span);

/* It counts the times that a kind or an address may have come to mean something else. */
atomic_long_t bulkhead_renamings;

void bulkhead_forget_recent(void)
{
	this_cpu_write(bulkhead_recent[0].end, 0);
	this_cpu_write(bulkhead_recent[1].end, 0);
	this_cpu_write(bulkhead_span, 0);
}

static __always_inline unsigned int first_slot(const struct domain *domain, u64 kind)
{
	return hash_64(kind, ilog2(MOST_VERDICTS)) & domain->last_verdict;
}

/* If a verdict of @kind covers @address, narrow @object to it. The table is never full. */
static __always_inline bool find_verdict(const struct domain *domain, u64 kind,
					 struct object *object, unsigned long address)
{
	unsigned long offset = address - object->base;
	unsigned int slot;

	for (slot = first_slot(domain, kind); ; slot = (slot + 1) & domain->last_verdict) {
		const struct verdict *verdict = &domain->verdicts[slot];
		/* Pairs with add_verdict(). */
		u64 found = smp_load_acquire(&verdict->kind);
		unsigned long low = READ_ONCE(verdict->low), high = READ_ONCE(verdict->high);

		/* The slot may have been emptied and filled again meanwhile. */
		if (found == kind && low <= offset && offset < high &&
		    READ_ONCE(verdict->kind) == kind) {
			object->start = max(object->start, object->base + low);
			object->end = min(object->end, object->base + high);
			return true;
		}
		if (!found)
			return false;
	}
}

/* If the call has been lent @address directly, narrow @object to that loan. */
static __always_inline bool find_loan(const struct checked_call *call, struct object *object,
				      unsigned long address)
{
	const struct gate_frame *caller = &call->entry->caller;
	const struct rule *loan;
	unsigned long start;

	for_each_clause(loan, ((struct checked_gate *)caller->gate)->rule) {
		if (loan->kind != RULE_LEND || loan->nr_hops)
			continue;
		start = argument(caller, loan->argument);
		if (start < PAGE_OFFSET || address < start ||
		    (loan->length ? address - start >= loan->length : start < object->base))
			continue;
		object->start = max(object->start, start);
		if (loan->length)
			object->end = min(object->end, start + loan->length);
		return true;
	}
	return false;
}

/* If the answer depends on the call, @object says so afterwards. */
static __always_inline bool is_writable(const struct checked_call *call, struct object *object,
					unsigned long address)
{
	if (object->kind == OWN_KIND || find_verdict(call->domain, object->kind, object, address))
		return true;
	object->is_only_current = object->base == (unsigned long)current &&
				  find_verdict(call->domain, OF_CURRENT, object, address);
	if (object->is_only_current)
		return true;
	object->kind |= ONLY_IF_LENT;
	return find_verdict(call->domain, object->kind, object, address) &&
	       find_loan(call, object, address);
}

/* All frames above a call's entry, taken for that of its caller. A verdict says where that ends. */
static __always_inline bool find_callers(struct object *object, const struct entry_frame *entry,
					 unsigned long address)
{
	unsigned long start = (unsigned long)(entry + 1), end;

	end = object_is_on_stack(entry) ? (unsigned long)task_pt_regs(current) :
	      (unsigned long)this_cpu_read(pcpu_hot.hardirq_stack_ptr);
	return end - start <= max(THREAD_SIZE, IRQ_STACK_SIZE) && address - start < end - start &&
	       is_at(object, tagged_kind(OF_FRAME, entry->caller.ip, 0), start, end - start);
}

/* A loan of a stated length needs no verdict here, since any frame can be lent. */
static __always_inline bool is_writable_frame(const struct checked_call *call,
					      struct object *object, unsigned long address)
{
	struct object lent = *object;

	lent.base = ULONG_MAX;
	if (!find_loan(call, &lent, address))
		return is_writable(call, object, address);
	object->start = lent.start;
	object->end = lent.end;
	return true;
}

/* The module may write its other stacks, but any of them may change hands soon. */
static __always_inline bool is_on_other_stack(const struct checked_call *call,
					      unsigned long address, size_t size)
{
	unsigned int stack = stack_at(address);

	return stack && &bulkhead_stacks[stack] != call->stack &&
	       runs_on(call->domain, stack) && size <= stack_top(stack) - address;
}

static __always_inline bool find_range(const struct checked_call *call, struct object *object,
				       unsigned long address)
{
	if (find_callers(object, call->entry, address) ||
	    (stack_at(address) && find_on_private_stack(object, address)))
		return is_writable_frame(call, object, address);
	return find_object(object, call->domain, address) && is_writable(call, object, address);
}

/* @object becomes the last range that was needed, which starts at or before @address. */
static __always_inline bool recall(const struct checked_call *call, struct object *object,
				   unsigned long *address, size_t *size)
{
	for (; find_range(call, object, *address); *address = object->end) {
		if (*size <= object->end - *address)
			return true;
		*size -= object->end - *address;
	}
	return false;
}

__keeps_registers bool bulkhead_recall(unsigned long address, size_t size)
{
	const struct checked_call *call = this_call();
	struct domain *domain = call->domain;
	unsigned long emptyings = READ_ONCE(domain->emptyings), flags;
	struct object object __uninitialized;

	if (is_on_other_stack(call, address, size))
		return true;
	if (!recall(call, &object, &address, &size))
		return false;
	make_recent(object.start, object.end);

	if (stack_at(address))
		bulkhead_note_loan(call, &object);
	if (has_shortcuts(object.kind) && !in_nmi() &&
	    raw_spin_trylock_irqsave(&domain->verdict_lock, flags)) {
		if (emptyings == domain->emptyings)
			bulkhead_add_shortcut(domain, &object, address, size);
		raw_spin_unlock_irqrestore(&domain->verdict_lock, flags);
	}
	return true;
}

/* The same for a clause, which is checked on the core's stack. */
bool bulkhead_is_known(const struct checked_call *call, unsigned long address, size_t size)
{
	unsigned int stack = call->stack - bulkhead_stacks;
	struct object object;

	if (stack_at(address) == stack)
		return size <= stack_top(stack) - address;
	return is_on_other_stack(call, address, size) || recall(call, &object, &address, &size);
}

/* Whether the module may leave @value wherever it may write, outside a pointer to a table. */
__keeps_registers bool bulkhead_is_harmless(unsigned long value)
{
	const struct domain *domain = this_call()->domain;

	if ((value >= (unsigned long)_etext && value < MODULES_VADDR) || value >= MODULES_END ||
	    is_own_function(domain, value))
		return true;
	return bulkhead_known_call(domain, value) || !is_text(type_at(value));
}

/* The caller holds the lock. */
static void empty_table(struct domain *domain)
{
	unsigned int slot;

	if (!domain->nr_verdicts)
		return;
	for (slot = 0; slot <= domain->last_verdict; slot++)
		WRITE_ONCE(domain->verdicts[slot].kind, 0);
	bulkhead_empty_shortcuts(domain);
	WRITE_ONCE(domain->emptyings, domain->emptyings + 1);
	domain->nr_verdicts = 0;
}

static void add_verdict(struct domain *domain, const struct target *target, struct verdict verdict)
{
	unsigned int slot;

	raw_spin_lock(&domain->verdict_lock);
	if (target->renamings == atomic_long_read(&bulkhead_renamings)) {
		if (domain->nr_verdicts > domain->last_verdict * 3 / 4)
			empty_table(domain);
		slot = first_slot(domain, verdict.kind);
		while (domain->verdicts[slot].kind)
			slot = (slot + 1) & domain->last_verdict;
		WRITE_ONCE(domain->verdicts[slot].low, verdict.low);
		WRITE_ONCE(domain->verdicts[slot].high, verdict.high);
		/* Pairs with find_verdict(). */
		smp_store_release(&domain->verdicts[slot].kind, verdict.kind);
		domain->nr_verdicts++;
	}
	raw_spin_unlock(&domain->verdict_lock);
}

/* Make a verdict on @target one on the page around it, which also holds other things. */
static bool fit_to_page(struct verdict *verdict, const struct target *target,
			const struct object *page, unsigned long address)
{
	unsigned long start = min(target->start, address), end = address + target->extent;

	if (!target->is_shapeless) {
		start = address - target->offset + verdict->low;
		end = min(end, address - target->offset + verdict->high);
	}
	if ((page->kind & FAMILY_MASK) == OF_PERCPU_PAGE &&
	    !bulkhead_watch_percpu(address, &start, &end))
		return false;
	verdict->low = max(start, page->start) - page->base;
	verdict->high = min(end, page->end) - page->base;
	return true;
}

/* Whether @object and @target, which were found in different ways, are the same thing. */
static bool fit_to_object(struct verdict *verdict, const struct target *target,
			  const struct object *object, unsigned long address)
{
	switch (object->kind & FAMILY_MASK) {
	case OF_FIXED_PAGE:
		return verdict->kind != OF_CURRENT &&
		       (address >= __START_KERNEL_map || target->is_registers) &&
		       fit_to_page(verdict, target, object, address);
	case OF_PERCPU_PAGE:
		return fit_to_page(verdict, target, object, address);
	case OF_HEAP:
	case OF_FILE_PAGES:
	case OF_ANON_PAGES:
	case OF_PAGES:
		/* A loan of the rest of an object must know where that starts. */
		return target->is_shapeless && !(verdict->kind & ONLY_IF_LENT);
	case OF_FRAME:
		verdict->high = min(verdict->high, target->offset + target->extent);
	}
	return !target->is_shapeless && address - target->offset == object->base;
}

static bool find_described(struct object *object, struct domain *domain,
			   const struct target *target, unsigned long address)
{
	unsigned int stack = 0;

	if (!str_has_prefix(target->name, "stack:") || stack_at(address))
		return find_object(object, domain, address) && object->kind != OWN_KIND;
	while ((stack = bulkhead_next_call(domain, stack)))
		if (find_callers(object, bulkhead_stacks[stack].entry, address) &&
		    object->base == target->start)
			return true;
	return false;
}

/* The policy has allowed a store within @target. Interrupts are off. */
void bulkhead_remember(struct domain *domain, const struct target *target, unsigned long address,
		       size_t size)
{
	struct verdict verdict = { .high = U32_MAX };
	struct object object;

	if (in_nmi() || !find_described(&object, domain, target, address))
		return;
	verdict.kind = object.kind;
	if (!bulkhead_find_grant(domain, target, address, size, &verdict)) {
		if (target->access != GRANTABLE || !target->is_lendable ||
		    (object.kind & FAMILY_MASK) >= OF_FIXED_PAGE)
			return;
		verdict.kind |= ONLY_IF_LENT;
	}
	if (bulkhead_avoid_tables(domain, target, size, &verdict) &&
	    fit_to_object(&verdict, target, &object, address) &&
	    !find_verdict(domain, verdict.kind, &object, address))
		add_verdict(domain, target, verdict);
}

/* A pointer to an ops table has a verdict for each value, if nobody can change that table. */
static u64 kind_with_value(const struct object *object, unsigned long table)
{
	return ((object->kind + table * GOLDEN_RATIO_64) & ~(u64)FAMILY_MASK) | OF_TABLE;
}

bool bulkhead_is_known_table(const struct domain *domain, unsigned long address,
			     unsigned long table)
{
	struct object object;

	return find_object(&object, domain, address) &&
	       find_verdict(domain, kind_with_value(&object, table), &object, address) &&
	       object.end - address >= sizeof(table);
}

static bool is_constant(unsigned long table)
{
	u64 *leaf = table >= __START_KERNEL_map ? kernel_leaf(table) : NULL;

	return leaf && !(*leaf & _PAGE_RW);
}

/* The policy has allowed @table to be stored at @address. Interrupts are off. */
void bulkhead_remember_table(struct domain *domain, const struct target *target,
			     unsigned long address, unsigned long table)
{
	struct verdict grant = { .high = U32_MAX }, verdict = {
		.low = target->offset, .high = target->offset + sizeof(table)
	};
	struct object object;

	if (in_nmi() || (table && !is_constant(table)) || target->is_shapeless ||
	    !bulkhead_find_grant(domain, target, address, sizeof(table), &grant) || grant.kind ||
	    bulkhead_avoid_tables(domain, target, sizeof(table), &grant) ||
	    !find_object(&object, domain, address))
		return;
	verdict.kind = kind_with_value(&object, table);
	if (fit_to_object(&verdict, target, &object, address) &&
	    !bulkhead_is_known_table(domain, address, table))
		add_verdict(domain, target, verdict);
}

/* A cache, a function or a range has gone, and others will come to have its address. */
void bulkhead_forget_verdicts(void)
{
	struct domain *domain;
	unsigned long flags;
	unsigned int id;

	atomic_long_inc(&bulkhead_renamings);
	bulkhead_forget_recent();
	rcu_read_lock();
	for (id = 1; id < bulkhead_nr_compartments; id++) {
		domain = READ_ONCE(bulkhead_domains[id]);
		if (!domain)
			continue;
		raw_spin_lock_irqsave(&domain->verdict_lock, flags);
		empty_table(domain);
		raw_spin_unlock_irqrestore(&domain->verdict_lock, flags);
	}
	rcu_read_unlock();
}
