// SPDX-License-Identifier: GPL-2.0-only
/*
 * The imports that allocate, served from the caller's own memory. Freeing needs no
 * such help, as the core's functions know private memory when they see it; only a
 * check, where a clause cannot say what is freed.
 */
#include <linux/kthread.h>
#include <linux/mm.h>
#include <linux/slab.h>
#include <linux/vmalloc.h>
#include <linux/xarray.h>

#include "slab.h"
#include "compartments.h"

#define NONE	-1

struct call {
	struct domain *domain;
	struct gate_frame *frame;
	const void *stack_arguments;
	unsigned long function;
	const struct service *service;
};

/* What replaces an import. @size, @gfp and @node are the positions of those arguments. */
struct service {
	const char *import;
	void *(*serve)(struct call *call);
	s8 size, gfp, node;
};

#define ARGUMENT(call, what)	argument((call)->frame, (call)->service->what)

static gfp_t gfp_of(struct call *call)
{
	return (__force gfp_t)ARGUMENT(call, gfp);
}

static void *as_usual(struct call *call)
{
	bulkhead_call_out(call->frame, call->function, call->stack_arguments);
	return (void *)call->frame->ax;
}

static void *from_heap(struct call *call, size_t size)
{
	int node = call->service->node == NONE ? NUMA_NO_NODE : ARGUMENT(call, node);

	return bulkhead_heap_alloc(call->domain, size, gfp_of(call), node);
}

static void *serve_kmalloc(struct call *call)
{
	return from_heap(call, ARGUMENT(call, size));
}

/* The core cannot write a sealed heap, so a sealed compartment's copy is in shared memory. */
static void *duplicate(struct call *call, size_t size)
{
	const void *original = (void *)call->frame->di;
	void *copy;

	if (call->domain->compartment->is_sealed || !original)
		return as_usual(call);
	copy = from_heap(call, size);
	return copy ? memcpy(copy, original, size) : NULL;
}

static void *serve_kmemdup(struct call *call)
{
	return duplicate(call, ARGUMENT(call, size));
}

static void *serve_kstrdup(struct call *call)
{
	return duplicate(call, call->frame->di ? strlen((char *)call->frame->di) + 1 : 0);
}

static void *serve_krealloc(struct call *call)
{
	void *old = (void *)call->frame->di, *new;
	size_t size = ARGUMENT(call, size);

	if (call->domain->compartment->is_sealed)
		return as_usual(call);
	new = from_heap(call, size);
	if (new && !ZERO_OR_NULL_PTR(old))
		memcpy(new, old, min(size, ksize(old)));
	if (new)
		kfree(old);
	return new;
}

static void *serve_vmalloc(struct call *call)
{
	size_t size = ARGUMENT(call, size);
	void *area = as_usual(call);

	return bulkhead_claim_new(call->domain, area, PFN_UP(size));
}

static void *serve_kvmalloc(struct call *call)
{
	size_t size = ARGUMENT(call, size);
	void *area;

	if (size <= 2 * PAGE_SIZE || !gfpflags_allow_blocking(gfp_of(call)))
		return serve_kmalloc(call);
	area = size <= INT_MAX ? __vmalloc(size, gfp_of(call)) : NULL;
	return bulkhead_claim_new(call->domain, area, PFN_UP(size));
}

/* For the page allocator, the argument at service->size is an order. */
static void *claim_pages(struct call *call, void *address, unsigned int order)
{
	return bulkhead_claim_new(call->domain, address, 1UL << order);
}

static void *serve_pages(struct call *call)
{
	unsigned int order = ARGUMENT(call, size);
	struct page *page = as_usual(call);

	claim_pages(call, page ? page_address(page) : NULL, order);
	return page;
}

static void *serve_page_address(struct call *call)
{
	unsigned int order = call->service->size == NONE ? 0 : ARGUMENT(call, size);

	return claim_pages(call, as_usual(call), order);
}

static struct kmem_cache **own_cache(struct domain *domain, struct kmem_cache *cache)
{
	unsigned int i;

	for (i = 0; i < OWN_CACHES; i++)
		if (READ_ONCE(domain->caches[i]) == cache)
			return &domain->caches[i];
	return NULL;
}

/* What the core allocates from the cache stays shared, as does a cache that does not qualify. */
static void *serve_cache_create(struct call *call)
{
	struct kmem_cache *cache = as_usual(call), **slot = own_cache(call->domain, NULL);

	if (cache && slot && !(cache->flags & SLAB_TYPESAFE_BY_RCU) &&
	    cache->align <= HEAP_GRAIN && cache->object_size <= PAGE_SIZE)
		cmpxchg(slot, NULL, cache);
	return cache;
}

static void *serve_cache_destroy(struct call *call)
{
	struct kmem_cache **slot = own_cache(call->domain, (void *)call->frame->di);

	if (slot)
		WRITE_ONCE(*slot, NULL);
	return as_usual(call);
}

static void *serve_cache_alloc(struct call *call)
{
	struct kmem_cache *cache = (void *)call->frame->di;
	void *object;

	if (!own_cache(call->domain, cache))
		return as_usual(call);
	object = from_heap(call, cache->object_size);
	if (object && cache->ctor)
		cache->ctor(object);
	return object;
}

/*
 * Per-CPU memory shares pages with others and cannot have a key, so the core emulates
 * its owner's stores. The index is the complement of an allocation's start, so that
 * xa_find() gives the nearest allocation below an address.
 */
static DEFINE_XARRAY_FLAGS(percpu_owners, XA_FLAGS_LOCK_IRQ);

static void *serve_percpu(struct call *call)
{
	unsigned long size = ARGUMENT(call, size), flags;
	void __percpu *ptr = (void __percpu __force *)as_usual(call);
	int error;

	if (!ptr)
		return NULL;
	xa_lock_irqsave(&percpu_owners, flags);
	error = xa_err(__xa_store(&percpu_owners, ~(unsigned long)ptr,
				  xa_mk_value(size * MAX_COMPARTMENTS + call->domain->id),
				  GFP_ATOMIC));
	xa_unlock_irqrestore(&percpu_owners, flags);
	if (!error)
		return (void __force *)ptr;
	free_percpu(ptr);
	return NULL;
}

bool bulkhead_is_private_percpu(unsigned long ptr)
{
	return xa_load(&percpu_owners, ~ptr);
}

void bulkhead_percpu_freed(void __percpu *ptr)
{
	unsigned long flags;

	if (!bulkhead_is_private_percpu((unsigned long)ptr))
		return;
	xa_lock_irqsave(&percpu_owners, flags);
	__xa_erase(&percpu_owners, ~(unsigned long)ptr);
	xa_unlock_irqrestore(&percpu_owners, flags);
}

/*
 * Return the compartment that owns a per-CPU address, and set *@extent to the bytes
 * left in the allocation. For the core, return 0 and assume the smallest allocation.
 */
unsigned int bulkhead_percpu_owner(unsigned long address, unsigned long *extent)
{
	unsigned long index, offset, value;
	unsigned int cpu;

	for_each_possible_cpu(cpu) {
		offset = address - per_cpu_offset(cpu);
		index = ~offset;
		value = xa_to_value(xa_find(&percpu_owners, &index, ULONG_MAX, XA_PRESENT));
		if (offset - ~index < value / MAX_COMPARTMENTS) {
			*extent = ~index + value / MAX_COMPARTMENTS - offset;
			return value % MAX_COMPARTMENTS;
		}
	}
	*extent = PCPU_MIN_ALLOC_SIZE - address % PCPU_MIN_ALLOC_SIZE;
	return 0;
}

void bulkhead_forget_percpu(struct domain *domain)
{
	unsigned long index;
	void *entry;

	xa_for_each(&percpu_owners, index, entry)
		if (xa_to_value(entry) % MAX_COMPARTMENTS == domain->id)
			xa_erase_irq(&percpu_owners, index);
}

static void *serve_free_pages(struct call *call)
{
	unsigned long first = call->frame->di, pages = 1UL << (call->frame->si & 31), i;

	if (call->function == (unsigned long)__free_pages)
		first = (unsigned long)page_address((struct page *)first);
	for (i = 0; first && i < pages; i++)
		bulkhead_check_free(call->domain, i ? FREE_LATER_PAGE : FREE_PAGE,
				    first + i * PAGE_SIZE, call->frame->ip);
	return as_usual(call);
}

static void *serve_free_rcu(struct call *call)
{
	bulkhead_check_free(call->domain, FREE_OBJECT | FREE_AREA, call->frame->si, call->frame->ip);
	return as_usual(call);
}

static void *serve_free_bulk(struct call *call)
{
	unsigned long *objects = (void *)call->frame->dx, i;

	for (i = 0; i < call->frame->si; i++)
		bulkhead_check_free(call->domain, FREE_OBJECT, objects[i], call->frame->ip);
	return as_usual(call);
}

static void *serve_exit(struct call *call)
{
	bulkhead_abandon_stacks();
	return as_usual(call);
}

/* The module has overrun a buffer on its own stack. The stock function would panic. */
static void *serve_smashed_stack(struct call *call)
{
	bulkhead_fatal_violation(call->domain, BULKHEAD_OVERFLOW, 0, 0, call->frame->ip,
				 "a buffer on its stack");
	return NULL;
}

/*
 * An import that is missed would allocate shared memory, and nothing would say so. So the
 * build fails unless the kernel has a function of this name and of this type.
 */
#define SERVICE(import, type, ...) \
	{ #import + BUILD_BUG_ON_ZERO(!__builtin_types_compatible_p(typeof(import), type)), \
	  __VA_ARGS__ }

#define SIZE_AND_BUCKETS	DECL_BUCKET_PARAMS(size, buckets)
#define AFTER_BUCKETS(position)	((position) + IS_ENABLED(CONFIG_SLAB_BUCKETS))

static const struct service services[] = {
	{ },
	SERVICE(__kmalloc_noprof, void *(size_t, gfp_t), serve_kmalloc, 0, 1, NONE),
	SERVICE(__kmalloc_node_noprof, void *(SIZE_AND_BUCKETS, gfp_t, int),
		serve_kmalloc, 0, AFTER_BUCKETS(1), AFTER_BUCKETS(2)),
	SERVICE(__kmalloc_node_track_caller_noprof,
		void *(SIZE_AND_BUCKETS, gfp_t, int, unsigned long),
		serve_kmalloc, 0, AFTER_BUCKETS(1), AFTER_BUCKETS(2)),
	SERVICE(__kmalloc_cache_noprof, void *(struct kmem_cache *, gfp_t, size_t),
		serve_kmalloc, 2, 1, NONE),
	SERVICE(__kmalloc_cache_node_noprof, void *(struct kmem_cache *, gfp_t, int, size_t),
		serve_kmalloc, 3, 1, 2),
	SERVICE(__kmalloc_large_noprof, void *(size_t, gfp_t), serve_kmalloc, 0, 1, NONE),
	SERVICE(__kmalloc_large_node_noprof, void *(size_t, gfp_t, int), serve_kmalloc, 0, 1, 2),
	SERVICE(__kvmalloc_node_noprof, void *(SIZE_AND_BUCKETS, gfp_t, int),
		serve_kvmalloc, 0, AFTER_BUCKETS(1), AFTER_BUCKETS(2)),
	SERVICE(kmemdup_noprof, void *(const void *, size_t, gfp_t), serve_kmemdup, 1, 2, NONE),
	SERVICE(kstrdup, char *(const char *, gfp_t), serve_kstrdup, NONE, 1, NONE),
	SERVICE(krealloc_noprof, void *(const void *, size_t, gfp_t), serve_krealloc, 1, 2, NONE),

	SERVICE(__kmem_cache_create_args,
		struct kmem_cache *(const char *, unsigned int, struct kmem_cache_args *,
				    slab_flags_t),
		serve_cache_create),
	SERVICE(kmem_cache_destroy, void (struct kmem_cache *), serve_cache_destroy),
	SERVICE(kmem_cache_alloc_noprof, void *(struct kmem_cache *, gfp_t),
		serve_cache_alloc, NONE, 1, NONE),
	SERVICE(kmem_cache_alloc_node_noprof, void *(struct kmem_cache *, gfp_t, int),
		serve_cache_alloc, NONE, 1, 2),
	SERVICE(kmem_cache_alloc_lru_noprof, void *(struct kmem_cache *, struct list_lru *, gfp_t),
		serve_cache_alloc, NONE, 2, NONE),

	SERVICE(__alloc_pages_noprof, struct page *(gfp_t, unsigned int, int, nodemask_t *),
		serve_pages, 1),
	SERVICE(alloc_pages_noprof, struct page *(gfp_t, unsigned int), serve_pages, 1),
	SERVICE(get_free_pages_noprof, unsigned long (gfp_t, unsigned int), serve_page_address, 1),
	SERVICE(get_zeroed_page_noprof, unsigned long (gfp_t), serve_page_address, NONE),
	SERVICE(vmalloc_noprof, void *(unsigned long), serve_vmalloc, 0),
	SERVICE(vzalloc_noprof, void *(unsigned long), serve_vmalloc, 0),
	SERVICE(vmalloc_node_noprof, void *(unsigned long, int), serve_vmalloc, 0),
	SERVICE(vzalloc_node_noprof, void *(unsigned long, int), serve_vmalloc, 0),
	SERVICE(__vmalloc_noprof, void *(unsigned long, gfp_t), serve_vmalloc, 0),
	SERVICE(pcpu_alloc_noprof, void __percpu *(size_t, size_t, bool, gfp_t), serve_percpu, 0),

	SERVICE(__free_pages, void (struct page *, unsigned int), serve_free_pages),
	SERVICE(free_pages, void (unsigned long, unsigned int), serve_free_pages),
	SERVICE(kvfree_call_rcu, void (struct rcu_head *, void *), serve_free_rcu),
	SERVICE(kmem_cache_free_bulk, void (struct kmem_cache *, size_t, void **), serve_free_bulk),
	SERVICE(kthread_complete_and_exit, void (struct completion *, long), serve_exit),
	SERVICE(__module_put_and_kthread_exit, void (struct module *, long), serve_exit),
	SERVICE(__stack_chk_fail, void (void), serve_smashed_stack),
};

/* The index in services[] of what replaces @import, or 0 if nothing does. */
unsigned int bulkhead_find_service(const char *import)
{
	unsigned int i;

	for (i = 1; i < ARRAY_SIZE(services); i++)
		if (!strcmp(services[i].import, import))
			return i;
	return 0;
}

void bulkhead_serve(struct domain *domain, const struct rule *exit, struct gate_frame *frame,
		    const void *stack_arguments)
{
	struct call call = {
		domain, frame, stack_arguments, exit->target, &services[exit->service]
	};

	frame->ax = (unsigned long)call.service->serve(&call);
}
