/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * For linux/cred.h. What a task points to is a sealed copy of its credentials,
 * which only the monitor can write and which names that task as its owner. The
 * reference count stays behind, in the writable twin.
 */
#ifndef _LINUX_BULKHEAD_CRED_H
#define _LINUX_BULKHEAD_CRED_H

#ifdef CONFIG_BULKHEAD_CREDENTIALS

/* The top of the module area. Above it there is no ordinary memory, so one comparison will do. */
#define SEALED_CREDS_START	0xfffffffff7000000UL

const struct cred *bulkhead_repair_creds(const struct task_struct *task, const struct cred *cred,
					 bool is_real);

/* Where the reference count of @cred is. */
static inline struct cred *counted_creds(const struct cred *cred)
{
	return cred->binding.twin ?: (struct cred *)cred;
}

/* @cred, if it is bound to @task. Otherwise, what should have been there. */
static __always_inline const struct cred *bound_creds(const struct task_struct *task,
						      const struct cred *cred, bool is_real)
{
	if (unlikely((unsigned long)cred < SEALED_CREDS_START || cred->binding.owner != task))
		return bulkhead_repair_creds(task, cred, is_real);
	return cred;
}

static inline void forget_binding(struct cred *copy)
{
	copy->binding = (struct cred_binding){ };
}

/* These take over a reference to @cred, and return its sealed copy. */
const struct cred *bulkhead_bind_child(struct task_struct *child, const struct cred *cred);
const struct cred *bulkhead_bind_commit(const struct cred *cred);
const struct cred *bulkhead_bind_override(const struct cred *cred);

void bulkhead_unbind_creds(const struct cred *cred);
void bulkhead_free_creds(struct cred *twin);
void bulkhead_init_creds(void);

#else

#define counted_creds(c)		((struct cred *)(c))
#define bound_creds(task, cred, is_real) (cred)
#define bulkhead_bind_child(child, cred) (cred)
#define bulkhead_bind_commit(cred)	(cred)
#define bulkhead_bind_override(cred)	(cred)

static inline void forget_binding(struct cred *copy) { }
static inline void bulkhead_unbind_creds(const struct cred *cred) { }
static inline void bulkhead_free_creds(struct cred *twin) { }
static inline void bulkhead_init_creds(void) { }

#endif

#endif /* _LINUX_BULKHEAD_CRED_H */
