/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The core's side of compartments. It runs with the core's rights, so no compartment
 * can change the data that its decisions rest on.
 */
#ifndef _BULKHEAD_COMPARTMENTS_H
#define _BULKHEAD_COMPARTMENTS_H

#include <linux/kallsyms.h>
#include <linux/list.h>
#include <linux/module.h>
#include <linux/spinlock.h>
#include <linux/sysfs.h>

#include "../core/core.h"
#include "../shared/compartment_state.h"
#include "frame.h"

struct slab;
struct vm_struct;

#define HEAP_GRAIN	64	/* so that one word has a bit for each object of a page */
#define HEAP_CLASSES	(PAGE_SIZE / HEAP_GRAIN)
#define KNOWN_CALLS	64

#define for_each_clause(clause, gate) \
	for (clause = (gate) + 1; clause->kind >= RULE_RANGE; clause++)

/* A loaded module and its compartment. */
struct domain {
	unsigned int id;
	struct compartment *compartment;
	struct module *mod;
	unsigned long first_stub, last_stub;	/* the range of its entry stubs */

	raw_spinlock_t stack_lock;
	unsigned int idle_stack;
	unsigned int newest_stack;
	unsigned int stacks;

	struct list_head heap[HEAP_CLASSES];	/* pages with room */
	unsigned long heap_pages;		/* including the full ones */
	bool is_going;				/* so its heap pages count as abandoned */

	u64 known_calls[KNOWN_CALLS];		/* the low half of an address, and its rule */
	atomic_long_t entries, exits, stores, violations;
};

struct private_stack {
	struct domain *domain;
	struct task_struct *task;	/* NULL while it is idle */
	struct entry_frame *entry;
	unsigned int next_idle;
	unsigned int older;		/* the next in the list of all its domain's stacks */
};

#define SYMBOL_NAME_SIZE	104

struct symbol {
	unsigned long address;		/* the address that was looked up */
	unsigned long offset, size;
	char name[SYMBOL_NAME_SIZE];	/* MODULE:NAME, for a module's symbol */
};

/* What lies at an address, in the words of the policy. */
struct target {
	char name[SYMBOL_NAME_SIZE + 32];
	char class[MODULE_NAME_LEN + 8];	/* a wider name that a rule may use, or empty */
	unsigned int owner;	/* the compartment that can admit others to it, or 0 */
	unsigned long offset;
	unsigned long start;	/* of the object */
	unsigned long extent;	/* from the address to the end of the object */
	bool is_shapeless;	/* offsets mean nothing */
	bool is_lendable;	/* a loan or a list's link may reach it */
	enum { GRANTABLE, OWN, LENDABLE, NOT_GRANTABLE, NOT_WRITABLE } access;
	char rule[SYMBOL_NAME_SIZE + 96];	/* the text of the missing rule */
};

/* Who allocated a kmalloc object or a page. */
struct bulkhead_tag {
	u32 site;	/* the low half of the caller's address; 0 if it is not known */
	u16 owner;	/* the compartment for which the core allocated it, or 0 */
	u16 owned_from;	/* the core keeps the bytes before this offset */
};

/* In a page's tag. An address that is one byte off still lies in its call instruction. */
#define SITE_IS_KMALLOC	1

/* Part of a per-CPU area, or a device's registers. */
struct tagged_range {
	unsigned long start, size;
	u32 site;
	unsigned int owner;
};

/* What a function that frees can take. */
#define FREE_OBJECT	BIT(0)
#define FREE_AREA	BIT(1)
#define FREE_PERCPU	BIT(2)
#define FREE_PAGE	BIT(3)
#define FREE_LATER_PAGE	BIT(4)

/* access.c. The checks return only if the module may go on. */
bool bulkhead_may_store(struct domain *domain, unsigned long address, size_t size);
void bulkhead_check_store(struct domain *domain, unsigned long address, size_t size,
			  unsigned long ip);
void bulkhead_check_word(struct domain *domain, unsigned long address, unsigned long value,
			 unsigned long ip);
__printf(7, 8) void bulkhead_lacks_rule(struct domain *domain, bool may_learn,
					enum bulkhead_violation kind, u64 address, u64 value,
					unsigned long ip, const char *format, ...);
void bulkhead_check_free(struct domain *domain, unsigned int kinds, unsigned long address,
			 unsigned long ip);
void bulkhead_check_guard_page(struct pt_regs *regs, unsigned long address);
bool bulkhead_handle_store(struct pt_regs *regs, unsigned long address);
bool bulkhead_report_sealed_store(struct pt_regs *regs, unsigned long error_code,
				  unsigned long address);

/* allocators.c */
unsigned int bulkhead_find_service(const char *import);
void bulkhead_serve(struct domain *domain, const struct rule *exit, struct gate_frame *frame,
		    const void *stack_arguments);
unsigned int bulkhead_cache_owner(struct kmem_cache *cache);
void bulkhead_forget_caches(struct domain *domain);

/* calls.c */
const struct rule *bulkhead_check_call(struct domain *domain, unsigned long function,
				       unsigned long ip);
void bulkhead_check_pointer(struct domain *domain, const struct target *field,
			    unsigned long value, unsigned long ip);

/* crossing.c */
void bulkhead_run_entry(struct entry_frame *entry);

/* emulate.c */
bool bulkhead_emulate_store(struct domain *domain, struct pt_regs *regs, const u8 *code,
			    unsigned long fault_address);

/* heap.c */
extern unsigned long bulkhead_abandoned_pages;
void bulkhead_init_heap(struct domain *domain);
void *bulkhead_heap_alloc(struct domain *domain, size_t size, gfp_t gfp, int node);
bool bulkhead_is_heap_page(struct page *page);
bool bulkhead_claim(struct domain *domain, const void *start, unsigned long pages);
void bulkhead_disown(unsigned long pfn, unsigned long pages);
void bulkhead_quarantine(struct page *page, unsigned int order);
void bulkhead_abandon_heap(struct domain *domain);

/* Claim the pages that an allocator has just returned, if any. Nobody else can own them. */
static inline void *bulkhead_claim_new(struct domain *domain, void *start, unsigned long pages)
{
	bool is_claimed;

	if (!start)
		return NULL;
	is_claimed = bulkhead_claim(domain, start, pages);
	BUG_ON(!is_claimed);
	return start;
}

/* learn.c */
extern bool bulkhead_learning;
extern struct bin_attribute bulkhead_learned_attr;
bool bulkhead_learn(struct domain *domain, const char *rule);

/* load.c */
extern struct domain **bulkhead_domains;
int bulkhead_confine_module(struct module *mod, const Elf64_Ehdr *elf, const void *file,
			    size_t size);
int bulkhead_bypass_gates(struct module *mod, const Elf64_Ehdr *elf);
void bulkhead_forget_functions(void);

/* loans.c. Interrupts must be off. */
bool bulkhead_is_lent(struct domain *domain, const struct target *target, unsigned long address,
		      size_t size);
bool bulkhead_is_link(struct domain *domain, unsigned long address, unsigned long value);

/* policy.c */
extern atomic_long_t bulkhead_overhead;
void *bulkhead_alloc_overhead(size_t size);
void bulkhead_load_policy(void);
void bulkhead_set_compartment_types(void);
unsigned int bulkhead_find_compartment(const char *name);
const struct rule *bulkhead_find_rule(unsigned int id, enum rule_kind kind, const char *name,
				      const struct rule *after);

/* ranges.c */
bool bulkhead_find_percpu(unsigned long address, struct tagged_range *range);
void bulkhead_own_percpu(struct domain *domain, void __percpu *ptr, size_t size);
bool bulkhead_find_device(unsigned long address, struct tagged_range *range);
void bulkhead_begin_mapping(struct domain *domain);
void bulkhead_end_mapping(void);
void bulkhead_forget_ranges(struct domain *domain);

/*
 * report.c. bulkhead_stop_task() and bulkhead_fatal_violation() do not return, but
 * objtool would not believe __noreturn.
 */
extern struct bin_attribute bulkhead_compartments_attr;
unsigned int bulkhead_count_loaded(void);
unsigned long bulkhead_count_pages(void);
void bulkhead_log_violation(const struct compartment *compartment, enum bulkhead_violation kind,
			    u64 address, u64 value, unsigned long ip, const char *target);
void bulkhead_stop_task(const struct compartment *compartment);
void bulkhead_violation(struct domain *domain, enum bulkhead_violation kind, u64 address,
			u64 value, unsigned long ip, const char *target);
void bulkhead_fatal_violation(struct domain *domain, enum bulkhead_violation kind,
			      u64 address, u64 value, unsigned long ip, const char *target);

/* stacks.c */
extern struct private_stack *bulkhead_stacks;
int bulkhead_reserve_stacks(void);
unsigned int bulkhead_get_stack(struct domain *domain, unsigned long flags);
void bulkhead_put_stack(unsigned int stack);
unsigned int bulkhead_next_call(struct domain *domain, unsigned int after);
void bulkhead_abandon_stacks(void);
void bulkhead_free_stacks(struct domain *domain);
void bulkhead_stack_overflowed(unsigned long sp, unsigned long ip);

static inline unsigned long stack_top(unsigned int stack)
{
	return bulkhead_stack_area + (stack + 1) * STACK_SLOT_SIZE;
}

static inline unsigned long stack_bottom(unsigned int stack)
{
	return stack_top(stack) - STACK_PAGES * PAGE_SIZE;
}

static inline struct domain *bulkhead_domain_of_stack(unsigned long sp)
{
	return stack_at(sp) ? bulkhead_stacks[stack_at(sp)].domain : NULL;
}

/* switch_gates.S */
struct leaving {
	unsigned long frame;	/* 0 if the monitor did not let the compartment run */
	unsigned long gate;	/* the switch gate, as the monitor saw it; or its error */
};

extern char bulkhead_entry_returns[], bulkhead_return_gate[], bulkhead_call_returns[];
struct leaving bulkhead_run(int request, unsigned long gate_or_stack, struct gate_frame *to,
			    const struct gate_frame *from, unsigned long words);
void bulkhead_call_out(struct gate_frame *frame, unsigned long target, const void *arguments);
void bulkhead_leave_ist_stack(unsigned long core_sp, unsigned long sp, unsigned long ip);

/* symbols.c */
int bulkhead_init_symbols(void);
void bulkhead_forget_symbols(void);
const struct symbol *bulkhead_find_symbol(unsigned long address);
const char *bulkhead_find_percpu_symbol(unsigned long *offset, unsigned long *size);

/* tags.c */
bool bulkhead_wants_tags(void);
struct bulkhead_tag bulkhead_object_tag(struct slab *slab, void *object);
struct bulkhead_tag bulkhead_page_tag(struct page *page);
void bulkhead_adopt(unsigned int owner, const void *start, size_t size);
struct vm_struct *bulkhead_area_of(struct page *page);

/* targets.c. Describing needs interrupts off. */
int bulkhead_init_targets(void);
bool bulkhead_peek(unsigned long address, unsigned long *word);
void bulkhead_describe(struct domain *domain, unsigned long address, struct target *target);
void bulkhead_describe_function(unsigned long address, struct target *target);

#endif /* _BULKHEAD_COMPARTMENTS_H */
