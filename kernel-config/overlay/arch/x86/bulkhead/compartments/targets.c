// SPDX-License-Identifier: GPL-2.0-only
/* Naming what lies at an address, in terms that hold from one boot to the next. */
#include <linux/kfence.h>
#include <linux/mm.h>
#include <linux/sched/task_stack.h>
#include <linux/slab.h>
#include <linux/vmalloc.h>
#include <asm/sections.h>
#include <asm/unwind.h>

#include "objects.h"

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

static void name_own(struct target *target)
{
	name_shapeless(target, NULL, "own");
	target->access = OWN;
}

/* No loan reaches this, and only a rule that names it. */
static void withhold(struct target *target)
{
	target->is_lendable = false;
}

static void classify(struct target *target, const char *class)
{
	strscpy(target->class, class);
}

/* The memory belongs to the compartment @owner, though it may have a name of its own. */
static void belongs_to(struct domain *domain, unsigned int owner, struct target *target)
{
	if (owner == domain->id)
		target->access = OWN;
	if (owner == domain->id || !owner)
		return;
	target->owner = owner;
	strscpy(target->class, "heap:");
	strcat(target->class, bulkhead_compartments[owner].name);
}

static void name_heap(struct domain *domain, unsigned int owner, struct target *target)
{
	name_shapeless(target, "heap", bulkhead_compartments[owner].name);
	belongs_to(domain, owner, target);
}

static void lies_in(struct target *target, unsigned long address, unsigned long start,
		    unsigned long size)
{
	target->start = start;
	target->offset = target->is_shapeless ? 0 : address - start;
	target->extent = start + size - address;
}

/* Read a word of RAM, wherever a module's pointer leads. Text cannot be read. */
bool bulkhead_peek(unsigned long address, unsigned long *word)
{
	u64 *leaf = IS_ALIGNED(address, sizeof(long)) ? kernel_leaf(address) : NULL;
	unsigned long pfn = leaf ? entry_pfn(*leaf) : 0;

	return leaf && pfn_valid(pfn) && key_for(frame_type(pfn)) != BULKHEAD_KEY_TEXT &&
	       !copy_from_kernel_nofault(word, (void *)address, sizeof(*word));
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

/* What an unconfined module allocates has the same class as if the module were confined. */
static void name_site(struct target *target, const char *kind, u32 site)
{
	char *module = target->name + strlen(kind) + 1, *end;

	name_caller(target, kind, (long)(s32)site);
	end = (long)(s32)site >= MODULES_VADDR ? strchr(module, ':') : NULL;
	if (end)
		snprintf(target->class, sizeof(target->class), "heap:%.*s", (int)(end - module),
			 module);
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

static void describe_data(struct domain *domain, unsigned long address, unsigned int owner,
			  struct target *target)
{
	unsigned long size;

	if (address - (unsigned long)domain->mod < sizeof(struct module)) {
		name(target, "data", "__this_module");
		target->offset = address - (unsigned long)domain->mod;
		return withhold(target);
	}
	target->offset = name_symbol(target, "data", address, &size);
	target->start = address - target->offset;
	target->owner = owner;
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
			return lies_in(target, address, sp, end - sp);
		}
	}
	refuse(target, NOT_GRANTABLE, "stack:no-local-variable-of-a-caller");
	target->extent = sizeof(long) - address % sizeof(long);
}

/*
 * One offset would be granted in every task, where it may be a return address. Its frames are
 * not known either, so only a loan of a stated length reaches it.
 */
static void describe_other_stack(struct target *target)
{
	name_shapeless(target, "stack", "of-another-task");
	target->access = LENDABLE;
	target->start = ULONG_MAX;
}

static bool is_on_a_stack(unsigned long address)
{
	struct stack_info info;

	return stack_at(address) || get_stack_info_noinstr((void *)address, current, &info);
}

static void describe_range(struct domain *domain, unsigned long address,
			   const struct tagged_range *range, struct target *target)
{
	if (range->owner) {
		name_heap(domain, range->owner, target);
	} else {
		name_site(target, "alloc_percpu", range->site);
		if (!target->class[0])
			classify(target, "percpu:dynamic");
	}
	lies_in(target, address, range->start, range->size);
}

static void describe_registers(struct domain *domain, unsigned long address,
			       const struct tagged_range *range, struct target *target)
{
	describe_range(domain, address, range, target);
	target->is_registers = true;
}

static void describe_dynamic_percpu(struct domain *domain, unsigned long address,
				    struct target *target)
{
	struct tagged_range range;

	if (bulkhead_find_percpu(address, &range))
		return describe_range(domain, address, &range, target);
	name_shapeless(target, "percpu", "dynamic");
	withhold(target);
	target->extent = PCPU_MIN_ALLOC_SIZE - address % PCPU_MIN_ALLOC_SIZE;
}

static void describe_static_percpu(unsigned long address, unsigned long offset,
				   struct target *target)
{
	unsigned long size;

	name(target, "percpu", bulkhead_find_percpu_symbol(&offset, &size));
	lies_in(target, address, address - offset, size);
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
			describe_static_percpu(address, offset, target);
		} else if (offset - (unsigned long)domain->mod->percpu < domain->mod->percpu_size) {
			name_own(target);
			target->start = ULONG_MAX;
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

static bool is_system_hash(const struct target *target)
{
	return strstr(target->name, ":alloc_large_system_hash");
}

static void describe_vmalloc(struct domain *domain, unsigned long address, unsigned long pfn,
			     struct target *target)
{
	struct page *page = pfn_valid(pfn) ? pfn_to_page(pfn) : NULL;
	struct vm_struct *area = page ? bulkhead_area_of(page) : NULL;
	unsigned int owner = page ? bulkhead_page_tag(page).owner : 0;

	if (area && area->caller == stack_allocator) {
		describe_other_stack(target);
	} else if (area && address - (unsigned long)area->addr < area->size) {
		name_site(target, "vmalloc", (unsigned long)area->caller);
		target->start = (unsigned long)area->addr;
		target->offset = address - target->start;
		belongs_to(domain, owner, target);
		if (is_system_hash(target))
			withhold(target);
	} else if (owner && !area) {
		/* Behind an IOMMU, a DMA buffer is made of scattered pages. */
		name_heap(domain, owner, target);
	} else if (page && !area && page->index && !page->mapping && !PageSlab(page)) {
		/* The per-CPU allocator keeps its chunk there. */
		describe_dynamic_percpu(domain, address, target);
	} else {
		refuse(target, NOT_GRANTABLE, page ? "alias" : "device");
	}
}

static void describe_cache(struct domain *domain, struct kmem_cache *cache, struct target *target)
{
	const char *dash = strrchr(cache->name, '-');

	name(target, "slab", cache->name);
	if (str_has_prefix(cache->name, "kmem_cache"))
		target->access = NOT_GRANTABLE;
	if (!strcmp(cache->name, "cred") || !strcmp(cache->name, "task_struct"))
		withhold(target);
	/* Some caches are named after a size, such as bio-184. */
	if (dash && !(cache->flags & SLAB_KMALLOC) && dash - cache->name < MODULE_NAME_LEN) {
		memcpy(target->class, target->name, strlen("slab:") + dash - cache->name);
		strscpy(target->class + strlen("slab:") + (dash - cache->name), "-*", sizeof("-*"));
	}
	belongs_to(domain, READ_ONCE(cache->bulkhead_owner), target);
}

static void describe_tagged(struct domain *domain, struct bulkhead_tag tag, struct target *target)
{
	name_site(target, "kmalloc", tag.site);
	if (target->offset >= tag.owned_from)
		belongs_to(domain, tag.owner, target);
}

static void describe_slab(struct domain *domain, unsigned long address, struct slab *slab,
			  struct target *target)
{
	struct kmem_cache *cache = slab->slab_cache;
	void *first = kfence_object_start((void *)address) ?: slab_address(slab);
	unsigned long offset = address - (unsigned long)first;
	struct bulkhead_tag tag;

	if (offset / cache->size >= slab->objects || offset % cache->size >= cache->object_size)
		return refuse(target, NOT_GRANTABLE, "slab:between-objects");
	if (!is_kfence_address(first) &&
	    is_free_object(slab, first, (void *)address - offset % cache->size))
		return refuse(target, NOT_GRANTABLE, "slab:free-object");

	lies_in(target, address, address - offset % cache->size, cache->object_size);
	tag = bulkhead_object_tag(slab, (void *)target->start);
	if (tag.site)
		describe_tagged(domain, tag, target);
	else
		describe_cache(domain, cache, target);
}

/* Pages that hold no file and no process's memory. Policies of format 1 call them all "other". */
static void describe_kernel_page(struct domain *domain, unsigned long address, struct folio *folio,
				 struct target *target)
{
	struct bulkhead_tag tag = bulkhead_page_tag(&folio->page);

	if (!tag.site) {
		name_shapeless(target, "page", "other");
		return withhold(target);
	}
	if (tag.site & SITE_IS_KMALLOC) {
		lies_in(target, address, target->start, folio_size(folio));
		describe_tagged(domain, tag, target);
	} else {
		name_site(target, "page", tag.site);
		target->is_shapeless = true;
		belongs_to(domain, tag.owner, target);
	}
	if (!target->class[0])
		classify(target, "page:other");
}

static void describe_page(struct domain *domain, unsigned long address, struct page *page,
			  struct target *target)
{
	struct folio *folio = page_folio(page);
	unsigned long physical = __pa(address);

	target->start = (unsigned long)folio_address(folio);
	if (folio_test_slab(folio))
		describe_slab(domain, address, folio_slab(folio), target);
	else if (bulkhead_area_of(page) ||
		 (PageReserved(page) && physical >= __pa_symbol(_text) &&
		  physical < __pa_symbol(_end)))
		refuse(target, NOT_GRANTABLE, "alias");
	else if (is_free_page(page) && is_free_buddy_page(page))
		refuse(target, NOT_GRANTABLE, "page:free");
	else if (folio->mapping || folio_test_swapcache(folio))
		name_shapeless(target, "page", folio->mapping && !folio_test_anon(folio) ? "cache" : "anon");
	else
		describe_kernel_page(domain, address, folio, target);
}

static void describe_memmap(struct domain *domain, unsigned long address, struct target *target)
{
	unsigned long pfn = (address - VMEMMAP_START) / sizeof(struct page);
	struct page *page = pfn_to_page(pfn);

	name(target, "memmap", "page");
	lies_in(target, address, (unsigned long)page, sizeof(*page));
	withhold(target);
	if (holds_records(domain, pfn))
		target->access = NOT_GRANTABLE;
}

static void describe_heap(struct domain *domain, unsigned long address, unsigned long pfn,
			  struct target *target)
{
	struct page *page = pfn_to_page(pfn);
	struct vm_struct *area = bulkhead_area_of(page);

	name_heap(domain, owner_of(pfn), target);
	if (bulkhead_is_heap_page(page))
		lies_in(target, address, address - offset_in_page(address) % page_private(page),
			page_private(page));
	else
		target->start = (unsigned long)(area ? area->addr : page_address(compound_head(page)));
}

/* The memory map has large pages, which kernel_leaf() does not look into. */
static bool is_memmap(unsigned long address)
{
	return address >= VMEMMAP_START &&
	       pfn_valid((address - VMEMMAP_START) / sizeof(struct page));
}

static void describe(struct domain *domain, unsigned long address, struct target *target)
{
	u64 *leaf = kernel_leaf(address);
	unsigned long pfn = leaf ? entry_pfn(*leaf) : 0;
	unsigned int owner = owner_of(pfn);
	struct tagged_range range;

	target->is_private = owner == domain->id ||
			     (stack_at(address) && runs_on(domain, stack_at(address)));
	if (target->is_private)
		name_own(target);
	else if (address - bulkhead_stack_area - STACK_AREA_SIZE < STACK_AREA_SIZE)
		refuse(target, NOT_WRITABLE, "stack:return-addresses");
	else if (is_memmap(address))
		describe_memmap(domain, address, target);
	else if ((!leaf || !pfn_valid(pfn) || PageReserved(pfn_to_page(pfn))) &&
		 is_vmalloc_addr((void *)address) && bulkhead_find_device(address, &range))
		describe_registers(domain, address, &range, target);
	else if (!leaf || !(*leaf & _PAGE_RW))
		refuse(target, NOT_WRITABLE, "read-only");
	else if (frame_type(pfn) != FRAME_PLAIN)
		refuse(target, NOT_WRITABLE, frame_type(pfn) == FRAME_SEALED ? "sealed" : "protected");
	else if (stack_at(address) && bulkhead_stacks[stack_at(address)].task != current)
		describe_other_stack(target);
	else if (is_on_a_stack(address))
		describe_stack(address, target);
	else if (address >= __START_KERNEL_map)
		describe_data(domain, address, owner, target);
	else if (owner && held_at(pfn) == (address & PAGE_MASK))
		describe_heap(domain, address, pfn, target);
	else if (owner)
		refuse(target, NOT_GRANTABLE, "alias");
	else if (describe_first_chunk(domain, address, target))
		return;
	else if (is_vmalloc_addr((void *)address))
		describe_vmalloc(domain, address, pfn, target);
	else if (virt_addr_valid(address))
		describe_page(domain, address, pfn_to_page(pfn), target);
	else
		refuse(target, NOT_GRANTABLE, "alias");
}

void bulkhead_describe(struct domain *domain, unsigned long address, struct target *target)
{
	target->renamings = atomic_long_read_acquire(&bulkhead_renamings);
	target->class[0] = '\0';
	target->owner = 0;
	target->offset = 0;
	target->start = address & PAGE_MASK;
	target->extent = PAGE_SIZE - offset_in_page(address);
	target->is_shapeless = false;
	target->is_registers = false;
	target->is_lendable = true;
	target->access = GRANTABLE;

	describe(domain, address, target);
	if (target->access >= NOT_GRANTABLE)
		withhold(target);
}
