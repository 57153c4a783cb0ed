// SPDX-License-Identifier: GPL-2.0-only
/*
 * Memory that a compartment may write wherever it lies: what its callers have lent it, and the
 * links by which its objects hang in a list. A loan is looked at only when a store needs it, so
 * it adds nothing to the cost of a call.
 */
#include "checked/checked.h"

/* Where a loan starts, or 0 if a pointer on the way to it leads nowhere. */
static unsigned long start_of(const struct rule *loan, const struct gate_frame *caller)
{
	unsigned long pointer = argument(caller, loan->argument);
	unsigned int hop;

	for (hop = 0; hop < loan->nr_hops; hop++)
		if (!bulkhead_peek(pointer + loan->hops[hop], &pointer))
			return 0;
	return pointer;
}

static bool lends(const struct gate_frame *caller, const struct target *target,
		  unsigned long address, size_t size)
{
	const struct rule *clause;
	unsigned long start;

	for_each_clause(clause, entry_rule(caller)) {
		start = clause->kind == RULE_LEND ? start_of(clause, caller) : 0;
		if (start < PAGE_OFFSET || address < start)
			continue;
		if (clause->length ? address - start + size <= clause->length :
				     start >= target->start)
			return true;
	}
	return false;
}

/* What a task that has oopsed left on its stack may be anything. */
static bool is_entry_of(struct domain *domain, unsigned long gate)
{
	if (domain->is_checked)
		return gate - (unsigned long)domain->gates < domain->nr_gates * sizeof(*domain->gates);
	return gate >= domain->compartment->first_rule && gate < domain->compartment->end_rule;
}

/* A loan lasts while the module calls out, and so also when the callee calls it back. */
bool bulkhead_is_lent(struct domain *domain, const struct target *target, unsigned long address,
		      size_t size)
{
	const struct gate_frame *caller;
	unsigned int stack = 0;

	while ((stack = bulkhead_next_call(domain, stack))) {
		caller = &bulkhead_stacks[stack].entry->caller;
		if (is_entry_of(domain, caller->gate) && lends(caller, target, address, size))
			return true;
	}
	return false;
}

/* A list_head and an hlist_node both hold the link forwards, and then the link backwards. */
static unsigned long next_of(unsigned long node)
{
	unsigned long next;

	return bulkhead_peek(node, &next) ? next : 0;
}

static unsigned long prev_of(unsigned long node)
{
	return next_of(node + sizeof(long));
}

/* Whether @node points back at the node in which @link lies. */
static bool answers(unsigned long node, unsigned long link)
{
	return prev_of(node) == link || next_of(node) == link - sizeof(long);
}

static bool is_its_node(struct domain *domain, unsigned long node)
{
	return node >= PAGE_OFFSET && bulkhead_may_store(domain, node, sizeof(struct list_head));
}

/*
 * Whether storing @new at @link puts one of the module's nodes into a doubly linked list, or
 * takes one out. The neighbour may be any object, so the links around it must bear this out.
 */
bool bulkhead_is_link(struct domain *domain, unsigned long link, unsigned long new)
{
	unsigned long old;

	if (!bulkhead_find_rule(domain->id, RULE_LINK, "lists", NULL) || !bulkhead_peek(link, &old))
		return false;
	if (answers(old, link))
		return is_its_node(domain, old) || is_its_node(domain, new);

	/* The other neighbour has been linked already, or there is none. */
	if (!is_its_node(domain, new))
		return false;
	return prev_of(old) == new ||
	       (answers(new, link) && (next_of(new) == old || is_its_node(domain, next_of(old)) ||
				       is_its_node(domain, prev_of(old))));
}
