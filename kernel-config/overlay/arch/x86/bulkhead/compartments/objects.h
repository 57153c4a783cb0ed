/* SPDX-License-Identifier: GPL-2.0-only */
/* What the allocators' records say of an object. The checks need this inline. */
#ifndef _BULKHEAD_OBJECTS_H
#define _BULKHEAD_OBJECTS_H

#include <linux/kfence.h>
#include <linux/mm.h>
#include <linux/slab.h>

#include "slab.h"
#include "compartments.h"

/* With poisoning, SLUB checks that the end of a slab is untouched. */
static __always_inline bool is_tagged(struct kmem_cache *cache)
{
	return (cache->flags & (SLAB_KMALLOC | SLAB_POISON)) == SLAB_KMALLOC && bulkhead_pool_size;
}

/* The tags of the slab that starts at @first, or NULL. */
static __always_inline struct bulkhead_tag *tags_of(struct slab *slab, void *first)
{
	size_t used = slab->objects * slab->slab_cache->size;

	if (!is_tagged(slab->slab_cache) ||
	    used + slab->objects * sizeof(struct bulkhead_tag) > slab_size(slab))
		return NULL;
	return first + used;
}

/*
 * SLUB chains free objects by a pointer inside them. An allocation wipes it, and its hardened
 * form is too random for a live object to hold by chance. The slab starts at @first.
 */
static __always_inline bool is_free_object(struct slab *slab, void *first, void *object)
{
#ifdef CONFIG_SLAB_FREELIST_HARDENED
	struct kmem_cache *cache = slab->slab_cache;
	unsigned long *link = object + cache->offset, next;

	next = READ_ONCE(*link) ^ cache->random ^ swab((unsigned long)link);
	if (likely(next && next - (unsigned long)first >= KMALLOC_MAX_SIZE))
		return false;
	return cache->offset < cache->object_size && slab_want_init_on_alloc(0, cache) &&
	       (!next || next - (unsigned long)first < slab_size(slab));
#else
	return false;
#endif
}

/* Only the first page of a plain high-order allocation has a count, but each has a tag. */
static __always_inline bool is_free_page(struct page *page)
{
	unsigned long pfn = page_to_pfn(compound_head(page));

	return !folio_ref_count(page_folio(page)) &&
	       (pfn >= bulkhead_nr_frames || !bulkhead_page_tags[pfn].site);
}

/* The allocators keep their own records in a struct page. */
static __always_inline bool holds_records(const struct domain *domain, unsigned long pfn)
{
	struct page *page = pfn_to_page(pfn);

	return frame_type(pfn) != FRAME_PLAIN || PageSlab(page) || bulkhead_is_heap_page(page) ||
	       is_free_page(page) || bulkhead_area_of(page) ||
	       (owner_of(pfn) && owner_of(pfn) != domain->id);
}

#endif /* _BULKHEAD_OBJECTS_H */
