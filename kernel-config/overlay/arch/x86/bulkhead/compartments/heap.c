// SPDX-License-Identifier: GPL-2.0-only
/*
 * A compartment's private heap.
 *
 * SLUB keeps its free list inside the objects, where an overflow or a use after
 * free could aim the allocator anywhere. Here a page holds nothing but objects of
 * one size, and its struct page, which the compartment cannot write, has the rest:
 * their size in private, and a bit for each free one in index.
 *
 * kfree() and its kin find these objects by their not being in a slab.
 */
#include <linux/llist.h>
#include <linux/mm.h>
#include <linux/slab.h>
#include <linux/workqueue.h>

#include "compartments.h"

#define QUARANTINE_DELAY	(HZ / 20)

/* The heap pages that still hold an object of a module that has been unloaded. */
unsigned long bulkhead_abandoned_pages;

static DEFINE_RAW_SPINLOCK(heap_lock);
static LLIST_HEAD(quarantined);

void bulkhead_init_heap(struct domain *domain)
{
	unsigned int class;

	for (class = 0; class < HEAP_CLASSES; class++)
		INIT_LIST_HEAD(&domain->heap[class]);
}

bool bulkhead_claim(struct domain *domain, const void *start, unsigned long pages)
{
	unsigned long step;
	long error = 0;

	for (; pages && !error; pages -= step, start += step * PAGE_SIZE) {
		step = min(pages, BULKHEAD_KEY_STEP);
		error = bulkhead_request(BULKHEAD_CLAIM, .claim.compartment = domain->id,
					 .claim.start = (u64)start, .claim.pages = step).error;
	}
	return !error;
}

void bulkhead_disown(unsigned long pfn, unsigned long pages)
{
	unsigned long step;

	for (; pages; pages -= step, pfn += step) {
		step = min(pages, BULKHEAD_KEY_STEP);
		bulkhead_request(BULKHEAD_DISOWN, .disown.pfn = pfn, .disown.pages = step);
	}
}

static unsigned long all_free(size_t size)
{
	return GENMASK(PAGE_SIZE / size - 1, 0);
}

static struct list_head *pages_for(struct domain *domain, size_t size)
{
	return &domain->heap[size / HEAP_GRAIN - 1];
}

static struct page *new_page(struct domain *domain, size_t size, gfp_t gfp, int node)
{
	/* The objects in a page may belong to different memory cgroups. */
	gfp_t unwanted = __GFP_COMP | __GFP_ZERO | __GFP_RECLAIMABLE | __GFP_MOVABLE |
		__GFP_HIGHMEM | __GFP_ACCOUNT;
	struct page *page = alloc_pages_node(node, gfp & ~unwanted, 0);

	if (!page)
		return NULL;
	set_bit(PG_private_2, &page->flags);
	set_page_private(page, size);
	page->index = all_free(size);
	bulkhead_claim_new(domain, page_address(page), 1);
	return page;
}

static void free_heap_page(struct page *page)
{
	clear_bit(PG_private_2, &page->flags);
	set_page_private(page, 0);
	page->index = 0;
	__free_page(page);
}

/* The caller holds heap_lock. */
static void *take_object(struct page *page)
{
	unsigned int number = __ffs(page->index);

	page->index &= ~BIT(number);
	if (!page->index)
		list_del_init(&page->lru);
	return page_address(page) + number * page_private(page);
}

static void *alloc_large(struct domain *domain, size_t size, gfp_t gfp, int node)
{
	void *object = size <= KMALLOC_MAX_SIZE ? __kmalloc_large_node_noprof(size, gfp, node) :
						  NULL;

	return bulkhead_claim_new(domain, object, 1UL << get_order(size));
}

void *bulkhead_heap_alloc(struct domain *domain, size_t size, gfp_t gfp, int node)
{
	unsigned long flags;
	struct page *page;
	void *object;

	if (!size)
		return ZERO_SIZE_PTR;
	if (size > PAGE_SIZE)
		return alloc_large(domain, size, gfp, node);

	size = round_up(size, HEAP_GRAIN);
	raw_spin_lock_irqsave(&heap_lock, flags);
	page = list_first_entry_or_null(pages_for(domain, size), struct page, lru);
	if (!page) {
		raw_spin_unlock_irqrestore(&heap_lock, flags);
		page = new_page(domain, size, gfp, node);
		if (!page)
			return NULL;
		raw_spin_lock_irqsave(&heap_lock, flags);
		list_add(&page->lru, pages_for(domain, size));
		domain->heap_pages++;
	}
	object = take_object(page);
	raw_spin_unlock_irqrestore(&heap_lock, flags);

	if (!want_init_on_alloc(gfp))
		return object;
	if (domain->compartment->is_sealed)
		bulkhead_request(BULKHEAD_WIPE, .wipe.address = (u64)object, .wipe.size = size);
	else
		memset(object, 0, size);
	return object;
}

/* The usable size of @object, or 0 if it is in no private heap. */
size_t bulkhead_heap_size(const void *object)
{
	struct page *page = virt_to_head_page(object);

	if (!bulkhead_holdings)
		return 0;
	if (bulkhead_is_heap_page(page))
		return page_private(page);
	return PageHead(page) && owner_of(page_to_pfn(page)) ? page_size(page) : 0;
}

/*
 * The caller holds heap_lock. Returns true if the page is to be freed. A heap keeps
 * one empty page of each size.
 */
static bool put_object(struct page *page, unsigned int number, struct domain *domain)
{
	size_t size = page_private(page);

	if (domain && domain->is_going)
		domain = NULL;
	if (domain && !page->index)
		list_add(&page->lru, pages_for(domain, size));
	page->index |= BIT(number);

	if (page->index != all_free(size) || (domain && list_is_singular(pages_for(domain, size))))
		return false;
	list_del_init(&page->lru);
	if (domain)
		domain->heap_pages--;
	else
		bulkhead_abandoned_pages--;
	return true;
}

/* The page may have outlived its compartment. */
static noinline void free_object(struct page *page, const void *object, unsigned long ip)
{
	unsigned int owner, number;
	bool is_live, is_empty;
	unsigned long flags;
	size_t size;

	size = page_private(page);
	number = offset_in_page(object) / size;

	raw_spin_lock_irqsave(&heap_lock, flags);
	owner = owner_of(page_to_pfn(page));
	is_live = !(offset_in_page(object) % size) && all_free(size) & ~page->index & BIT(number);
	is_empty = is_live && put_object(page, number, bulkhead_domains[owner]);
	if (!is_live && bulkhead_domains[owner])
		atomic_long_inc(&bulkhead_domains[owner]->violations);
	raw_spin_unlock_irqrestore(&heap_lock, flags);

	if (is_empty)
		free_heap_page(page);
	else if (!is_live)
		bulkhead_log_violation(&bulkhead_compartments[owner], BULKHEAD_BAD_FREE,
				       (u64)object, 0, ip, "an object that is not allocated");
}

/* Returns false if @object is in no private heap. Every free in the kernel asks. */
bool bulkhead_heap_free(const void *object)
{
	struct page *page = virt_to_page(object);

	if (!bulkhead_is_heap_page(page) || !bulkhead_holdings)
		return false;
	free_object(page, object, _RET_IP_);
	return true;
}

static void release_quarantined(struct work_struct *work)
{
	struct llist_node *first = llist_del_all(&quarantined), *node, *next;
	struct page *page;

	llist_for_each(node, first) {
		page = container_of((struct list_head *)node, struct page, lru);
		bulkhead_disown(page_to_pfn(page), 1UL << page->index);
	}
	bulkhead_flush_all();
	llist_for_each_safe(node, next, first) {
		page = container_of((struct list_head *)node, struct page, lru);
		init_page_count(page);
		__free_pages(page, page->index);
	}
}

static DECLARE_DELAYED_WORK(quarantine_work, release_quarantined);

/* A freed page needs a TLB shootdown before its next use, which this context cannot do. */
void bulkhead_quarantine(struct page *page, unsigned int order)
{
	page->index = order;
	if (llist_add((struct llist_node *)&page->lru, &quarantined))
		schedule_delayed_work(&quarantine_work, QUARANTINE_DELAY);
}

/* Unload the compartment. Objects that are still allocated become the core's. */
void bulkhead_abandon_heap(struct domain *domain)
{
	struct page *page, *next;
	unsigned int class;
	LIST_HEAD(empty);
	long error;

	raw_spin_lock_irq(&heap_lock);
	domain->is_going = true;
	bulkhead_abandoned_pages += domain->heap_pages;
	for (class = 0; class < HEAP_CLASSES; class++) {
		while ((page = list_first_entry_or_null(&domain->heap[class], struct page, lru))) {
			list_del_init(&page->lru);
			if (page->index == all_free(page_private(page))) {
				list_add(&page->lru, &empty);
				bulkhead_abandoned_pages--;
			}
			raw_spin_unlock_irq(&heap_lock);
			raw_spin_lock_irq(&heap_lock);
		}
	}
	raw_spin_unlock_irq(&heap_lock);

	do {
		cond_resched();
		error = bulkhead_request(BULKHEAD_UNLOAD, .unload.compartment = domain->id).error;
	} while (error == -EAGAIN);
	BUG_ON(error);

	bulkhead_flush_all();
	list_for_each_entry_safe(page, next, &empty, lru)
		free_heap_page(page);
}
