/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The core's side of compartments. It runs with the core's rights, so no compartment
 * can change the data that its decisions rest on.
 */
#ifndef _BULKHEAD_COMPARTMENTS_H
#define _BULKHEAD_COMPARTMENTS_H

#include <linux/hash.h>
#include <linux/kallsyms.h>
#include <linux/list.h>
#include <linux/mm.h>
#include <linux/module.h>
#include <linux/spinlock.h>
#include <linux/sysfs.h>

#include "../core/core.h"
#include "../shared/compartment_state.h"
#include "frame.h"

struct checked_call;
struct checked_gate;
struct slab;
struct vm_struct;

#define HEAP_GRAIN	64	/* so that one word has a bit for each object of a page */
#define HEAP_CLASSES	(PAGE_SIZE / HEAP_GRAIN)
#define KNOWN_CALLS	64

#define for_each_clause(clause, gate) \
	for (clause = (gate) + 1; clause->kind >= RULE_RANGE; clause++)

struct counts {
	unsigned long entries, exits;
	unsigned long stores;		/* that faulted, and were emulated */
	unsigned long lookups;		/* checks that had to ask the policy */
};

/* The module may write the offsets from @low to before @high in each object of this kind. */
struct verdict {
	u64 kind;
	u32 low, high;
};

/* The verdicts that a check finds most quickly. Each is one word, so that it needs no lock. */
struct shortcuts {
	u64 rights[NR_RIGHTS];		/* a range in the objects of one shape: see add_shape() */
	unsigned long percpu[NR_PERCPU_SHORTCUTS];	/* offsets that may be written */
	u64 lent_frames[NR_LENT_FRAMES];
};

/* A loaded module and its compartment. */
struct domain {
	struct shortcuts shortcuts;
	unsigned long id;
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
	struct counts __percpu *counts;
	atomic_long_t violations;
	size_t overhead;

	/* The rest is for a module that is held by checks, and not by a key. */
	bool is_checked;
	struct checked_gate *gates;
	struct verdict *verdicts;		/* a hash table */
	unsigned int nr_gates, last_verdict, nr_verdicts;
	unsigned long emptyings;		/* of that table */
	raw_spinlock_t verdict_lock;
};

struct private_stack {
	struct domain *domain;
	struct task_struct *task;	/* NULL while it is idle */
	struct entry_frame *entry;
	unsigned int next_idle;
	unsigned int older;		/* the next in the list of all its domain's stacks */
	bool is_pooled;			/* then @domain is only the last to have used it */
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
	bool is_private;	/* a page of the compartment's own, where no pointer is checked */
	bool is_registers;	/* of a device */
	bool is_lendable;	/* a loan or a list's link may reach it */
	enum { GRANTABLE, OWN, LENDABLE, NOT_GRANTABLE, NOT_WRITABLE } access;
	long renamings;		/* bulkhead_renamings, before this was found out */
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
bool bulkhead_find_grant(struct domain *domain, const struct target *target, unsigned long address,
			 size_t size, struct verdict *verdict);
bool bulkhead_avoid_tables(struct domain *domain, const struct target *target, size_t size,
			   struct verdict *verdict);
void bulkhead_check_store(struct domain *domain, unsigned long address, size_t size,
			  unsigned long ip);
void bulkhead_check_value(struct domain *domain, unsigned long address, unsigned long value,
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
void bulkhead_forget_caches(struct domain *domain);

/* calls.c */
const struct rule *bulkhead_check_call(struct domain *domain, unsigned long function,
				       unsigned long ip);
void bulkhead_check_pointer(struct domain *domain, const struct target *field,
			    unsigned long value, unsigned long ip);

static __always_inline bool is_own_function(const struct domain *domain, unsigned long value)
{
	return value >= domain->first_stub && value <= domain->last_stub;
}

/* The rule that has allowed a call to @function lately, or NULL. */
static __always_inline const struct rule *bulkhead_known_call(const struct domain *domain,
							      unsigned long function)
{
	u64 last = READ_ONCE(domain->known_calls[hash_long(function, ilog2(KNOWN_CALLS))]);

	return last && (long)last >> 32 == function ? &bulkhead_rules[(u32)last] : NULL;
}

/* checked/pool.c */
extern unsigned int bulkhead_pooled_stacks;

/* checked/shortcuts.c */
extern u8 *bulkhead_frame_shapes;	/* for each frame, the number of its shape or 0 */

/* These frames are about to hold something else, or to have another owner. */
static inline void bulkhead_forget_shapes(unsigned long pfn, unsigned long count)
{
	while (count--)
		WRITE_ONCE(bulkhead_frame_shapes[pfn++], 0);
}

/* checked/verdicts.c */
extern atomic_long_t bulkhead_renamings;
void bulkhead_forget_verdicts(void);

/* crossing.c. @call is NULL unless the module is held by checks, and is calling out. */
void bulkhead_check_clauses(struct domain *domain, const struct rule *gate,
			    const struct gate_frame *frame, const struct checked_call *call);
void bulkhead_call_for(struct domain *domain, const struct rule *exit, unsigned long function,
		       struct gate_frame *frame, const void *arguments,
		       const struct checked_call *call);
void bulkhead_run_entry(struct entry_frame *entry);

/* emulate.c */
bool bulkhead_emulate_store(struct domain *domain, struct pt_regs *regs, const u8 *code,
			    unsigned long fault_address);

/* heap.c */
extern unsigned long bulkhead_abandoned_pages;
void bulkhead_init_heap(struct domain *domain);
void *bulkhead_heap_alloc(struct domain *domain, size_t size, gfp_t gfp, int node);
bool bulkhead_claim(struct domain *domain, const void *start, unsigned long pages);
void bulkhead_disown(unsigned long pfn, unsigned long pages);
void bulkhead_quarantine(struct page *page, unsigned int order);
void bulkhead_abandon_heap(struct domain *domain);

/* Nothing else sets this flag on a page that is neither compound, cached nor a slab. */
static __always_inline bool bulkhead_is_heap_page(struct page *page)
{
	return test_bit(PG_private_2, &page->flags) && !PageCompound(page) && !PageSlab(page) &&
	       !page->mapping;
}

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
bool bulkhead_watch_percpu(unsigned long address, unsigned long *start, unsigned long *end);
void bulkhead_own_percpu(struct domain *domain, void __percpu *ptr, size_t size);
bool bulkhead_find_device(unsigned long address, struct tagged_range *range);
void bulkhead_begin_mapping(struct domain *domain);
void bulkhead_end_mapping(void);
void bulkhead_forget_ranges(struct domain *domain);

static __always_inline bool bulkhead_is_registers(u64 leaf)
{
	return leaf & _PAGE_CACHE_MASK;
}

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
extern unsigned int bulkhead_nr_spares;
int bulkhead_reserve_stacks(void);
unsigned int bulkhead_map_shadowed_stack(gfp_t gfp);
void bulkhead_wait_for_stack(struct domain *domain, bool may_sleep);
unsigned int bulkhead_get_stack(struct domain *domain, unsigned long flags);
void bulkhead_put_stack(unsigned int stack);
unsigned int bulkhead_next_call(struct domain *domain, unsigned int after);
void bulkhead_abandon_stacks(void);
void bulkhead_free_stacks(struct domain *domain);
void bulkhead_stack_overflowed(unsigned long sp, unsigned long ip);

/* Only a caller that holds no lock of the scheduler's can wake kswapd. */
static inline gfp_t bulkhead_stack_gfp(bool may_sleep)
{
	return __GFP_HIGH | __GFP_NOWARN | (may_sleep ? __GFP_KSWAPD_RECLAIM : 0);
}

/* Whether a call into @domain has this stack from the pool just now. */
static __always_inline bool runs_on(const struct domain *domain, unsigned int stack)
{
	/* The entry gate sets the task last. */
	return bulkhead_stacks[stack].is_pooled && smp_load_acquire(&bulkhead_stacks[stack].task) &&
	       READ_ONCE(bulkhead_stacks[stack].domain) == domain;
}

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
void bulkhead_entry_gate(void);
void bulkhead_exit_gate(void);
struct leaving bulkhead_run(int request, unsigned long gate_or_stack, struct gate_frame *to,
			    const struct gate_frame *from, unsigned long words);
void bulkhead_call_out(struct gate_frame *frame, unsigned long target, const void *arguments,
		       unsigned long words);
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

static __always_inline struct vm_struct *bulkhead_area_of(struct page *page)
{
	/* File systems use both fields, but their pages have a mapping. */
	return PageChecked(page) && !page->mapping ? (void *)page_private(page) : NULL;
}

static inline void bulkhead_set_area(struct page *page, struct vm_struct *area)
{
	SetPageChecked(page);
	set_page_private(page, (unsigned long)area);
}

/* targets.c. Describing needs interrupts off. */
int bulkhead_init_targets(void);
bool bulkhead_peek(unsigned long address, unsigned long *word);
void bulkhead_describe(struct domain *domain, unsigned long address, struct target *target);
void bulkhead_describe_function(unsigned long address, struct target *target);

#endif /* _BULKHEAD_COMPARTMENTS_H */
