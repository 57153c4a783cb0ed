// SPDX-License-Identifier: GPL-2.0-only
/*
 * The commonest verdicts, in a form that checks.S can read in a few dozen instructions.
 *
 * A frame that a module has written gets the number of its shape, which says what kind of
 * object it holds and where each lies. It keeps that until it is freed. For each stripe of
 * each shape, a compartment keeps the range that it wrote last.
 */
#include <linux/cleanup.h>

#include "kinds.h"

/* What a module has lent of its frame, in one call to one entry. */
union lent_frame {
	u64 word;
	struct {
		u32 call;		/* see name_call() */
		u16 start;		/* in that frame */
		u16 length : 13;
		u16 argument : 3;
	};
};

u8 *bulkhead_frame_shapes __read_mostly;

/* There is no shape 0. */
struct shape bulkhead_shapes[NR_SHAPES];
static DEFINE_RAW_SPINLOCK(shape_lock);

static bool describe_slab(struct shape *shape, struct slab *slab)
{
	struct kmem_cache *cache = slab->slab_cache;

	shape->mask = slab_size(slab) - 1;
	shape->size = cache->size;
	shape->stripe_mask = U32_MAX;
	shape->used = slab->objects * cache->size;
#ifdef CONFIG_SLAB_FREELIST_HARDENED
	if (cache->offset < cache->object_size) {
		shape->link = cache->offset;
		shape->secret = cache->random;
	}
#endif
	/* Objects of a kmalloc cache may differ in kind, and the remainder has its limits. */
	return !is_tagged(cache) && cache->size <= S16_MAX &&
	       slab_size(slab) * cache->size <= U32_MAX;
}

/* Returns 0 if the frame can have no shape. */
static unsigned int shape_for(u64 kind, unsigned long address)
{
	/* Where there is no link, a word that only looks like one costs a lookup and no more. */
	struct shape shape = {
		.mask = PAGE_SIZE - 1, .used = PAGE_SIZE, .size = PAGE_SIZE,
		.secret = GOLDEN_RATIO_64, .kind = kind,
	};
	unsigned int number, unused = 0;

	if ((kind & FAMILY_MASK) == OF_CACHE && !describe_slab(&shape, virt_to_slab((void *)address)))
		return 0;
	shape.inverse = BIT_ULL(32) / shape.size + 1;

	guard(raw_spinlock)(&shape_lock);
	for (number = 1; number < NR_SHAPES; number++) {
		if (bulkhead_shapes[number].kind == kind && bulkhead_shapes[number].mask == shape.mask)
			return number;
		if (!unused && !bulkhead_shapes[number].kind)
			unused = number;
	}
	shape.first = hash_32(unused, ilog2(NR_RIGHTS));
	if (unused)
		bulkhead_shapes[unused] = shape;
	return unused;
}

static void add_shape(struct domain *domain, const struct object *object, unsigned long address)
{
	u8 *frame = &bulkhead_frame_shapes[direct_pfn(address)];
	unsigned int number = READ_ONCE(*frame);
	unsigned long link, stripe = 0;
	s32 start = 0, end = PAGE_SIZE;

	if (bulkhead_shapes[number].kind != object->kind) {
		struct object again;

		/* A module that uses freed memory may have been preempted since the lookup. */
		if (!find_object(&again, domain, address) || again.kind != object->kind)
			return;
		number = shape_for(object->kind, address);
	}
	if (!number)
		return;
	if ((object->kind & FAMILY_MASK) == OF_CACHE) {
		link = object->base + bulkhead_shapes[number].link;
		start = object->start - link;
		end = object->end - link;
		stripe = (address - object->base) >> STRIPE_SHIFT;
	}
	/* Shapes share the table, so each word says whose it is. */
	WRITE_ONCE(domain->shortcuts.rights[(bulkhead_shapes[number].first + stripe) % NR_RIGHTS],
		   (u64)end << 32 | (u32)start << 16 | number << SHAPE_SHIFT |
		   (object->is_only_current ? ONLY_CURRENT : 0));
	/* The shape is complete before any frame names it. */
	smp_store_release(frame, number);
}

static void add_percpu(struct domain *domain, const struct object *object, unsigned long address,
		       size_t size)
{
	/* The task may have moved since it found @object. */
	unsigned long offset = (object->kind & PAGE_MASK) + offset_in_page(address);

	if (size == 4 || size == 8)
		WRITE_ONCE(domain->shortcuts.percpu[offset / 8 % NR_PERCPU_SHORTCUTS],
			   size == 8 ? offset : offset ^ BIT(NARROW_BIT));
}

void bulkhead_add_shortcut(struct domain *domain, const struct object *object,
			   unsigned long address, size_t size)
{
	if ((object->kind & FAMILY_MASK) == OF_PERCPU_PAGE)
		add_percpu(domain, object, address, size);
	else
		add_shape(domain, object, address);
}

/* A hash of the place at which the lender has called out, and of the entry that this led to. */
static __always_inline u32 name_call(u32 ip, unsigned long gate)
{
	return __hash_32(ip + __hash_32(gate));
}

static __always_inline u64 *slot_of(const struct checked_call *call, u32 name)
{
	return &call->domain->shortcuts.lent_frames[name >> (32 - ilog2(NR_LENT_FRAMES))];
}

/*
 * A module has called this one, and lent it a part of its frame, as for a result. Note where,
 * if @object is just that.
 */
void bulkhead_note_loan(const struct checked_call *call, const struct object *object)
{
	const struct gate_frame *caller = &call->entry->caller;
	struct checked_gate *gate = (void *)caller->gate;
	const struct rule *loan;
	union lent_frame lent = {
		.call = name_call(object->kind >> 32, caller->gate),
		.start = object->start - object->base,
		.length = object->end - object->start,
	};

	for_each_clause(loan, gate->rule) {
		if (loan->kind == RULE_LEND && !loan->nr_hops && loan->argument < NR_ARGUMENTS &&
		    argument(caller, loan->argument) == object->start) {
			lent.argument = loan->argument;
			WRITE_ONCE(*slot_of(call, lent.call), lent.word);
		}
	}
}

/* If the call has that same loan again, make it the most recent range. @address is on a stack. */
__keeps_registers void bulkhead_recall_loan(unsigned long address)
{
	struct private_stack *stack =
		&bulkhead_stacks[(address - bulkhead_stack_area) / STACK_SLOT_SIZE];
	const struct checked_call *call = this_call();
	const struct gate_frame *caller = &call->entry->caller;
	struct checked_exit *exit;
	union lent_frame lent;
	unsigned long start;
	u32 name;

	if (!stack->is_pooled || READ_ONCE(stack->task) != current)
		return;
	exit = stack->entry->exit;
	if (((unsigned long)exit ^ address) >= STACK_SLOT_SIZE)
		return;
	name = name_call(exit->ip, caller->gate);
	lent.word = READ_ONCE(*slot_of(call, name));
	if (lent.call != name)
		return;
	start = (unsigned long)(exit + 1) + lent.start;
	if (register_argument(caller, lent.argument) == start)
		make_recent(start, start + lent.length);
}

/* As a per-CPU offset, with NARROW_BIT or without, the top bit alone makes a store fault. */
void bulkhead_empty_shortcuts(struct domain *domain)
{
	memset64(domain->shortcuts.lent_frames, 0, NR_LENT_FRAMES);
	memset64(domain->shortcuts.rights, 0, NR_RIGHTS);
	memset64((u64 *)domain->shortcuts.percpu, BIT_ULL(63), NR_PERCPU_SHORTCUTS);
}

/* The cache has no slab any more, so no frame has one of its shapes. */
void bulkhead_forget_cache(struct kmem_cache *cache)
{
	struct shape *shape;

	bulkhead_forget_verdicts();
	guard(raw_spinlock_irqsave)(&shape_lock);
	for (shape = bulkhead_shapes; shape < bulkhead_shapes + NR_SHAPES; shape++)
		if (shape->kind == ((u64)cache | OF_CACHE))
			shape->kind = 0;
}
