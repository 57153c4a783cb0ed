// SPDX-License-Identifier: GPL-2.0-only
/*
 * Sealing credentials and binding them to tasks; see linux/bulkhead_cred.h.
 *
 * Threads do not share a sealed copy, since it has one owner. Open files do, and
 * keep it after it has been unbound. So every copy lasts as long as its twin, and an
 * override takes one that is unbound before it takes a new slot.
 */
#include <linux/cred.h>
#include <linux/init_task.h>
#include <linux/mm.h>
#include <linux/sched/signal.h>
#include <linux/sched/task.h>
#include <linux/slab.h>
#include <linux/vmalloc.h>

#include "core.h"

#define SEALED_CRED_SIZE 256
#define AREA_SIZE	(MODULES_END - SEALED_CREDS_START - PAGE_SIZE)	/* less a guard page */
#define MAX_SLOTS	(AREA_SIZE / SEALED_CRED_SIZE)
#define SLOTS_PER_PAGE	(PAGE_SIZE / SEALED_CRED_SIZE)

/*
 * prepare_creds() can sleep and fail, so it keeps this many slots free for callers that
 * cannot fail. Those that can sleep leave half of them to those that cannot.
 */
#define RESERVE		(64 + 8 * num_online_cpus())

static DEFINE_MUTEX(growth_mutex);
static DEFINE_RAW_SPINLOCK(slot_lock);
static unsigned long *used_slots;
static unsigned long nr_slots;
/* The labels of the security modules follow a sealed copy in its slot. */
static size_t label_size __ro_after_init;
unsigned long bulkhead_sealed_creds;

static struct cred *slot_address(unsigned long slot)
{
	return (void *)SEALED_CREDS_START + slot * SEALED_CRED_SIZE;
}

static bool is_sealed(const struct cred *cred)
{
	return (unsigned long)cred >= SEALED_CREDS_START;
}

static bool add_page(void)
{
	unsigned long address = (unsigned long)slot_address(nr_slots), flags;
	struct page *page;
	long error = 0;

	if (nr_slots == MAX_SLOTS || bulkhead_make_kernel_tables(address, PAGE_SIZE))
		return false;
	page = alloc_page(GFP_KERNEL | __GFP_ZERO);
	if (!page)
		return false;

	/* Lock-down protects the pages that it finds mapped, so it must not run halfway through. */
	local_irq_save(flags);
	set_pte(virt_to_kpte(address), mk_pte(page, PAGE_KERNEL));
	if (bulkhead_seals_identity())
		error = bulkhead_request(BULKHEAD_SEAL_RECORD, .record.address = address).error;
	/* A driver has left the page mapped for its device, so it is best kept out of use. */
	if (error)
		pte_clear(&init_mm, address, virt_to_kpte(address));
	local_irq_restore(flags);

	if (bulkhead_active())
		bulkhead_flush_all();
	if (error)
		return false;
	/* Pairs with take_slot(), and with find_own_creds(). */
	smp_store_release(&nr_slots, nr_slots + SLOTS_PER_PAGE);
	return true;
}

static bool is_short_of_slots(void)
{
	return READ_ONCE(nr_slots) - READ_ONCE(bulkhead_sealed_creds) <= RESERVE;
}

bool bulkhead_reserve_creds(void)
{
	bool has_memory = true;

	if (!used_slots || !is_short_of_slots())
		return true;
	mutex_lock(&growth_mutex);
	while (has_memory && is_short_of_slots())
		has_memory = add_page();
	mutex_unlock(&growth_mutex);
	return has_memory;
}

static void refill(struct work_struct *work)
{
	bulkhead_reserve_creds();
}

static DECLARE_WORK(refill_work, refill);

/* Returns NULL unless more than @spare slots are free. The caller holds slot_lock. */
static struct cred *take_slot(unsigned long spare)
{
	/* Pairs with add_page(). */
	unsigned long slot, limit = smp_load_acquire(&nr_slots);

	if (limit - bulkhead_sealed_creds <= spare)
		return NULL;
	slot = find_first_zero_bit(used_slots, limit);
	__set_bit(slot, used_slots);
	bulkhead_sealed_creds++;
	return slot_address(slot);
}

/* A sealed copy of @cred that belongs to @owner, or NULL. It shares the count of @cred. */
static const struct cred *seal(const struct cred *cred, struct task_struct *owner,
			       bool is_override, unsigned long spare)
{
	struct cred *twin = counted_creds(cred), *sealed, *older, *draft;
	long error;

	guard(raw_spinlock_irqsave)(&slot_lock);
	sealed = twin->binding.sealed;
	while (sealed && READ_ONCE(sealed->binding.owner))
		sealed = sealed->binding.sealed;
	older = (sealed ?: twin)->binding.sealed;
	if (!sealed) {
		sealed = take_slot(spare);
		if (!sealed)
			return NULL;
		twin->binding.sealed = sealed;
	}

	/* A stray store to the bitmap must not make a task's own slot pass for a free one. */
	BUG_ON(sealed->binding.owner);
	draft = bulkhead_seals_identity() ? bulkhead_message() : sealed;
	*draft = *cred;
	draft->binding = (struct cred_binding){ twin, owner, older, is_override };
#ifdef CONFIG_SECURITY
	if (label_size) {
		memcpy(draft + 1, cred->security, label_size);
		draft->security = sealed + 1;
	}
#endif
	if (draft != sealed) {
		error = bulkhead_request(BULKHEAD_WRITE_RECORD, .record.address = (u64)sealed,
					 .record.words = SEALED_CRED_SIZE / sizeof(u64)).error;
		BUG_ON(error);
	}
	return sealed;
}

static const struct cred *seal_or_wait(const struct cred *cred, bool is_override)
{
	const struct cred *sealed;

	while (!(sealed = seal(cred, current, is_override, RESERVE / 2)))
		if (!bulkhead_reserve_creds())
			schedule_timeout_uninterruptible(HZ / 50);
	return sealed;
}

/*
 * Exchange a reference to @cred for a twin that nobody else holds, so that no list of
 * copies grows with the number of tasks. Without memory, @cred will do.
 */
static const struct cred *own_twin(const struct cred *cred)
{
	const struct cred *twin = NULL;

	if (is_sealed(cred) || atomic_long_read(&cred->usage) != 1)
		twin = duplicate_creds(cred);
	if (twin)
		put_cred(cred);
	return twin ?: cred;
}

const struct cred *bulkhead_bind_child(struct task_struct *child, const struct cred *cred)
{
	const struct cred *sealed = NULL;

	cred = own_twin(cred);
	if (bulkhead_reserve_creds())
		sealed = seal(cred, child, false, RESERVE / 2);
	if (!sealed)
		put_cred(cred);
	return sealed;
}

/* commit_creds() has no way to fail. */
const struct cred *bulkhead_bind_commit(const struct cred *cred)
{
	return seal_or_wait(own_twin(cred), false);
}

/*
 * Nor has override_creds(), and it may not be able to sleep either. If such callers have
 * used up their reserve, the task keeps its credentials and never returns to user space.
 */
const struct cred *bulkhead_bind_override(const struct cred *cred)
{
	const struct cred *sealed;

	if (bulkhead_may_sleep(arch_local_save_flags()))
		return seal_or_wait(cred, true);

	if (is_short_of_slots())
		schedule_work(&refill_work);
	sealed = seal(cred, current, true, 0);
	if (sealed)
		return sealed;

	pr_err_ratelimited("killing %s[%d]: no memory for its credentials\n", current->comm,
			   task_pid_nr(current));
	send_sig(SIGKILL, current, true);
	put_cred(cred);
	return get_current_cred();
}

/* Without this, a stray store could give a task back the credentials that it had before. */
void bulkhead_unbind_creds(const struct cred *cred)
{
	unsigned long flags;

	if (!is_sealed(cred) || !cred->binding.owner)
		return;

	local_irq_save(flags);
	if (bulkhead_seals_identity()) {
		*(void **)bulkhead_message() = NULL;
		bulkhead_request(BULKHEAD_WRITE_RECORD, .record = { (u64)&cred->binding.owner, 1 });
	} else {
		((struct cred *)cred)->binding.owner = NULL;
	}
	local_irq_restore(flags);
}

void bulkhead_free_creds(struct cred *twin)
{
	struct cred *sealed, *older;

	for (sealed = twin->binding.sealed; sealed; sealed = older) {
		older = sealed->binding.sealed;
		bulkhead_unbind_creds(sealed);

		guard(raw_spinlock_irqsave)(&slot_lock);
		__clear_bit(((unsigned long)sealed - SEALED_CREDS_START) / SEALED_CRED_SIZE,
			    used_slots);
		bulkhead_sealed_creds--;
	}
}

static const struct cred *find_own_creds(const struct task_struct *task)
{
	/* Pairs with add_page(). */
	unsigned long slot, limit = smp_load_acquire(&nr_slots);

	for (slot = 0; slot < limit; slot++)
		if (slot_address(slot)->binding.owner == task &&
		    !slot_address(slot)->binding.is_override)
			return slot_address(slot);
	return NULL;
}

/*
 * Point @task to its own credentials again, and return those. This can run in any
 * context and under any lock, so it kills nobody.
 */
const struct cred *bulkhead_repair_creds(const struct task_struct *task, const struct cred *cred,
					 bool is_real)
{
	const struct cred **pointer = (void *)(is_real ? &task->real_cred : &task->cred);
	const struct cred *own;

	if (!bulkhead_seals_identity())
		return cred;

	/*
	 * The task may just have changed its credentials. It sets the pointer before
	 * it unbinds the old ones.
	 */
	smp_rmb();
	own = READ_ONCE(*pointer);
	if (own != cred)
		return own ? bound_creds(task, own, is_real) : cred;

	bulkhead_report(BULKHEAD_BAD_CREDENTIALS, (u64)pointer, (u64)cred, _RET_IP_);
	own = find_own_creds(task);
	if (!own)
		panic(pr_fmt("%s[%d] has no credentials of its own"), task->comm, task->pid);
	/* If this ends an override, revert_creds() will drop a reference. */
	WRITE_ONCE(*pointer, get_cred(own));
	return own;
}
EXPORT_SYMBOL(bulkhead_repair_creds);

void bulkhead_set_cred_types(void)
{
	if (!weakened(BULKHEAD_WEAK_CREDENTIALS))
		bulkhead_set_type(slot_address(0), AREA_SIZE, FRAME_RECORD);
}

/* Called after the security modules have filled in init_cred, and before the first fork. */
void __init bulkhead_init_creds(void)
{
	const struct cred *cred;

	BUILD_BUG_ON(sizeof(struct cred) > SEALED_CRED_SIZE);
	BUILD_BUG_ON(SEALED_CREDS_START + SZ_128M != MODULES_END);

#ifdef CONFIG_SECURITY
	label_size = ksize(init_cred.security);
#endif
	if (sizeof(struct cred) + label_size > SEALED_CRED_SIZE) {
		pr_warn("the labels of these security modules are too large to be sealed\n");
		label_size = 0;
	}

	used_slots = vzalloc(BITS_TO_LONGS(MAX_SLOTS) * sizeof(long));
	if (!used_slots || !__get_vm_area_caller(AREA_SIZE, VM_MAP, SEALED_CREDS_START, MODULES_END,
						 bulkhead_init_creds))
		panic(pr_fmt("no room for credentials"));

	cred = bulkhead_bind_commit(get_cred(&init_cred));
	RCU_INIT_POINTER(init_task.real_cred, cred);
	RCU_INIT_POINTER(init_task.cred, get_cred(cred));
}
