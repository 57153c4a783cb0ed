// SPDX-License-Identifier: GPL-2.0-only
/* Setting up the gates of a compartment that is held by checks, and what they leave to C. */
#include <linux/slab.h>
#include <linux/vmalloc.h>

#include "../probe.h"
#include "checked.h"

#define CHECK_PREFIX		"bulkhead_check_"
#define GATE_PREFIX		"bulkhead_checked_"

/* A larger module writes more kinds of object. */
#define TEXT_PER_VERDICT	256
#define FEWEST_VERDICTS		32

static DEFINE_PER_CPU(unsigned long, uncounted);

#define OWN_GATE(name, function)					\
	const struct checked_gate bulkhead_##name##_gate = {		\
		.target = (unsigned long)function, .count = &uncounted	\
	}

OWN_GATE(policy, bulkhead_ask_policy);
OWN_GATE(wrong_return, bulkhead_wrong_return);
OWN_GATE(wrong_stack, bulkhead_wrong_stack);

/* A large kmalloc object would be open to a policy that has page:other. */
static void *allocate(struct domain *domain, size_t size)
{
	size = size > PAGE_SIZE ? PAGE_ALIGN(size) : kmalloc_size_roundup(size);
	domain->overhead += size;
	atomic_long_add(size, &bulkhead_overhead);
	return size > PAGE_SIZE ? vzalloc(size) : kzalloc(size, GFP_KERNEL);
}

int bulkhead_init_checks(struct domain *domain, unsigned int nr_gates)
{
	unsigned int count = domain->mod->mem[MOD_TEXT].size / TEXT_PER_VERDICT;

	count = roundup_pow_of_two(clamp(count, FEWEST_VERDICTS, MOST_VERDICTS));
	domain->is_checked = true;
	bulkhead_empty_shortcuts(domain);
	domain->nr_gates = nr_gates;
	domain->last_verdict = count - 1;
	domain->verdicts = allocate(domain, count * sizeof(*domain->verdicts));
	domain->gates = allocate(domain, nr_gates * sizeof(*domain->gates));
	return domain->verdicts && domain->gates ? bulkhead_fill_pool() : -ENOMEM;
}

void bulkhead_free_checks(struct domain *domain)
{
	kvfree(domain->verdicts);
	kvfree(domain->gates);
}

static u8 kind_of_entry(const struct rule *entry)
{
	/* Loans come last, and need nothing done at the gate. */
	bool has_checks = entry[1].kind >= RULE_RANGE && entry[1].kind != RULE_LEND;

	return has_checks || entry->argument ? GATE_IN_C : 0;
}

/* gates.S can check one length through each of the first arguments, or memcpy()'s. */
static u8 kind_of_exit(const struct rule *exit, u32 *lengths)
{
	const struct rule *clause;
	u8 kind = 0;

	if (exit->service || (exit->argument > FEW_WORDS && !exit->is_leaf))
		return GATE_IN_C;
	for_each_clause(clause, exit) {
		if (clause->kind == RULE_WRITES_SIZED && !clause->argument && clause->low == 2 &&
		    !kind) {
			kind = GATE_WRITES | GATE_SIZED;
		} else if (clause->kind == RULE_WRITES && clause->argument < CHECKED_ARGUMENTS &&
			   clause->low <= PAGE_SIZE && !lengths[clause->argument] &&
			   (clause->argument || !kind)) {
			lengths[clause->argument] = clause->low;
			kind |= GATE_WRITES | (clause->argument ? GATE_WRITES_MORE : 0);
		} else {
			return GATE_IN_C;
		}
	}
	return kind | (exit->is_leaf ? GATE_LEAF : exit->argument ? GATE_FEW_WORDS : 0);
}

/* Returns what the stub is to push. The monitor has given @rule its target. */
unsigned long bulkhead_make_gate(struct domain *domain, unsigned int row, const struct rule *rule)
{
	struct checked_gate *gate = &domain->gates[row];

	*gate = (struct checked_gate){ rule->target, domain, .rule = rule };
	if (rule->kind == RULE_ENTRY) {
		gate->count = &domain->counts->entries;
		gate->kind = kind_of_entry(rule);
	} else {
		gate->count = &domain->counts->exits;
		gate->kind = kind_of_exit(rule, gate->lengths);
	}
	return (unsigned long)gate;
}

/*
 * Without the monitor there is no private stack. Resolve the module's checks to nothing, and
 * its gates to the keyed ones, which are then plain jumps.
 */
void bulkhead_skip_checks(Elf64_Shdr *sections, const Elf64_Shdr *symtab)
{
	const char *names = (char *)sections[symtab->sh_link].sh_addr, *name;
	Elf64_Sym *symbol = (void *)symtab->sh_addr;

	for (; (unsigned long)(symbol + 1) <= symtab->sh_addr + symtab->sh_size; symbol++) {
		if (symbol->st_shndx != SHN_UNDEF || symbol->st_name >= sections[symtab->sh_link].sh_size)
			continue;
		name = names + symbol->st_name;
		if (str_has_prefix(name, CHECK_PREFIX))
			symbol->st_value = (unsigned long)bulkhead_no_check;
		else if (!strcmp(name, GATE_PREFIX "entry"))
			symbol->st_value = (unsigned long)bulkhead_entry_gate;
		else if (str_has_prefix(name, GATE_PREFIX))
			symbol->st_value = (unsigned long)bulkhead_exit_gate;
		else
			continue;
		symbol->st_shndx = SHN_ABS;
	}
}

/* For an entry that has clauses or words on the stack, or finds no idle stack. Interrupts are off. */
unsigned long bulkhead_prepare_entry(struct entry_frame *entry)
{
	struct checked_gate *gate = (void *)entry->caller.gate;
	unsigned long last_byte, *words;
	unsigned int i;

	bulkhead_check_clauses(gate->domain, gate->rule, &entry->caller, NULL);
	last_byte = bulkhead_take_from_pool(gate->domain, entry->caller.flags);
	words = (unsigned long *)(last_byte + 1) - STACK_ARGUMENTS;
	for (i = 0; i < gate->rule->argument; i++)
		words[i] = argument(&entry->caller, NR_ARGUMENTS + i);
	return last_byte;
}

/* @frame is on the core's stack, where the module cannot change it between check and call. */
void bulkhead_leave_by_gate(struct gate_frame *frame, struct checked_exit *exit)
{
	struct checked_gate *gate = (void *)frame->gate;

	frame->gate = gate->rule - bulkhead_rules;
	bulkhead_call_for(gate->domain, gate->rule, gate->target, frame, exit + 1,
			  call_at((unsigned long)exit));
}

void bulkhead_leave_by_pointer(struct gate_frame *frame, struct checked_exit *exit)
{
	struct checked_call *call = call_at((unsigned long)exit);
	struct domain *domain = call->domain;
	unsigned long function = frame->gate;

	this_cpu_inc(domain->counts->exits);
	if (!bulkhead_known_call(domain, function) && !is_text(type_at(function)))
		bulkhead_fatal_violation(domain, BULKHEAD_BAD_CALL, function, 0, frame->ip,
					 "no gate of its own, and no function");
	frame->gate ^= BULKHEAD_GATE_TAG;
	bulkhead_call_for(domain, bulkhead_check_call(domain, function, frame->ip), function, frame,
			  exit + 1, call);
}

/* A check has no verdict to go by. It was called with the stack pointer at @sp. */
void bulkhead_ask_policy(unsigned long address, size_t size, const unsigned long *sp)
{
	struct domain *domain = call_at((unsigned long)sp)->domain;
	unsigned int stack = stack_at((unsigned long)sp);
	unsigned long ip = sp[-1], value = READ_ONCE(sp[0]), flags;

	if (bulkhead_answer_probe(domain, address, ip))
		return;
	this_cpu_inc(domain->counts->lookups);
	if (stack_at(address) == stack) {
		if (size != SIZE_OF_POINTER &&
		    (address < (unsigned long)sp || size > stack_top(stack) - address))
			bulkhead_fatal_violation(domain, BULKHEAD_OVERFLOW, address, 0, ip, "its stack");
	} else if (size != SIZE_OF_POINTER) {
		bulkhead_check_store(domain, address, size, ip);
	} else if (!bulkhead_is_known_table(domain, address, value)) {
		local_irq_save(flags);
		bulkhead_check_value(domain, address, value, ip);
		local_irq_restore(flags);
	}
}

void bulkhead_wrong_return(const unsigned long *slot, unsigned long ip)
{
	bulkhead_fatal_violation(call_at((unsigned long)slot)->domain, BULKHEAD_BAD_RETURN, *slot,
				 *(unsigned long *)((void *)slot + SHADOW_OFFSET), ip,
				 "another address than it was called from");
}

void bulkhead_wrong_stack(unsigned long new_sp, const unsigned long *sp)
{
	bulkhead_fatal_violation(call_at((unsigned long)sp)->domain, BULKHEAD_OVERFLOW, new_sp, 0,
				 sp[-1], "its stack");
}
