// SPDX-License-Identifier: GPL-2.0-only
/* Naming what lies at an address, in terms that hold from one boot to the next. */
#include <linux/kfence.h>
#include <linux/mm.h>
#include <linux/sched/task_stack.h>
#include <linux/slab.h>
#include <linux/vmalloc.h>
#include <asm/sections.h>
#include <asm/unwind.h>

#include "slab.h"
#include "compartments.h"

static const void *stack_allocator;

int bulkhead_init_targets(void)
{
	stack_allocator = current->stack_vm_area->caller;
	return bulkhead_init_symbols();
}

static void name(struct target *target, const char *kind, const char *what)
{
	size_t length = kind ? strscpy(target->name, kind, sizeof(target->name)) : 0;

	if (kind)
		target->name[length++] = ':';
	strscpy(target->name + length, what, sizeof(target->name) - length);
}

static void name_shapeless(struct target *target, const char *kind, const char *what)
{
	name(target, kind, what);
	target->is_shapeless = true;
}

static void refuse(struct target *target, int access, const char *what)
{
	name_shapeless(target, NULL, what);
	target->access = access;
}

/* Returns the offset in the symbol, and its size in *@size. */
static unsigned long name_symbol(struct target *target, const char *kind, unsigned long address,
				 unsigned long *size)
{
	const struct symbol *symbol = bulkhead_find_symbol(address);

	name(target, kind, symbol ? symbol->name : "unknown");
	if (!symbol)
		target->access = NOT_GRANTABLE;
	*size = symbol ? symbol->size : 1;
	return symbol ? symbol->offset : 0;
}

static void name_caller(struct target *target, const char *kind, unsigned long return_address)
{
	unsigned long size;

	name_symbol(target, kind, return_address - 1, &size);
}

void bulkhead_describe_function(unsigned long address, struct target *target)
{
	unsigned long size, offset;

	target->access = GRANTABLE;
	offset = name_symbol(target, NULL, address, &size);
	if (offset) {
		sprintf(target->name + strlen(target->name), "+%#lx", offset);
		target->access = NOT_GRANTABLE;
	}
}

static void describe_data(struct domain *domain, unsigned long address, struct target *target)
{
	unsigned long size;

	if (address - (unsigned long)domain->mod < sizeof(struct module)) {
		name(target, "data", "__this_module");
		target->offset = address - (unsigned long)domain->mod;
		return;
	}
	target->offset = name_symbol(target, "data", address, &size);
	if (size > target->offset)
		target->extent = size - target->offset;
}

/* Name a stack address by the function whose frame holds it. Only current's can be found. */
static void describe_stack(unsigned long address, struct target *target)
{
	struct unwind_state state;
	unsigned long sp, ip, end;

	unwind_start(&state, current, NULL, NULL);
	while (!unwind_done(&state)) {
		sp = state.sp;
		ip = state.ip;
		if (!unwind_next_frame(&state))
			break;
		end = state.sp - sizeof(long);
		if (end - sp < THREAD_SIZE && address >= sp && address < end) {
			name_caller(target, "stack", ip);
			target->offset = address - sp;
			target->extent = end - address;
			return;
		}
	}
	refuse(target, NOT_GRANTABLE, "stack:no-local-variable-of-a-caller");
	target->extent = sizeof(long) - address % sizeof(long);
}

static bool is_on_a_stack(unsigned long address)
{
	struct stack_info info;

	return stack_at(address) || get_stack_info_noinstr((void *)address, current, &info);
}

static void describe_dynamic_percpu(struct domain *domain, unsigned long address,
				    struct target *target)
{
	unsigned int owner = bulkhead_percpu_owner(address, &target->extent);

	if (owner == domain->id)
		target->access = OWN;
	else if (owner)
		name_shapeless(target, "heap", bulkhead_compartments[owner].name);
	else
		name_shapeless(target, "percpu", "dynamic");
}

static void describe_static_percpu(unsigned long offset, struct target *target)
{
	unsigned long size;

	name(target, "percpu", bulkhead_find_percpu_symbol(&offset, &size));
	target->offset = offset;
	target->extent = size - offset;
}

/* Each CPU's first chunk has the kernel's variables, then modules', then allocations. */
static bool describe_first_chunk(struct domain *domain, unsigned long address,
				 struct target *target)
{
	unsigned long modules = (unsigned long)__per_cpu_end, offset;
	unsigned long allocations = modules + PERCPU_MODULE_RESERVE;
	unsigned int cpu;

	for_each_possible_cpu(cpu) {
		offset = address - per_cpu_offset(cpu);
		if (offset >= PFN_ALIGN(allocations + PERCPU_DYNAMIC_RESERVE))
			continue;

		if (offset < modules) {
			describe_static_percpu(offset, target);
		} else if (offset - (unsigned long)domain->mod->percpu < domain->mod->percpu_size) {
			target->access = OWN;
			target->extent = domain->mod->percpu_size -
					 (offset - (unsigned long)domain->mod->percpu);
		} else if (offset < allocations) {
			refuse(target, NOT_GRANTABLE, "percpu:another-module");
		} else {
			describe_dynamic_percpu(domain, address, target);
		}
		return true;
	}
	return false;
}

static void describe_vmalloc(struct domain *domain, unsigned long address, unsigned long pfn,
			     struct target *target)
{
	struct page *page = pfn_valid(pfn) ? pfn_to_page(pfn) : NULL;
	struct vm_struct *area = page ? bulkhead_area_of(page) : NULL;

	if (area && area->caller == stack_allocator) {
		/* One offset would be granted in every task, where it may be a return address. */
		refuse(target, NOT_GRANTABLE, "stack:of-another-task");
	} else if (area && address - (unsigned long)area->addr < area->size) {
		name_caller(target, "vmalloc", (unsigned long)area->caller);
		target->offset = address - (unsigned long)area->addr;
	} else if (page && !area && page->index && !page->mapping && !PageSlab(page)) {
		/* The per-CPU allocator keeps its chunk there. */
		describe_dynamic_percpu(domain, address, target);
	} else {
		refuse(target, NOT_GRANTABLE, page ? "alias" : "device");
	}
}

static void describe_slab(unsigned long address, struct slab *slab, struct target *target)
{
	struct kmem_cache *cache = slab->slab_cache;
	void *first = kfence_object_start((void *)address) ?: slab_address(slab);
	unsigned long offset = address - (unsigned long)first, site;

	target->offset = offset % cache->size;
	if (offset / cache->size >= slab->objects || target->offset >= cache->object_size)
		return refuse(target, NOT_GRANTABLE, "slab:between-objects");

	target->extent = cache->object_size - target->offset;
	site = bulkhead_object_site(slab, (void *)address - target->offset);
	if (site)
		name_caller(target, "kmalloc", site);
	else
		name(target, "slab", cache->name);
}

static void describe_page(unsigned long address, struct page *page, struct target *target)
{
	struct folio *folio = page_folio(page);
	unsigned long physical = __pa(address);

	if (folio_test_slab(folio))
		describe_slab(address, folio_slab(folio), target);
	else if (bulkhead_area_of(page) ||
		 (PageReserved(page) && physical >= __pa_symbol(_text) &&
		  physical < __pa_symbol(_end)))
		refuse(target, NOT_GRANTABLE, "alias");
	/* Only the first page of a plain high-order allocation has a count. */
	else if (!folio_ref_count(folio) && is_free_buddy_page(page))
		refuse(target, NOT_GRANTABLE, "page:free");
	else
		name_shapeless(target, "page", folio_test_anon(folio) ? "anon" :
					       folio->mapping ? "cache" : "other");
}

/* The allocators keep their own records in a struct page. */
static void describe_memmap(struct domain *domain, unsigned long address, struct target *target)
{
	unsigned long pfn = (address - VMEMMAP_START) / sizeof(struct page);
	struct page *page = pfn_to_page(pfn);

	name(target, "memmap", "page");
	target->offset = address - (unsigned long)page;
	target->extent = sizeof(*page) - target->offset;
	if (frame_type(pfn) != FRAME_PLAIN || PageSlab(page) || bulkhead_is_heap_page(page) ||
	    bulkhead_area_of(page) || (owner_of(pfn) && owner_of(pfn) != domain->id))
		target->access = NOT_GRANTABLE;
}

/* The memory map has large pages, which kernel_leaf() does not look into. */
static bool is_memmap(unsigned long address)
{
	return address >= VMEMMAP_START &&
	       pfn_valid((address - VMEMMAP_START) / sizeof(struct page));
}

void bulkhead_describe(struct domain *domain, unsigned long address, struct target *target)
{
	u64 *leaf = kernel_leaf(address);
	unsigned long pfn = leaf ? entry_pfn(*leaf) : 0;
	unsigned int owner = owner_of(pfn);

	target->offset = 0;
	target->extent = PAGE_SIZE - offset_in_page(address);
	target->is_shapeless = false;
	target->access = GRANTABLE;

	if (owner == domain->id)
		target->access = OWN;
	else if (is_memmap(address))
		describe_memmap(domain, address, target);
	else if (!leaf || !(*leaf & _PAGE_RW))
		refuse(target, NOT_WRITABLE, "read-only");
	else if (frame_type(pfn) != FRAME_PLAIN)
		refuse(target, NOT_WRITABLE, frame_type(pfn) == FRAME_SEALED ? "sealed" : "protected");
	else if (is_on_a_stack(address))
		describe_stack(address, target);
	else if (address >= __START_KERNEL_map)
		describe_data(domain, address, target);
	else if (owner && held_at(pfn) == (address & PAGE_MASK))
		name_shapeless(target, "heap", bulkhead_compartments[owner].name);
	else if (owner)
		refuse(target, NOT_GRANTABLE, "alias");
	else if (describe_first_chunk(domain, address, target))
		return;
	else if (is_vmalloc_addr((void *)address))
		describe_vmalloc(domain, address, pfn, target);
	else if (virt_addr_valid(address))
		describe_page(address, pfn_to_page(pfn), target);
	else
		refuse(target, NOT_GRANTABLE, "alias");
}
