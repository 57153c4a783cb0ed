// SPDX-License-Identifier: GPL-2.0-only
/*
 * A grant on "kmalloc-512" would cover half the kernel. So note who allocated each
 * kmalloc object, in room left at the end of its slab, and each vmalloc page.
 */
#include <linux/kfence.h>
#include <linux/mm.h>
#include <linux/slab.h>
#include <linux/vmalloc.h>

#include "slab.h"
#include "compartments.h"

/* With poisoning, SLUB checks that the end of a slab is untouched. */
static bool is_tagged(struct kmem_cache *cache)
{
	return bulkhead_pool_size && (cache->flags & (SLAB_KMALLOC | SLAB_POISON)) == SLAB_KMALLOC;
}

/* A slab for a single object, made when memory is short, stays untagged. */
unsigned int bulkhead_slab_objects(struct kmem_cache *cache, unsigned int objects,
				   unsigned int order)
{
	if (!is_tagged(cache))
		return objects;
	return (PAGE_SIZE << order) / (cache->size + sizeof(u32)) ?: objects;
}

/* Where the low half of the caller that allocated @object is kept, or NULL. */
static u32 *tag_of(struct slab *slab, void *object)
{
	struct kmem_cache *cache = slab->slab_cache;
	size_t used = slab->objects * cache->size;

#ifdef CONFIG_KFENCE
	static u32 kfence_tags[KFENCE_POOL_SIZE / PAGE_SIZE];

	if (is_kfence_address(object))
		return &kfence_tags[PFN_DOWN((char *)object - __kfence_pool)];
#endif
	if (used + slab->objects * sizeof(u32) > slab_size(slab))
		return NULL;
	return (u32 *)(slab_address(slab) + used) + obj_to_index(cache, slab, object);
}

void bulkhead_tag_object(struct kmem_cache *cache, void *object, unsigned long caller)
{
	u32 *tag;

	/* Tags serve a policy, and at lock-down it is known whether there is one. */
	if (!object || !is_tagged(cache) || (bulkhead_active() && !bulkhead_nr_compartments))
		return;
	tag = tag_of(virt_to_slab(object), object);
	if (tag)
		*tag = caller;
}

/* The address that allocated an object, or 0 if it is not known. */
unsigned long bulkhead_object_site(struct slab *slab, void *object)
{
	u32 *tag = is_tagged(slab->slab_cache) ? tag_of(slab, object) : NULL;

	return tag ? (long)(s32)*tag : 0;
}

/* Point each page to its area, because find_vm_area() takes a lock that an interrupt must not. */
void bulkhead_tag_area(struct vm_struct *area)
{
	unsigned int i;

	for (i = 0; i < area->nr_pages; i++) {
		SetPageChecked(area->pages[i]);
		set_page_private(area->pages[i], (unsigned long)area);
	}
}

struct vm_struct *bulkhead_area_of(struct page *page)
{
	/* File systems use both fields, but their pages have a mapping. */
	return PageChecked(page) && !page->mapping ? (void *)page_private(page) : NULL;
}

/* Called before vfree() unmaps an area, which it could not do to pages with a key. */
void bulkhead_release_area(const void *start)
{
	struct page *first = is_vmalloc_or_module_addr(start) ? vmalloc_to_page(start) : NULL;
	struct vm_struct *area = first ? bulkhead_area_of(first) : NULL;
	bool was_owned = false;
	unsigned int i;

	if (!area || area->addr != start)
		return;

	for (i = 0; i < area->nr_pages; i++) {
		struct page *page = area->pages[i];
		unsigned long pfn = page_to_pfn(page);

		if (bulkhead_area_of(page) != area)
			continue;
		ClearPageChecked(page);
		set_page_private(page, 0);
		if (owner_of(pfn)) {
			bulkhead_disown(pfn, 1);
			was_owned = true;
		}
	}
	if (was_owned)
		bulkhead_flush_all();
}
