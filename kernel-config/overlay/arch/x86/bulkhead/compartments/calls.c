// SPDX-License-Identifier: GPL-2.0-only
/* Checking the functions that a compartment calls by pointer, or leaves for the core to call. */
#include <linux/hash.h>

#include "compartments.h"

/* Interrupts are off while this is in use. */
static DEFINE_PER_CPU(struct target, callee);

/* An import reached through a pointer keeps its clauses. */
static const struct rule *find_exit(struct domain *domain, unsigned long function)
{
	const struct rule *rule = &bulkhead_rules[domain->compartment->first_rule];

	for (; rule < &bulkhead_rules[domain->compartment->end_rule]; rule++)
		if (rule->kind == RULE_EXIT && rule->target == function)
			return rule;
	return NULL;
}

/* The rule that names a function, or else its class. Static functions may share a name. */
static const struct rule *find_call(struct domain *domain, const char *name)
{
	const struct rule *rule = bulkhead_find_rule(domain->id, RULE_CALL, name, NULL);
	const struct rule *fact = NULL;

	while (!rule && (fact = bulkhead_find_rule(0, RULE_FUNCTION, name, fact)))
		rule = bulkhead_find_rule(domain->id, RULE_CALL_CLASS, fact->class, NULL);
	return rule;
}

/* The rule for code whose prototypes no policy can know. */
static const struct rule *find_untyped_call(struct domain *domain, unsigned long function,
					    const struct target *target)
{
	struct module *mod = target->access == GRANTABLE ? __module_text_address(function) : NULL;

	if (type_at(function) == FRAME_JIT)
		return bulkhead_find_rule(domain->id, RULE_CALL, "bpf:*", NULL);
	if (mod && !bulkhead_find_compartment(mod->name))
		return bulkhead_find_rule(domain->id, RULE_CALL, "unconfined:*", NULL);
	return NULL;
}

/*
 * Return the rule that allows an indirect call, or NULL if there is none and the
 * policy only logs.
 */
const struct rule *bulkhead_check_call(struct domain *domain, unsigned long function,
				       unsigned long ip)
{
	const struct rule *rule = bulkhead_known_call(domain, function);
	struct target *target;
	unsigned long flags;

	if (rule)
		return rule;

	local_irq_save(flags);
	target = this_cpu_ptr(&callee);
	bulkhead_describe_function(function, target);
	rule = find_exit(domain, function);
	if (!rule && target->access == GRANTABLE)
		rule = find_call(domain, target->name);
	if (!rule)
		rule = find_untyped_call(domain, function, target);
	if (rule)
		WRITE_ONCE(domain->known_calls[hash_long(function, ilog2(KNOWN_CALLS))],
			   function << 32 | (rule - bulkhead_rules));
	else
		bulkhead_lacks_rule(domain, target->access == GRANTABLE, BULKHEAD_BAD_CALL,
				    function, 0, ip, "call %s", target->name);
	local_irq_restore(flags);
	return rule;
}

static bool is_code(unsigned long value)
{
	return value >= __START_KERNEL_map && is_text(type_at(value));
}

/*
 * Each slot of an ops table must be empty or hold code. If the module could have written the
 * table, that code must be a function which it may call.
 */
static void check_table(struct domain *domain, const struct rule *rule, unsigned long table,
			unsigned long ip)
{
	bool is_writable = bulkhead_may_store(domain, table, sizeof(long));
	unsigned long slots = rule->high, function;
	unsigned int slot;

	for_each_set_bit(slot, &slots, BITS_PER_LONG) {
		if (!bulkhead_peek(table + (rule->first_slot + slot) * sizeof(long), &function) ||
		    (function && !is_code(function)))
			return bulkhead_violation(domain, BULKHEAD_BAD_CALL, table, 0, ip,
						  "no table of operations");
		if (function && is_writable && !is_own_function(domain, function))
			bulkhead_check_call(domain, function, ip);
	}
}

/* The core may call what a stored pointer leads to, so the store is checked as a call. */
void bulkhead_check_pointer(struct domain *domain, const struct target *field,
			    unsigned long value, unsigned long ip)
{
	const struct rule *rule = NULL;

	if (!is_own_function(domain, value) && is_code(value))
		bulkhead_check_call(domain, value, ip);
	if (!value || field->is_shapeless)
		return;
	while ((rule = bulkhead_find_rule(domain->id, RULE_TABLE, field->name, rule)))
		if (rule->low == field->offset)
			check_table(domain, rule, value, ip);
}
