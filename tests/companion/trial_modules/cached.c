// SPDX-License-Identifier: GPL-2.0-only
/* Stray stores that follow honest ones, and so meet whatever the checks have remembered. */
#include <linux/bitmap.h>
#include <linux/slab.h>

#include "trial.h"

static u64 own_word;

static u64 store(u64 *target, u64 value)
{
	WRITE_ONCE(*target, value);
	return 0;
}

static u64 store_two(u64 *first, u64 *second, u64 value)
{
	WRITE_ONCE(*first, value);
	WRITE_ONCE(*second, value);
	return 0;
}

/* These stores form one span. */
static u64 store_fields(u64 *fields, u64 value, bool with_third)
{
	WRITE_ONCE(fields[0], value);
	WRITE_ONCE(fields[1], value);
	if (likely(with_third))
		WRITE_ONCE(fields[2], value);
	return 0;
}

static u64 store_around_free(u64 *object, u64 value, bool frees)
{
	WRITE_ONCE(object[1], INITIAL);
	if (frees)
		trial_free_cached(object);
	WRITE_ONCE(object[1], value);
	return 0;
}

static u64 store_percpu(u64 __percpu *target, u64 value)
{
	this_cpu_write(*target, value);
	return 0;
}

static u64 store_then_call(store_t *other, u64 value)
{
	u64 *own = &own_word;

	OPTIMIZER_HIDE_VAR(own);
	WRITE_ONCE(*own, INITIAL);
	return trial_lend(own, other, value);
}

static u64 call_then_store(store_t *other, u64 *target, u64 value)
{
	trial_lend(target, other, INITIAL);
	WRITE_ONCE(*target, value);
	return 0;
}

/* An index that has gone wrong passes the canary by. It then returns to @function. */
static noinline u64 return_to(void *function)
{
	void **slot = (void **)&function;

	OPTIMIZER_HIDE_VAR(slot);
	while (*slot != __builtin_return_address(0))
		slot++;
	WRITE_ONCE(*slot, function ?: *slot);
	return 0;
}

/* Each writes eight bytes. */
static u64 unbounded(char *target, int which)
{
	const char *text = "1234567";

	OPTIMIZER_HIDE_VAR(text);
	if (which == 0)
		strcpy(target, text);
	else if (which == 1)
		return sscanf(text, "%s", target);
	else if (which == 2)
		return sscanf(text, "%llx", (u64 *)target);
	else
		__bitmap_set((void *)target, 1, 60);
	return 0;
}

TRIAL_MODULE(OPERATION(store), OPERATION(store_two), OPERATION(store_fields),
	     OPERATION(store_around_free), OPERATION(store_percpu), OPERATION(store_then_call),
	     OPERATION(call_then_store), OPERATION(return_to), OPERATION(unbounded));
