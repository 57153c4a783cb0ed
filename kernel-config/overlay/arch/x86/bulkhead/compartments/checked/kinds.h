/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Telling quickly what kind of object lies at an address. bulkhead_describe() gives all objects
 * of one kind the same name and the same owner, so one verdict holds for them all. What can
 * differ between them, such as being free, is looked at here each time.
 */
#ifndef _BULKHEAD_KINDS_H
#define _BULKHEAD_KINDS_H

#include <linux/vmalloc.h>

#include "../objects.h"
#include "checked.h"

/* The low bits of a kind. The comments say what is above them. */
enum family {
	OF_CACHE = 1,	/* the address of the slab cache */
	OF_KMALLOC,	/* the site that allocated it, and its owner */
	OF_PAGES,	/* the same */
	OF_VMALLOC,	/* the same */
	OF_HEAP,	/* the owner */
	OF_FILE_PAGES,
	OF_ANON_PAGES,
	OF_MEMMAP,
	OF_CURRENT,	/* the running task, which is also of another kind */
	OF_FRAME,	/* where the frame's function has called a gate */
	OF_FIXED_PAGE,	/* the address of one page of static data or of registers */
	OF_PERCPU_PAGE,	/* the offset of one page in the per-CPU area */
	OF_TABLE,	/* a hash of another kind, and of a pointer that is stored there */
};

#define FAMILY_MASK	0x0f
#define ONLY_IF_LENT	0x10	/* in the kind of a verdict */
#define OWNER_SHIFT	5

static __always_inline bool has_shortcuts(u64 kind)
{
	return BIT(kind & (FAMILY_MASK | ONLY_IF_LENT)) &
	       (BIT(OF_CACHE) | BIT(OF_PAGES) | BIT(OF_FILE_PAGES) | BIT(OF_ANON_PAGES) |
		BIT(OF_PERCPU_PAGE));
}

/* Offsets count from @base. The kind is that of the bytes from @start to before @end. */
struct object {
	u64 kind;
	unsigned long base, start, end;
	bool is_only_current;	/* the verdict that was found is on the running task */
};

/* The compartment's own pages need no verdict. */
#define OWN_KIND	0

static __always_inline bool is_at(struct object *object, u64 kind, unsigned long base, size_t size)
{
	*object = (struct object){ kind, base, base, base + size };
	return true;
}

static __always_inline bool is_page(struct object *object, u64 kind, unsigned long address)
{
	return is_at(object, kind, address & PAGE_MASK, PAGE_SIZE);
}

static __always_inline u64 tagged_kind(enum family family, u32 site, unsigned int owner)
{
	return (u64)site << 32 | owner << OWNER_SHIFT | family;
}

/* The core may keep the start of an object that it has allocated for a compartment. */
static __always_inline bool is_kmalloc(struct object *object, struct bulkhead_tag tag,
				       unsigned long address)
{
	if (address - object->base >= tag.owned_from) {
		object->kind = tagged_kind(OF_KMALLOC, tag.site, tag.owner);
		object->start += tag.owned_from;
	} else {
		object->kind = tagged_kind(OF_KMALLOC, tag.site, 0);
		object->end = object->base + tag.owned_from;
	}
	return true;
}

static __always_inline bool is_owned(struct object *object, const struct domain *domain,
				     unsigned long held, unsigned long address)
{
	unsigned int owner = held ^ (address & PAGE_MASK);

	return (held ^ address) < PAGE_SIZE &&
	       is_page(object, owner == domain->id ? OWN_KIND : tagged_kind(OF_HEAP, 0, owner),
		       address);
}

static __always_inline bool find_percpu(struct object *object, unsigned long address)
{
	return is_page(object, ((address - this_cpu_read(this_cpu_off)) & PAGE_MASK) | OF_PERCPU_PAGE,
		       address);
}

static __always_inline bool find_in_slab(struct object *object, unsigned long address,
					 struct slab *slab, unsigned long first)
{
	struct kmem_cache *cache = slab->slab_cache;
	unsigned int offset = address - first, number = offset / cache->size;
	struct bulkhead_tag *tags;

	is_at(object, (u64)cache | OF_CACHE, address - offset % cache->size, cache->object_size);
	if (number >= slab->objects || address >= object->end ||
	    is_kfence_address((void *)address) ||
	    is_free_object(slab, (void *)first, (void *)object->base))
		return false;

	tags = tags_of(slab, (void *)first);
	return !tags || !tags[number].site || is_kmalloc(object, tags[number], address);
}

static __always_inline bool find_in_direct_map(struct object *object, const struct domain *domain,
					       unsigned long address, unsigned long pfn)
{
	unsigned long held = READ_ONCE(bulkhead_holdings[pfn].address_and_owner), first;
	struct page *page = pfn_to_page(pfn);
	struct bulkhead_tag tag;
	struct folio *folio;
	unsigned long tail;

	if (held)
		return is_owned(object, domain, held, address);

	folio = page_folio(page);
	tail = page - &folio->page;
	first = (address & PAGE_MASK) - tail * PAGE_SIZE;
	if (folio_test_slab(folio))
		return find_in_slab(object, address, folio_slab(folio), first);
	if (folio->mapping)
		return is_at(object, folio_test_anon(folio) ? OF_ANON_PAGES : OF_FILE_PAGES, first,
			     folio_size(folio));
	if (PageReserved(page))
		return find_percpu(object, address);

	tag = bulkhead_page_tags[pfn - tail];
	if (!tag.site || bulkhead_area_of(page) || folio_test_swapcache(folio))
		return false;
	is_at(object, tagged_kind(OF_PAGES, tag.site, tag.owner), first, folio_size(folio));
	return !(tag.site & SITE_IS_KMALLOC) || is_kmalloc(object, tag, address);
}

/* Of another call's stack, only the frame that has called out is known without unwinding. */
static __always_inline bool find_on_private_stack(struct object *object, unsigned long address)
{
	unsigned int number = stack_at(address);
	struct private_stack *stack = &bulkhead_stacks[number];
	struct checked_exit *exit;

	if (!stack->is_pooled || READ_ONCE(stack->task) != current || !stack->entry)
		return false;
	exit = (void *)stack->entry->exit;
	if (stack_at((unsigned long)exit) != number || address < (unsigned long)(exit + 1))
		return false;
	return is_at(object, tagged_kind(OF_FRAME, exit->ip, 0), (unsigned long)(exit + 1),
		     stack_top(number) - (unsigned long)(exit + 1));
}

static __always_inline bool find_in_vmalloc(struct object *object, const struct domain *domain,
					    unsigned long address)
{
	u64 *leaf = kernel_leaf(address);
	unsigned long pfn = leaf ? entry_pfn(*leaf) : 0;
	struct vm_struct *area;

	if (!leaf)
		return false;
	if (pfn >= bulkhead_nr_frames || !bulkhead_page_tags[pfn].site)
		return bulkhead_is_registers(*leaf) ?
		       is_page(object, (address & PAGE_MASK) | OF_FIXED_PAGE, address) :
		       find_percpu(object, address);
	if (owner_of(pfn))
		return is_owned(object, domain, bulkhead_holdings[pfn].address_and_owner, address);

	area = bulkhead_area_of(pfn_to_page(pfn));
	if (!area)
		return find_percpu(object, address);
	is_page(object, tagged_kind(OF_VMALLOC, (unsigned long)area->caller,
				    bulkhead_page_tags[pfn].owner), address);
	object->base = (unsigned long)area->addr;
	return address - object->base < area->size;
}

/* Returns false for what has no kind, and so must be described each time. */
static __always_inline bool find_elsewhere(struct object *object, const struct domain *domain,
					   unsigned long address)
{
	unsigned long pfn = (address - VMEMMAP_START) / sizeof(struct page);

	if (address >= __START_KERNEL_map)
		return is_page(object, (address & PAGE_MASK) | OF_FIXED_PAGE, address);
	if (pfn < bulkhead_nr_frames)
		return !holds_records(domain, pfn) &&
		       is_at(object, OF_MEMMAP, (unsigned long)pfn_to_page(pfn), sizeof(struct page));
	if (stack_at(address))
		return find_on_private_stack(object, address);
	return address >= VMALLOC_START && find_in_vmalloc(object, domain, address);
}

static __always_inline unsigned long direct_pfn(unsigned long address)
{
	return (address - bulkhead_direct_map) >> PAGE_SHIFT;
}

/* A hole in RAM may have no struct page. The lookup then faults, as the store would. */
static __always_inline bool is_in_direct_map(unsigned long address)
{
	return direct_pfn(address) < bulkhead_nr_frames;
}

static __always_inline bool find_object(struct object *object, const struct domain *domain,
					unsigned long address)
{
	if (is_in_direct_map(address))
		return find_in_direct_map(object, domain, address, direct_pfn(address));
	return find_elsewhere(object, domain, address);
}

/* See struct recent_range for the order. */
static __always_inline void make_recent(unsigned long start, unsigned long end)
{
	unsigned long last_start = this_cpu_read(bulkhead_recent[0].start);

	this_cpu_write(bulkhead_recent[1].end, this_cpu_read(bulkhead_recent[0].end));
	this_cpu_write(bulkhead_recent[1].start, last_start);
	this_cpu_write(bulkhead_recent[0].end, end);
	this_cpu_write(bulkhead_recent[0].start, start);
}

#endif /* _BULKHEAD_KINDS_H */
