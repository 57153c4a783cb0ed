/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Compartments that are held by checks. The rewriter has put a call in front of each
 * store and each return of such a module, so it runs with the core's keys and a
 * crossing writes no PKRS. The policy and its verdicts are those of any compartment.
 *
 * A check asks in up to four places, and each remembers what the next one answered:
 *
 *	checks.S	the two ranges that this CPU has last found writable
 *	shortcuts.c	the same for whole slabs, pages and per-CPU variables, in tables for checks.S
 *	verdicts.c	what the module may write in each kind of object
 *	../access.c	the policy
 */
#ifndef _BULKHEAD_CHECKED_H
#define _BULKHEAD_CHECKED_H

#include "../frame.h"

/*
 * Each stack has a shadow, which no store may reach. That holds a copy of each return
 * address, and at its top a struct checked_call.
 */
#define SHADOW_OFFSET		STACK_AREA_SIZE
#define CALL_SIZE		64

/* From the last byte of a stack, to a member of its struct checked_call. */
#define CALL(offset)		(SHADOW_OFFSET + 1 - CALL_SIZE + (offset))
#define CALL_DOMAIN		0
#define CALL_ENTRY		8
#define CALL_STACK		16
#define CALL_NEXT_IDLE		24

#define STACK_DOMAIN		0
#define STACK_TASK		8
#define STACK_ENTRY		16

#define GATE_TARGET		0
#define GATE_DOMAIN		8
#define GATE_COUNT		16
#define GATE_LENGTHS		32
#define GATE_KIND		52
#define CHECKED_ARGUMENTS	5

#define DOMAIN_RIGHTS		0
#define DOMAIN_PERCPU		(8 * NR_RIGHTS)
#define NARROW_BIT		62	/* in a per-CPU offset that is good for only four bytes */

#define SHAPE_SHIFT		6
#define SHAPE_MASK		0
#define SHAPE_USED		4
#define SHAPE_INVERSE		8
#define SHAPE_SIZE		16
#define SHAPE_LINK		24
#define SHAPE_SECRET		32
#define SHAPE_STRIPE_MASK	40
#define SHAPE_FIRST		44

/* Fields have rights of their own, so each stripe of an object has a shortcut. */
#define STRIPE_SHIFT		6
#define ONLY_CURRENT		1

/* In a gate's kind. A gate with none of these only changes stacks. */
#define GATE_IN_C		0x01	/* nothing below will do */
#define GATE_WRITES		0x02	/* the callee writes through its first argument */
#define GATE_SIZED		0x04	/* as many bytes as the third says */
#define GATE_WRITES_MORE	0x08	/* and through the next four */
#define GATE_LEAF		0x10	/* the callee runs on the private stack */
#define GATE_FEW_WORDS		0x20	/* it has up to FEW_WORDS on the stack */
#define FEW_WORDS		4

#define HOLDING_SHIFT		4
#define HOLDING_HELD		8
#define DOMAIN_ID		(DOMAIN_PERCPU + 8 * (NR_PERCPU_SHORTCUTS + NR_LENT_FRAMES))

#define RECENT_RANGES		2
#define MOST_VERDICTS		1024
#define MOST_IDLE_PER_CPU	8

/* Where a check is given a size, this means a word that may be a pointer. */
#define SIZE_OF_POINTER		0

#ifdef __ASSEMBLY__

#define RECENT_START(n)		PER_CPU_VAR(bulkhead_recent + 16 * (n))
#define RECENT_END(n)		PER_CPU_VAR(bulkhead_recent + 16 * (n) + 8)

#else

#include "../compartments.h"

/* What a stub pushes, in place of a switch gate's number. */
struct checked_gate {
	unsigned long target;
	struct domain *domain;
	unsigned long __percpu *count;
	const struct rule *rule;
	u32 lengths[CHECKED_ARGUMENTS];	/* of what the callee writes through each argument */
	u8 kind;
};

struct checked_call {
	struct domain *domain;
	struct entry_frame *entry;
	struct private_stack *stack;
	unsigned long next_idle;	/* the last byte of another stack */
} __aligned(CALL_SIZE);

/* What an exit leaves on the private stack. The callee finds it in %rbp. */
struct checked_exit {
	unsigned long bp, bx, gate, ip;
};

/* Setting @end to 0 empties it. Whoever fills it writes @end first, in case of an interrupt. */
struct recent_range {
	unsigned long start, end;
};

/* How the objects of one kind lie in their slab. A page is a slab of one object. */
struct shape {
	u32 mask;		/* of an offset in the slab */
	u32 used;		/* where the last object ends */
	u64 inverse, size;	/* of an object, to find a remainder without dividing */
	u64 link, secret;	/* where SLUB chains a free one, and what it hides that with */
	u32 stripe_mask;	/* 0 for a page, which is all one stripe */
	u32 first;		/* the place of its first stripe in a compartment's rights */
	u64 kind;		/* 0 while this shape is unused */
} __aligned(1 << SHAPE_SHIFT);

DECLARE_PER_CPU_ALIGNED(struct recent_range[RECENT_RANGES], bulkhead_recent);

/*
 * Not 0 while the span that a module has last asked about is known to be writable. The module
 * then skips the checks of its stores there, unless it stores a value that is at least this.
 */
DECLARE_PER_CPU(unsigned long, bulkhead_span);

static_assert(sizeof(struct checked_call) == CALL_SIZE);
static_assert(sizeof(struct checked_call) <= STACK_ARGUMENTS * sizeof(long));
static_assert(offsetof(struct checked_call, domain) == CALL_DOMAIN);
static_assert(offsetof(struct checked_call, entry) == CALL_ENTRY);
static_assert(offsetof(struct checked_call, stack) == CALL_STACK);
static_assert(offsetof(struct checked_call, next_idle) == CALL_NEXT_IDLE);
static_assert(offsetof(struct private_stack, domain) == STACK_DOMAIN);
static_assert(offsetof(struct private_stack, task) == STACK_TASK);
static_assert(offsetof(struct private_stack, entry) == STACK_ENTRY);
static_assert(offsetof(struct domain, shortcuts.rights) == DOMAIN_RIGHTS);
static_assert(offsetof(struct domain, shortcuts.percpu) == DOMAIN_PERCPU);
static_assert(offsetof(struct domain, id) == DOMAIN_ID);
static_assert(sizeof(struct holding) == 1 << HOLDING_SHIFT);
static_assert(offsetof(struct holding, address_and_owner) == HOLDING_HELD);
static_assert(offsetof(struct shape, mask) == SHAPE_MASK);
static_assert(offsetof(struct shape, used) == SHAPE_USED);
static_assert(offsetof(struct shape, inverse) == SHAPE_INVERSE);
static_assert(offsetof(struct shape, size) == SHAPE_SIZE);
static_assert(offsetof(struct shape, link) == SHAPE_LINK);
static_assert(offsetof(struct shape, stripe_mask) == SHAPE_STRIPE_MASK);
static_assert(offsetof(struct shape, first) == SHAPE_FIRST);
static_assert(offsetof(struct shape, secret) == SHAPE_SECRET);
static_assert(offsetof(struct checked_gate, target) == GATE_TARGET);
static_assert(offsetof(struct checked_gate, domain) == GATE_DOMAIN);
static_assert(offsetof(struct checked_gate, count) == GATE_COUNT);
static_assert(offsetof(struct checked_gate, lengths) == GATE_LENGTHS);
static_assert(offsetof(struct checked_gate, kind) == GATE_KIND);

/* The call that runs on the stack in which @sp lies. */
static __always_inline struct checked_call *call_at(unsigned long sp)
{
	return (void *)(sp | (STACK_SLOT_SIZE - 1)) + CALL(0);
}

/* For code that runs on a private stack. */
static __always_inline const struct checked_call *this_call(void)
{
	return call_at(current_stack_pointer);
}

/* The rule of the gate by which @caller has entered a compartment of either kind. */
static __always_inline const struct rule *entry_rule(const struct gate_frame *caller)
{
	if (caller->gate >= PAGE_OFFSET)
		return ((struct checked_gate *)caller->gate)->rule;
	return &bulkhead_rules[caller->gate];
}

/* For a function that a check calls: it changes no register but the one that it returns. */
#define __keeps_registers	__no_caller_saved_registers __no_stack_protector

/* calls.c */
int bulkhead_init_checks(struct domain *domain, unsigned int nr_gates);
void bulkhead_free_checks(struct domain *domain);
unsigned long bulkhead_make_gate(struct domain *domain, unsigned int row, const struct rule *rule);
void bulkhead_skip_checks(Elf64_Shdr *sections, const Elf64_Shdr *symtab);
unsigned long bulkhead_prepare_entry(struct entry_frame *entry);
void bulkhead_leave_by_gate(struct gate_frame *frame, struct checked_exit *exit);
void bulkhead_leave_by_pointer(struct gate_frame *frame, struct checked_exit *exit);
void bulkhead_ask_policy(unsigned long address, size_t size, const unsigned long *sp);
void bulkhead_wrong_return(const unsigned long *slot, unsigned long ip);
void bulkhead_wrong_stack(unsigned long new_sp, const unsigned long *sp);

/* checks.S */
void bulkhead_no_check(void);

/* gates.S */
extern char bulkhead_checked_returns[], bulkhead_calls_out[], bulkhead_calls_out_end[];

static inline bool returns_to_checked_exit(unsigned long ip)
{
	return ip >= (unsigned long)bulkhead_calls_out && ip < (unsigned long)bulkhead_calls_out_end;
}

/* pool.c. Stacks go by their last byte. Interrupts must be off, except to fill the pool. */
DECLARE_PER_CPU(unsigned long, bulkhead_idle_stack);
DECLARE_PER_CPU(unsigned int, bulkhead_nr_idle);
extern unsigned int bulkhead_newest_pooled;
int bulkhead_fill_pool(void);
unsigned long bulkhead_take_from_pool(struct domain *domain, unsigned long flags);
void bulkhead_return_to_pool(unsigned long last_byte);

/* shortcuts.c. To add or to empty them, hold the domain's verdict_lock. */
struct object;
__keeps_registers void bulkhead_recall_loan(unsigned long address);
void bulkhead_note_loan(const struct checked_call *call, const struct object *object);
void bulkhead_empty_shortcuts(struct domain *domain);
void bulkhead_add_shortcut(struct domain *domain, const struct object *object,
			   unsigned long address, size_t size);

/* verdicts.c */
bool bulkhead_is_known_table(const struct domain *domain, unsigned long address,
			     unsigned long table);
void bulkhead_remember_table(struct domain *domain, const struct target *target,
			     unsigned long address, unsigned long table);
__keeps_registers bool bulkhead_recall(unsigned long address, size_t size);
__keeps_registers bool bulkhead_is_harmless(unsigned long value);
bool bulkhead_is_known(const struct checked_call *call, unsigned long address, size_t size);
void bulkhead_remember(struct domain *domain, const struct target *target, unsigned long address,
		       size_t size);

#endif /* __ASSEMBLY__ */

#endif /* _BULKHEAD_CHECKED_H */
