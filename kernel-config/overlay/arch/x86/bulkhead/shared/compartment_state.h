/* SPDX-License-Identifier: GPL-2.0-only */
/* What the monitor knows of compartments. As in state.h, only the monitor can write it. */
#ifndef _BULKHEAD_COMPARTMENT_STATE_H
#define _BULKHEAD_COMPARTMENT_STATE_H

#include "stack_area.h"
#include "state.h"

#define MAX_COMPARTMENTS	4096	/* so that an id fits in the low bits of a page's address */

enum rule_kind {
	RULE_ENTRY, RULE_EXIT, RULE_CALL, RULE_WRITE, RULE_FREE,
	RULE_CALL_CLASS, RULE_TABLE, RULE_LINK, RULE_ADMIT,
	RULE_FUNCTION,		/* no module's rule, but a fact: the class of a function */
	/* Clauses, which follow the rule of their switch gate. */
	RULE_RANGE, RULE_WRITES, RULE_WRITES_SIZED, RULE_FREES, RULE_TAKE, RULE_GIVE, RULE_LEND,
};

/* A line of the policy. The rules for entries and exits are the switch gate table. */
struct rule {
	u8 kind;
	u8 argument;		/* the one a clause checks; for a gate, its words on the stack */
	union {
		u8 bits;	/* the width of a range's argument */
		u8 nr_hops;
		bool is_leaf;	/* an exit whose callee may run on the private stack */
		u8 first_slot;	/* the word of a table for which bit 0 of @high stands */
	};
	bool is_signed;
	u16 compartment;
	u16 service;		/* the service that replaces this exit, or 0 */
	u32 next;		/* the next rule with the same hash */
	const char *name;
	union {
		struct {
			u64 low, high;
		};
		const char *class;
		struct {
			u64 length;	/* of a loan; 0 for the rest of the object */
			u32 hops[2];	/* the offsets of the pointers that lead to it */
		};
		struct {
			unsigned long export;	/* what the kernel exports by this name, or 0 */
			unsigned long target;	/* 0 until the switch gate is registered */
		};
	};
};

enum action { ACTION_LOG, ACTION_KILL, ACTION_HALT };

#define BINDING_KEY_MASK	0xff
#define BINDING_ONE_CPU		0x100

struct compartment {
	/* These fields come from the policy. */
	const char *name;
	u8 sha256[32];
	u32 group;
	enum action action;
	bool is_sealed;
	u32 first_rule, end_rule;

	bool is_loaded;
	u64 core_text, init_text;	/* the low halves of start and end */
	atomic_t binding;		/* its key, and how many CPUs run with it */
	u64 last_entered;
	u32 first_frame;		/* a list of holdings, ended by the firmware's frame 0 */
	u32 pages;
};

/*
 * Which compartment owns a frame. An owned frame has its owner's key on one mapping,
 * or on all of them if the owner is sealed.
 */
struct holding {
	u32 next, previous;
	unsigned long address_and_owner;
};

/* A call into a compartment that has not returned. Each private stack has one of these. */
struct activation {
	enum { IDLE, RUNNING, CALLING_OUT, TRAPPED } state;
	u32 compartment;
	unsigned long return_frame;
	unsigned long core_sp;
};

/* A key on its way: first the pages of @from are parked, and then those of @to get it. */
struct key_move {
	struct compartment *from, *to;	/* each is NULL once its pages are done */
	int key;
	u32 next_frame;
};

/*
 * Compartment 0 is the core, and rule 0 is BULKHEAD_RETURN_GATE. Without a policy, all
 * of these variables are 0.
 */
extern unsigned int bulkhead_nr_compartments;
extern struct compartment *bulkhead_compartments;
extern unsigned int bulkhead_nr_rules;
extern struct rule *bulkhead_rules;
extern struct holding *bulkhead_holdings;
extern unsigned long bulkhead_stack_area;
extern struct activation *bulkhead_activations;
extern struct key_move bulkhead_key_move;
extern u64 bulkhead_rebinds;

static inline unsigned int owner_of(unsigned long pfn)
{
	if (!bulkhead_holdings || pfn >= bulkhead_nr_frames)
		return 0;
	return READ_ONCE(bulkhead_holdings[pfn].address_and_owner) % MAX_COMPARTMENTS;
}

static inline unsigned long held_at(unsigned long pfn)
{
	return READ_ONCE(bulkhead_holdings[pfn].address_and_owner) & PAGE_MASK;
}

static inline int key_of(const struct compartment *compartment)
{
	return arch_atomic_read(&compartment->binding) & BINDING_KEY_MASK;
}

static inline unsigned int stack_at(unsigned long address)
{
	unsigned long stack = (address - bulkhead_stack_area) / STACK_SLOT_SIZE;

	return bulkhead_stack_area && stack < NR_STACKS ? stack : 0;
}

#endif /* _BULKHEAD_COMPARTMENT_STATE_H */
