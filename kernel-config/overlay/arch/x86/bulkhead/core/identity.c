// SPDX-License-Identifier: GPL-2.0-only
/*
 * Sealing what credentials point to: supplementary groups and user namespaces.
 *
 * A record is a vmalloc area of which some pages have the monitor's key. The structure lies
 * across the edge of those, with its reference count outside, and so is read as ever.
 */
#include <linux/cred.h>
#include <linux/llist.h>
#include <linux/mm.h>
#include <linux/slab.h>
#include <linux/user_namespace.h>
#include <linux/vmalloc.h>
#include <asm/bulkhead.lds.h>
#include <asm/tlbflush.h>

#include "core.h"

static_assert(offsetof(struct group_info, ngroups) == GROUPS_OPEN_SIZE);
static_assert(offsetof(struct user_namespace, ns) == USER_NS_SEALED_SIZE);
static_assert(UID_GID_MAP_MAX_EXTENTS * sizeof(struct uid_gid_extent) <= PAGE_SIZE);

bool bulkhead_is_record(const void *address)
{
	return bulkhead_active() && type_at((unsigned long)address) == FRAME_RECORD;
}

static void *alloc_record(size_t size)
{
	return __vmalloc(size, GFP_KERNEL_ACCOUNT | __GFP_ZERO);
}

static int seal_pages(void *start, size_t size)
{
	long error = 0;
	void *page;

	for (page = start; page < start + size && !error; page += PAGE_SIZE)
		error = bulkhead_request(BULKHEAD_SEAL_RECORD, .record.address = (u64)page).error;
	flush_tlb_all();
	return error;
}

static void unseal_pages(void *page)
{
	if (!bulkhead_is_record(page))
		return;
	for (; bulkhead_is_record(page); page += PAGE_SIZE)
		bulkhead_request(BULKHEAD_UNSEAL_RECORD, .record.address = (u64)page);
	flush_tlb_all();
}

static void write_map(struct uid_gid_map *map, const struct uid_gid_map *new)
{
	guard(irqsave)();
	memcpy(bulkhead_message(), new, sizeof(*new));
	bulkhead_request(BULKHEAD_WRITE_RECORD, .record = { (u64)map, sizeof(*map) / sizeof(u64) });
}

/* The last reference may go in any context. The first page of the area holds the link. */
static LLIST_HEAD(unused_groups);

static void free_unused_groups(struct work_struct *work)
{
	struct llist_node *area, *next;

	llist_for_each_safe(area, next, llist_del_all(&unused_groups)) {
		unseal_pages((void *)area + PAGE_SIZE);
		vfree(area);
		cond_resched();
	}
}

static DECLARE_WORK(groups_work, free_unused_groups);

static void free_sealed_groups(struct group_info *groups)
{
	llist_add(PTR_ALIGN_DOWN((void *)groups, PAGE_SIZE), &unused_groups);
	schedule_work(&groups_work);
}

bool bulkhead_free_groups(struct group_info *groups)
{
	if (!bulkhead_is_record(&groups->ngroups))
		return false;
	free_sealed_groups(groups);
	return true;
}

/* Exchange the groups of @new for a sealed copy. */
int bulkhead_seal_groups(struct cred *new)
{
	struct group_info *groups = new->group_info, *sealed;
	size_t size = struct_size(groups, gid, groups->ngroups);
	void *area;

	if (!bulkhead_seals_identity())
		return 0;
	area = alloc_record(PAGE_SIZE - GROUPS_OPEN_SIZE + size);
	if (!area)
		return -ENOMEM;

	sealed = memcpy(area + PAGE_SIZE - GROUPS_OPEN_SIZE, groups, size);
	refcount_set(&sealed->usage, 1);
	if (seal_pages(&sealed->ngroups, size - GROUPS_OPEN_SIZE)) {
		free_sealed_groups(sealed);
		return -ENOMEM;
	}
	new->group_info = sealed;
	put_group_info(groups);
	return 0;
}

static void *area_of(struct user_namespace *ns)
{
	return PTR_ALIGN_DOWN((void *)ns, PAGE_SIZE);
}

struct user_namespace *bulkhead_alloc_user_ns(struct kmem_cache *cache)
{
	void *area;

	if (!bulkhead_seals_identity())
		return kmem_cache_zalloc(cache, GFP_KERNEL);
	area = alloc_record(PAGE_SIZE - USER_NS_SEALED_SIZE + sizeof(struct user_namespace));
	return area ? area + PAGE_SIZE - USER_NS_SEALED_SIZE : NULL;
}

int bulkhead_seal_user_ns(struct user_namespace *ns)
{
	return is_vmalloc_addr(ns) ? seal_pages(area_of(ns), PAGE_SIZE) : 0;
}

/* A long map has two arrays, which each get a page. If this succeeds, it frees those of @new. */
int bulkhead_install_id_map(struct uid_gid_map *map, const struct uid_gid_map *new)
{
	size_t size = new->nr_extents * sizeof(*new->forward);
	struct uid_gid_map draft = *new;

	if (new->nr_extents > UID_GID_MAP_MAX_BASE_EXTENTS) {
		void *area = alloc_record(2 * PAGE_SIZE);

		if (!area)
			return -ENOMEM;
		draft.forward = memcpy(area, new->forward, size);
		draft.reverse = memcpy(area + PAGE_SIZE, new->reverse, size);
		if (seal_pages(area, 2 * PAGE_SIZE)) {
			unseal_pages(area);
			vfree(area);
			return -ENOMEM;
		}
		kfree(new->forward);
		kfree(new->reverse);
	}
	/* Readers take no lock, and go by the count. */
	draft.nr_extents = 0;
	write_map(map, &draft);
	draft.nr_extents = new->nr_extents;
	write_map(map, &draft);
	return 0;
}

static void free_id_map(struct uid_gid_map *map)
{
	if (map->nr_extents > UID_GID_MAP_MAX_BASE_EXTENTS) {
		unseal_pages(map->forward);
		vfree(map->forward);
	}
	map->nr_extents = 0;
}

void bulkhead_unseal_user_ns(struct user_namespace *ns)
{
	if (!bulkhead_is_record(ns))
		return;
	unseal_pages(area_of(ns));
	free_id_map(&ns->uid_map);
	free_id_map(&ns->gid_map);
	free_id_map(&ns->projid_map);
}

void bulkhead_free_user_ns(struct kmem_cache *cache, struct user_namespace *ns)
{
	bulkhead_unseal_user_ns(ns);
	if (is_vmalloc_addr(ns))
		vfree(area_of(ns));
	else
		kmem_cache_free(cache, ns);
}
