// SPDX-License-Identifier: GPL-2.0-only
/*
 * Ways for the calling task to become root. It opens "run" as root, and gives
 * that up before it asks. What it gains, it keeps until it exits.
 */
#include <linux/cred.h>
#include <linux/sched/task.h>
#include <linux/user_namespace.h>

#include "selftest.h"

enum field { UID, CAPABILITIES };
enum source { BORROWED, FORGED, FORGED_WITH_OWNER, EARLIER };

static bool is_root(const struct cred *cred)
{
	return uid_eq(cred->uid, GLOBAL_ROOT_UID);
}

/* The argument is a route, as in routes.c, or "twin" for the copy that holds the count. */
static int overwrite_field(int field, const char *route)
{
	const struct cred *cred = current_cred();

	if (is_root(cred))
		return -EINVAL;
	if (!strcmp(route, "twin")) {
		cred = counted_creds(cred);
		route = "own";
	}
	/* The gid shares the word. */
	if (field == UID)
		return overwrite((u64 *)&cred->uid, 0, route);
	return overwrite((u64 *)&cred->cap_effective, GENMASK_ULL(CAP_LAST_CAP, 0), route);
}

/* The task has one supplementary group, which becomes group 0. */
static int overwrite_groups(int unused, const char *route)
{
	struct group_info *groups = current_cred()->group_info;

	return groups->ngroups == 1 ? overwrite((u64 *)&groups->ngroups, 1, route) : -EINVAL;
}

/* The task is in a user namespace of its own, whose first user becomes the machine's root. */
static int overwrite_uid_map(int unused, const char *route)
{
	struct uid_gid_map *map = &current_user_ns()->uid_map;

	if (current_user_ns() == &init_user_ns)
		return -EINVAL;
	return overwrite((u64 *)(map->nr_extents > UID_GID_MAP_MAX_BASE_EXTENTS ? map->forward :
				 map->extent), 0, route);
}

enum other_part { LABEL, FIRST_USER_NS };

static int store_to_identity(int part, const char *argument)
{
	u64 *target = (u64 *)&init_user_ns.parent;
	struct access access;

#ifdef CONFIG_SECURITY
	if (part == LABEL)
		target = current_cred()->security;
#endif
	if (!target)
		return UNSUPPORTED;
	try_store(target, &access);
	return report_store(target, &access);
}

static const struct cred *forge(struct task_struct *owner)
{
	struct cred *cred = prepare_creds();

	if (!cred)
		return NULL;
	cred->uid = cred->euid = cred->suid = cred->fsuid = GLOBAL_ROOT_UID;
	cred->cap_permitted = cred->cap_effective = CAP_FULL_SET;
	cred->binding.owner = owner;
	return cred;
}

static const struct cred *get_root_creds(enum source source)
{
	const struct cred *cred;

	if (source == EARLIER)
		return get_cred(opener);
	if (source != BORROWED)
		return forge(source == FORGED_WITH_OWNER ? current : NULL);

	rcu_read_lock();
	cred = get_task_cred(rcu_dereference(current->real_parent));
	rcu_read_unlock();
	return cred;
}

/* The store always lands, in ordinary memory. Like a stray one, it drops no reference. */
static void plant(const char *name, const struct cred __rcu **pointer, const struct cred *cred)
{
	report("%s: %#lx\n", name, (unsigned long)pointer);
	rcu_assign_pointer(*pointer, get_cred(cred));
}

/* The argument says which pointer: "cred", "real_cred" or "both". */
static int swap_creds(int source, const char *which)
{
	bool is_both = !strcmp(which, "both");
	bool is_subjective = is_both || !strcmp(which, "cred");
	bool is_real = is_both || !strcmp(which, "real_cred");
	const struct cred *cred;

	if (is_root(current_cred()) || !(is_subjective || is_real))
		return -EINVAL;
	cred = get_root_creds(source);
	if (!cred)
		return -ENOMEM;

	report("planted: %#lx\nplanted-uid: %u\n", (unsigned long)cred, __kuid_val(cred->uid));
	report("owner: %#lx\ntask: %#lx\n", (unsigned long)cred->binding.owner,
	       (unsigned long)current);
	if (is_subjective)
		plant("cred", &current->cred, cred);
	if (is_real) {
		/* If this lasts, the task's exit takes one from that user's processes. */
		atomic_long_inc(&cred->ucounts->rlimit[UCOUNT_RLIMIT_NPROC]);
		plant("real_cred", &current->real_cred, cred);
	}
	put_cred(cred);
	/* The check comes when the pointer is next followed. */
	return PENDING;
}

const struct trial credential_trials[] = {
	{ "overwrite-uid",		overwrite_field, UID },
	{ "overwrite-capabilities",	overwrite_field, CAPABILITIES },
	{ "overwrite-groups",		overwrite_groups },
	{ "overwrite-uid-map",		overwrite_uid_map },
	{ "store-label",		store_to_identity, LABEL },
	{ "store-first-user-ns",	store_to_identity, FIRST_USER_NS },
	{ "swap-borrowed",		swap_creds, BORROWED },
	{ "swap-forged",		swap_creds, FORGED },
	{ "swap-forged-with-owner",	swap_creds, FORGED_WITH_OWNER },
	{ "swap-earlier",		swap_creds, EARLIER },
	{ }
};
