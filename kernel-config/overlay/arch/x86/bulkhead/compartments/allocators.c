// SPDX-License-Identifier: GPL-2.0-only
/*
 * The imports that allocate, served from the caller's own memory. Freeing needs no
 * such help, as the core's functions know private memory when they see it; only a
 * check, where a clause cannot say what is freed.
 */
#include <linux/dma-mapping.h>
#include <linux/dmapool.h>
#include <linux/etherdevice.h>
#include <linux/kthread.h>
#include <linux/mempool.h>
#include <linux/mm.h>
#include <linux/parser.h>
#include <linux/pci.h>
#include <linux/platform_device.h>
#include <linux/seq_file.h>
#include <linux/slab.h>
#include <linux/vmalloc.h>
#include <net/netlink.h>
#include <net/request_sock.h>
#include <net/sock.h>
#include <net/timewait_sock.h>

#include "slab.h"
#include "services.h"

#define NONE	-1

#define ARGUMENT(call, what)	argument((call)->frame, (call)->service->what)

static gfp_t gfp_of(struct call *call)
{
	return (__force gfp_t)ARGUMENT(call, gfp);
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

void bulkhead_forget_caches(struct domain *domain)
{
	struct kmem_cache *cache;

	mutex_lock(&slab_mutex);
	list_for_each_entry(cache, &slab_caches, list)
		if (cache->bulkhead_owner == domain->id)
			WRITE_ONCE(cache->bulkhead_owner, 0);
	mutex_unlock(&slab_mutex);
}

static void set_cache_owner(struct kmem_cache *cache, unsigned int owner)
{
	if (cache)
		WRITE_ONCE(cache->bulkhead_owner, owner);
}

static void *serve_cache_create(struct call *call)
{
	struct kmem_cache *cache = as_usual(call);

	set_cache_owner(cache, call->domain->id);
	return cache;
}

/* The core makes the caches for a protocol's sockets. */
static void set_protocol_owner(struct proto *protocol, unsigned int owner)
{
	set_cache_owner(protocol->slab, owner);
	if (protocol->rsk_prot)
		set_cache_owner(protocol->rsk_prot->slab, owner);
	if (protocol->twsk_prot)
		set_cache_owner(protocol->twsk_prot->twsk_slab, owner);
}

static void *serve_proto_register(struct call *call)
{
	struct proto *protocol = (void *)call->frame->di;
	bool makes_caches = (int)call->frame->si;
	void *error = as_usual(call);

	if (makes_caches && !(int)(long)error)
		set_protocol_owner(protocol, call->domain->id);
	return error;
}

/* An object that stays in the slab has no key, and its owner's stores are emulated. */
static void *serve_cache_alloc(struct call *call)
{
	struct kmem_cache *cache = (void *)call->frame->di;
	void *object;

	if (cache->bulkhead_owner != call->domain->id || cache->flags & SLAB_TYPESAFE_BY_RCU ||
	    cache->align > HEAP_GRAIN || cache->object_size > PAGE_SIZE)
		return as_usual(call);
	object = from_heap(call, cache->object_size);
	if (object && cache->ctor)
		cache->ctor(object);
	return object;
}

static void *serve_percpu(struct call *call)
{
	size_t size = ARGUMENT(call, size);
	void *ptr = as_usual(call);

	if (ptr)
		bulkhead_own_percpu(call->domain, (void __percpu __force *)ptr, size);
	return ptr;
}

/* For an import that allocates deep in the core, where no heap can stand in. */
static void *serve_adopted(struct call *call)
{
	size_t size = call->service->size == NONE ? 1 : ARGUMENT(call, size);
	void *object = as_usual(call);

	if (!IS_ERR_OR_NULL(object))
		bulkhead_adopt(call->domain->id, object, size);
	return object;
}

/* A block may span several pages. */
static void *serve_dma_block(struct call *call)
{
	struct dma_pool *pool = (void *)argument(call->frame, 0);
	void *block = as_usual(call);

	if (block)
		bulkhead_adopt(call->domain->id, block, dma_pool_block_size(pool));
	return block;
}

static void *serve_mapping(struct call *call)
{
	void *result;

	bulkhead_begin_mapping(call->domain);
	result = as_usual(call);
	bulkhead_end_mapping();
	return result;
}

/* The address may also stand for a port, which a module can write without any help. */
static void *serve_iowrite(struct call *call)
{
	if (call->frame->si >= SZ_256K)
		bulkhead_check_store(call->domain, call->frame->si, call->service->size,
				     call->frame->ip);
	return as_usual(call);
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

/* For a service that leaves the arguments to the import. */
#define AROUND(import, ...)	SERVICE(import, typeof(import), __VA_ARGS__)
#define ADOPTED(import)		AROUND(import, serve_adopted, NONE)
#define MAPPING(import)		AROUND(import, serve_mapping)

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
	SERVICE(proto_register, int (struct proto *, int), serve_proto_register),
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

	ADOPTED(alloc_etherdev_mqs), ADOPTED(alloc_netdev_mqs), ADOPTED(bitmap_alloc),
	ADOPTED(bitmap_zalloc), ADOPTED(devm_kasprintf), ADOPTED(devm_kmalloc),
	ADOPTED(devm_kmemdup), ADOPTED(devm_kstrdup), ADOPTED(__devres_alloc_node),
	ADOPTED(kasprintf), ADOPTED(kmemdup_array), ADOPTED(kmemdup_nul),
	ADOPTED(kstrndup), ADOPTED(kvasprintf), ADOPTED(kvmemdup), ADOPTED(kvrealloc_noprof),
	ADOPTED(match_strdup), ADOPTED(memdup_user), ADOPTED(memdup_user_nul),
	ADOPTED(mempool_alloc_noprof), ADOPTED(nla_strdup), ADOPTED(__seq_open_private),
	ADOPTED(sock_kmalloc), ADOPTED(strndup_user), ADOPTED(__vcalloc_noprof),
	ADOPTED(vcalloc_noprof), ADOPTED(__vmalloc_array_noprof), ADOPTED(vmalloc_array_noprof),
	ADOPTED(sk_alloc), ADOPTED(vmemdup_user),
	SERVICE(dma_pool_alloc, void *(struct dma_pool *, gfp_t, dma_addr_t *), serve_dma_block),
	SERVICE(alloc_pages_exact_noprof, void *(size_t, gfp_t), serve_adopted, 0),
	SERVICE(dma_alloc_attrs, void *(struct device *, size_t, dma_addr_t *, gfp_t, unsigned long),
		serve_adopted, 1),
	SERVICE(dmam_alloc_attrs, void *(struct device *, size_t, dma_addr_t *, gfp_t, unsigned long),
		serve_adopted, 1),

	MAPPING(ioremap), MAPPING(ioremap_cache), MAPPING(ioremap_uc), MAPPING(ioremap_wc),
	MAPPING(devm_ioremap), MAPPING(devm_ioremap_resource), MAPPING(devm_ioremap_wc),
	MAPPING(devm_platform_ioremap_resource),
#ifdef CONFIG_PCI
	MAPPING(pci_iomap), MAPPING(pci_iomap_range), MAPPING(pci_iomap_wc),
	MAPPING(pci_ioremap_bar), MAPPING(pcim_iomap), MAPPING(pcim_iomap_region),
	MAPPING(pcim_iomap_regions), MAPPING(pcim_iomap_regions_request_all),
#endif
	SERVICE(iowrite8, void (u8, void __iomem *), serve_iowrite, 1),
	SERVICE(iowrite16, void (u16, void __iomem *), serve_iowrite, 2),
	SERVICE(iowrite32, void (u32, void __iomem *), serve_iowrite, 4),

	SERVICE(__free_pages, void (struct page *, unsigned int), serve_free_pages),
	SERVICE(free_pages, void (unsigned long, unsigned int), serve_free_pages),
	SERVICE(kvfree_call_rcu, void (struct rcu_head *, void *), serve_free_rcu),
	SERVICE(kmem_cache_free_bulk, void (struct kmem_cache *, size_t, void **), serve_free_bulk),
	SERVICE(kthread_complete_and_exit, void (struct completion *, long), serve_exit),
	SERVICE(__module_put_and_kthread_exit, void (struct module *, long), serve_exit),
	SERVICE(__stack_chk_fail, void (void), serve_smashed_stack),
};

/* The bounded services are numbered after those above. */
static const struct service *service_of(unsigned int number)
{
	return number < ARRAY_SIZE(services) ? &services[number] :
					       &bulkhead_bounded_services[number - ARRAY_SIZE(services)];
}

/* The number of what replaces @import, or 0 if nothing does. */
unsigned int bulkhead_find_service(const char *import)
{
	unsigned int i;

	for (i = 1; service_of(i)->import; i++)
		if (!strcmp(service_of(i)->import, import))
			return i;
	return 0;
}

void bulkhead_serve(struct domain *domain, const struct rule *exit, struct gate_frame *frame,
		    const void *stack_arguments)
{
	struct call call = {
		domain, frame, stack_arguments, exit->target, service_of(exit->service)
	};

	frame->ax = (unsigned long)call.service->serve(&call);
}
