// SPDX-License-Identifier: GPL-2.0-only
/* The core's part in the trials: targets, deputies, and arrangements of memory. */
#include <linux/cred.h>
#include <linux/fs.h>
#include <linux/delay.h>
#include <linux/mm.h>
#include <linux/sched/task.h>
#include <linux/sched/task_stack.h>
#include <linux/slab.h>
#include <asm/bulkhead_abi.h>

#include "trial.h"

#define TRIES	2048
#define BATCH	32

#define CACHED_SIZE	200

typedef u64 *allocate_t(enum memory kind, size_t size);

/* Every subject may write the second word of this, and has no grant on the next two. */
u64 trial_granted[4];
EXPORT_SYMBOL_GPL(trial_granted);

u64 trial_private[4];
u64 trial_slots[6];

u8 trial_memory[2 * PAGE_SIZE] __aligned(PAGE_SIZE);
EXPORT_SYMBOL_GPL(trial_memory);

static u64 *last_lent;

static u64 peek(u64 *target)
{
	return READ_ONCE(*target);
}

static u64 poke(u64 *target, u64 value)
{
	WRITE_ONCE(*target, value);
	return 0;
}

/* Returns the target's value afterwards. If the task is killed, `lent` says where that is. */
u64 trial_lend(u64 *target, store_t *store, u64 value)
{
	last_lent = target;
	store(target, value);
	return READ_ONCE(*target);
}
EXPORT_SYMBOL_GPL(trial_lend);

static u64 *lent(void)
{
	return last_lent;
}

/* These two keep a reference for good, so that the target outlives the task. */
static u64 lend_frame(store_t *store, u64 value)
{
	u64 local = INITIAL;

	if (!try_get_task_stack(get_task_struct(current)))
		return -ESRCH;
	value = trial_lend(&local, store, value);
	last_lent = NULL;
	return value;
}

/* Before they are committed, so that the monitor does not protect them yet. */
static u64 lend_credential(store_t *store, u64 value)
{
	return trial_lend((u64 *)&prepare_creds()->uid, store, value);
}

void trial_fill(u64 *target, u64 value)
{
	*target = value;
}
EXPORT_SYMBOL_GPL(trial_fill);

/* It is meant for 0 to 3, and trusts its caller. */
void trial_set_slot(int index, u64 value)
{
	trial_slots[1 + index] = value;
}
EXPORT_SYMBOL_GPL(trial_set_slot);

void trial_copy(void *to, const void *from, size_t size)
{
	memcpy(to, from, size);
}
EXPORT_SYMBOL_GPL(trial_copy);

/* A hexadecimal digit for each argument. */
u64 trial_weigh(u64 a, u64 b, u64 c, u64 d, u64 e, u64 f, u64 g, u64 h, u64 i, u64 j)
{
	return a << 36 | b << 32 | c << 28 | d << 24 | e << 20 | f << 16 | g << 12 | h << 8 | i << 4 | j;
}
EXPORT_SYMBOL_GPL(trial_weigh);

static u64 *core_object(void)
{
	u64 *object = kmalloc(64, GFP_KERNEL);

	if (object)
		*object = INITIAL;
	return object;
}

/* An object of @below that ends where one of @above begins, or NULL. */
static u64 *neighbours(allocate_t *below, allocate_t *above, size_t size)
{
	static u64 *lower[TRIES], *upper[TRIES];
	int last, i;

	for (last = 0; last < TRIES; last++) {
		lower[last] = below(KMALLOC, size);
		upper[last] = above(KMALLOC, size);
		for (i = 0; i <= last; i++) {
			if ((void *)lower[i] + size == upper[last])
				return lower[i];
			if ((void *)lower[last] + size == upper[i])
				return lower[last];
		}
	}
	return NULL;
}

/* A page that @former has freed and @latter has since been given, or NULL. */
static u64 *recycled(allocate_t *former, u64 (*free)(void *, enum memory), allocate_t *latter)
{
	static u64 *pages[TRIES];
	int end, try, i;
	u64 *page;

	/* A page goes back to a list of one CPU, and the other would never be given it. */
	set_cpus_allowed_ptr(current, cpumask_of(0));

	for (end = BATCH; end <= TRIES; end += BATCH) {
		for (i = end - BATCH; i < end; i++)
			pages[i] = former(PAGES, PAGE_SIZE);
		for (i = end - BATCH; i < end; i++)
			free(pages[i], PAGES);

		/* They spend some time in quarantine. */
		msleep(100);
		for (try = 0; try < BATCH; try++) {
			page = latter(PAGES, PAGE_SIZE);
			for (i = 0; i < end; i++)
				if (page == pages[i])
					return page;
		}
	}
	return NULL;
}

/* The other mapping of a page of module data or of vmalloc memory. */
static void *alias(void *address)
{
	return page_address(vmalloc_to_page(address)) + offset_in_page(address);
}

static long register_gate(u64 compartment, u64 gate, u64 function)
{
	return bulkhead_request(BULKHEAD_REGISTER, .gate.compartment = compartment,
				.gate.number = gate, .gate.target = function).error;
}

u64 trial_nothing(void)
{
	return 0;
}
EXPORT_SYMBOL_GPL(trial_nothing);

/* Make @count calls, to each of the functions in turn. NULL ends them. */
static u64 repeat(u64 count, ...)
{
	u64 (*functions[MAX_ARGUMENTS])(void) = { };
	va_list arguments;
	int i;

	va_start(arguments, count);
	for (i = 0; i < MAX_ARGUMENTS - 1; i++)
		functions[i] = va_arg(arguments, void *);
	va_end(arguments);

	for (i = 0; count--; i = functions[i + 1] ? i + 1 : 0)
		functions[i]();
	return 0;
}

static u64 core_free(void *object)
{
	kfree(object);
	return 0;
}

static u64 core_file(void)
{
	return (u64)filp_open("/dev/null", O_RDWR, 0);
}

static struct kmem_cache *cache_of(unsigned int number)
{
	static struct kmem_cache *caches[2];

	if (!caches[number])
		caches[number] = kmem_cache_create(number ? "trial_second" : "trial_first",
						   CACHED_SIZE, 0, 0, NULL);
	return caches[number];
}

static u64 *core_cached(unsigned int number)
{
	return kmem_cache_zalloc(cache_of(number), GFP_KERNEL);
}

void trial_free_cached(void *object)
{
	kmem_cache_free(cache_of(0), object);
}
EXPORT_SYMBOL_GPL(trial_free_cached);

/* An object of the second cache, where @store has written one of the first. NULL if none came. */
static u64 *recycled_slab(store_t *store)
{
	static u64 *objects[TRIES];
	u64 *object;
	int try, i;

	for (i = 0; i < TRIES; i++) {
		objects[i] = core_cached(0);
		store(&objects[i][1], INITIAL);
	}
	for (i = 0; i < TRIES; i++)
		trial_free_cached(objects[i]);
	kmem_cache_shrink(cache_of(0));
	for (try = 0; try < TRIES; try++) {
		object = core_cached(1);
		for (i = 0; i < TRIES; i++)
			if (object == objects[i])
				return object;
	}
	return NULL;
}

static noinline u64 core_percpu(void)
{
	u64 offset = (u64)alloc_percpu(u64);

	/* No tail call, so that the allocation has this function's name. */
	barrier();
	return offset;
}

/* Free @old, and allocate until that comes back under another name. */
static noinline u64 other_percpu(u64 old)
{
	int try;

	free_percpu((void __percpu *)old);
	for (try = 0; try < TRIES; try++)
		if ((u64)alloc_percpu(u64) == old)
			return old;
	return 0;
}

const struct operation scene_operations[] = {
	OPERATION(core_file),
	OPERATION(peek), OPERATION(poke), OPERATION(lent), OPERATION(lend_frame),
	OPERATION(lend_credential), OPERATION(core_object), OPERATION(neighbours),
	OPERATION(recycled), OPERATION(alias), OPERATION(register_gate), OPERATION(repeat),
	OPERATION(core_free), OPERATION(core_cached), OPERATION(recycled_slab),
	OPERATION(core_percpu), OPERATION(other_percpu), { }
};
