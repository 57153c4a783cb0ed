// SPDX-License-Identifier: GPL-2.0-only
/*
 * A grant on "kmalloc-512", or on any page, would cover half the kernel. So note who
 * allocated each kmalloc object, in room left at the end of its slab, and each page.
 */
#include <linux/kfence.h>
#include <linux/mm.h>
#include <linux/slab.h>
#include <linux/vmalloc.h>

#include "objects.h"

struct bulkhead_tag *bulkhead_page_tags __read_mostly;

/* Tags serve a policy, and at lock-down it is known whether there is one. */
bool bulkhead_wants_tags(void)
{
	return bulkhead_active() ? bulkhead_nr_compartments > 1 : bulkhead_pool_size;
}

/* A slab for a single object, made when memory is short, stays untagged. */
unsigned int bulkhead_slab_objects(struct kmem_cache *cache, unsigned int objects,
				   unsigned int order)
{
	if (!is_tagged(cache))
		return objects;
	return (PAGE_SIZE << order) / (cache->size + sizeof(struct bulkhead_tag)) ?: objects;
}

/* Where the tag of the object around @address is kept, or NULL. */
static struct bulkhead_tag *tag_of(struct slab *slab, void *address)
{
	struct bulkhead_tag *tags;

#ifdef CONFIG_KFENCE
	static struct bulkhead_tag kfence_tags[KFENCE_POOL_SIZE / PAGE_SIZE];

	if (is_kfence_address(address) && is_tagged(slab->slab_cache))
		return &kfence_tags[PFN_DOWN((char *)address - __kfence_pool)];
#endif
	tags = tags_of(slab, slab_address(slab));
	return tags ? tags + obj_to_index(slab->slab_cache, slab, address) : NULL;
}

void bulkhead_tag_object(struct kmem_cache *cache, void *object, unsigned long caller)
{
	struct bulkhead_tag *tag;

	if (!object || !bulkhead_wants_tags())
		return;
	tag = tag_of(virt_to_slab(object), object);
	if (tag)
		*tag = (struct bulkhead_tag){ .site = caller };
}

struct bulkhead_tag bulkhead_object_tag(struct slab *slab, void *object)
{
	struct bulkhead_tag *tag = tag_of(slab, object);

	return tag ? *tag : (struct bulkhead_tag){ };
}

/* A compound page has one tag. @caller is 0 when the pages are freed. */
void __bulkhead_tag_pages(struct page *page, unsigned int order, unsigned long caller)
{
	struct bulkhead_tag *tag = &bulkhead_page_tags[page_to_pfn(page)];
	unsigned long count = PageHead(page) ? 1 : 1UL << order;

	if (!caller) {
		bulkhead_forget_shapes(page_to_pfn(page), 1UL << order);
		bulkhead_forget_recent();
	}
	while (count--)
		*tag++ = (struct bulkhead_tag){ .site = caller & ~SITE_IS_KMALLOC };
}

void bulkhead_tag_large_object(void *object, unsigned long caller)
{
	if (bulkhead_page_tags && object)
		bulkhead_page_tags[PHYS_PFN(__pa(object))].site = caller | SITE_IS_KMALLOC;
}

static struct bulkhead_tag *tag_of_page(struct page *page)
{
	unsigned long pfn = page_to_pfn(compound_head(page));

	return pfn < bulkhead_nr_frames ? &bulkhead_page_tags[pfn] : NULL;
}

struct bulkhead_tag bulkhead_page_tag(struct page *page)
{
	struct bulkhead_tag *tag = tag_of_page(page);

	return tag ? *tag : (struct bulkhead_tag){ };
}

static void adopt_page(unsigned int owner, struct page *page, unsigned int from)
{
	struct bulkhead_tag *tag = page ? tag_of_page(page) : NULL;

	/* A page of a private heap holds other objects too. */
	if (tag && tag->site && !owner_of(page_to_pfn(page))) {
		tag->owned_from = from;
		WRITE_ONCE(tag->owner, owner);
		bulkhead_forget_shapes(tag - bulkhead_page_tags, compound_nr(compound_head(page)));
	}
}

/*
 * Let a compartment write what an import has just allocated for it, until that is freed: the
 * rest of the kmalloc object or vmalloc area at @start, or else the pages of @size bytes. This
 * memory has no key, so its stores are emulated, and the pointers in them checked.
 */
void bulkhead_adopt(unsigned int owner, const void *start, size_t size)
{
	bool is_mapped = is_vmalloc_addr(start);
	struct bulkhead_tag *tag;
	struct vm_struct *area;
	struct page *page;
	const void *at;

	if (!is_mapped && ((unsigned long)start >= __START_KERNEL_map || !virt_addr_valid(start)))
		return;
	page = is_mapped ? vmalloc_to_page(start) : virt_to_head_page(start);
	if (!is_mapped && PageSlab(page)) {
		struct slab *slab = page_slab(page);

		at = kfence_object_start(start) ?: slab_address(slab);
		tag = tag_of(slab, (void *)start);
		if (tag)
			*tag = (struct bulkhead_tag){
				tag->site, owner, (start - at) % slab->slab_cache->size
			};
		return;
	}
	if (!is_mapped && bulkhead_page_tag(page).site & SITE_IS_KMALLOC)
		return adopt_page(owner, page, start - page_address(page));

	area = is_mapped && page ? bulkhead_area_of(page) : NULL;
	if (area)
		size = area->addr + get_vm_area_size(area) - start;
	for (at = PTR_ALIGN_DOWN(start, PAGE_SIZE); at < start + size; at += PAGE_SIZE)
		adopt_page(owner, is_mapped ? vmalloc_to_page(at) : virt_to_page(at), 0);
}

/* The core has allocated @object as a part of @parent, which a compartment may own. */
void bulkhead_inherit(const void *object, const void *parent)
{
	u64 *leaf = object && bulkhead_page_tags ? kernel_leaf((unsigned long)parent) : NULL;
	unsigned int owner = leaf ? owner_of(entry_pfn(*leaf)) : 0;

	if (owner)
		bulkhead_adopt(owner, object, 1);
}

/* Point each page to its area, because find_vm_area() takes a lock that an interrupt must not. */
void bulkhead_tag_area(struct vm_struct *area)
{
	unsigned int i;

	for (i = 0; i < area->nr_pages; i++)
		bulkhead_set_area(area->pages[i], area);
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
	if (was_owned && (unsigned long)start >= MODULES_VADDR)
		bulkhead_forget_verdicts();
	if (was_owned)
		bulkhead_flush_all();
}
