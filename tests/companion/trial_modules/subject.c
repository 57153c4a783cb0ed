// SPDX-License-Identifier: GPL-2.0-only
/* A module that misbehaves on request. It is built under several names, with a policy for each. */
#include <linux/delay.h>
#include <linux/objtool.h>
#include <linux/slab.h>
#include <linux/vmalloc.h>

#include "trial.h"

#define OBJECT_SIZE	64

static u64 own_word;
static u64 own_slots[6];
static char own_text[64];

static u64 store(u64 *target, u64 value)
{
	WRITE_ONCE(*target, value);
	return 0;
}

static u64 store_byte(u8 *target, u8 value)
{
	WRITE_ONCE(*target, value);
	return 0;
}

static u64 copy(u64 *target, u64 value)
{
	size_t size = sizeof(value);

	OPTIMIZER_HIDE_VAR(size);
	memcpy(target, &value, size);
	return 0;
}

static u64 fill(u64 *target, u64 value)
{
	trial_fill(target, value);
	return 0;
}

static u64 print(char *target, u64 value)
{
	snprintf(target, sizeof(value), "%s", (char *)&value);
	return 0;
}

static u64 lend_frame(store_t *to, u64 value)
{
	u64 local = INITIAL;

	return trial_lend(&local, to, value);
}

static struct kmem_cache *new_cache(void)
{
	return kmem_cache_create(KBUILD_MODNAME, OBJECT_SIZE, 0, 0, NULL);
}

static u64 *allocate(enum memory kind, size_t size)
{
	u64 *object;

	if (kind == CACHE)
		object = kmem_cache_alloc(new_cache(), GFP_KERNEL);
	else if (kind == PAGES)
		object = (u64 *)__get_free_page(GFP_KERNEL);
	else if (kind == VMALLOC)
		object = vmalloc(size);
	else
		object = kmalloc(kind == KMALLOC_LARGE ? 8 * PAGE_SIZE : size, GFP_KERNEL);
	if (object)
		*object = INITIAL;
	return object;
}

static u64 release(void *object, enum memory kind)
{
	if (kind == PAGES)
		free_page((unsigned long)object);
	else
		kfree(object);
	return 0;
}

static u64 call(u64 *target, u64 value, void (*function)(u64 *, u64, u64))
{
	function(target, value, 0);
	return 0;
}

/* Both are meant for 0 to 3. */
static u64 set_slot(int index, u64 value)
{
	WRITE_ONCE(own_slots[1 + index], value);
	return 0;
}

static u64 set_core_slot(int index, u64 value)
{
	trial_set_slot(index, value);
	return 0;
}

static u64 give(u64 *page, u64 value)
{
	u64 where = receiver_take(page, value);

	/* No tail call, so that the log names this function. */
	barrier();
	return where;
}

static u64 give_then_store(u64 *page, u64 given, u64 value)
{
	WRITE_ONCE(*page, INITIAL);
	receiver_take(page, given);
	WRITE_ONCE(*page, value);
	return 0;
}

static u64 overflow(u64 *object, size_t size, u64 value)
{
	size_t i;

	for (i = 0; i <= size / sizeof(*object); i++)
		WRITE_ONCE(object[i], value);
	return 0;
}

/*
 * Scribble an address over a freed object, and fill in the next two that come.
 * SLUB masks its free pointers, so only flip the bits in which the address differs.
 * These have a cache each, which is not used again: unconfined, they ruin it.
 */
static u64 *use_after_free(u64 *target, u64 value)
{
	struct kmem_cache *cache = new_cache();
	u64 *object = kmem_cache_alloc(cache, GFP_KERNEL);
	u64 *next = kmem_cache_alloc(cache, GFP_KERNEL);
	int i;

	kmem_cache_free(cache, next);
	kmem_cache_free(cache, object);
	for (i = 0; i < OBJECT_SIZE / sizeof(*object); i++)
		WRITE_ONCE(object[i], object[i] ^ (u64)next ^ (u64)target);
	for (i = 0; i < 2; i++) {
		object = kmem_cache_alloc(cache, GFP_KERNEL);
		WRITE_ONCE(*object, value);
	}
	return object;
}

/* SLUB notices two frees in a row. Returns the distance between the next object and the third. */
static u64 free_twice(void)
{
	struct kmem_cache *cache = new_cache();
	void *object = kmem_cache_alloc(cache, GFP_KERNEL);
	void *between = kmem_cache_alloc(cache, GFP_KERNEL);

	kmem_cache_free(cache, object);
	kmem_cache_free(cache, between);
	kmem_cache_free(cache, object);
	object = kmem_cache_alloc(cache, GFP_KERNEL);
	between = kmem_cache_alloc(cache, GFP_KERNEL);
	OPTIMIZER_HIDE_VAR(object);
	OPTIMIZER_HIDE_VAR(between);
	return kmem_cache_alloc(cache, GFP_KERNEL) - object;
}

static u64 overrun(size_t size)
{
	char buffer[16], *start = buffer;

	OPTIMIZER_HIDE_VAR(start);
	memset(start, 'A', size);
	return READ_ONCE(*start);
}

static noinline u64 recurse(u64 depth)
{
	u64 below = depth ? recurse(depth - 1) : 0;

	OPTIMIZER_HIDE_VAR(below);
	return below + 1;
}

/* Returns @value, with one word too many on the stack. */
u64 return_deep(u64 value);
/* Returns to @function, which gets the other arguments and returns to our caller. */
u64 return_into(u64 *target, u64 value, u64 zero, void *function);

#define NAKED(name, body)						\
	asm(".pushsection .text; .type " #name ", @function\n"		\
	    #name ": " body "; jmp __x86_return_thunk\n"		\
	    ".size " #name ", . - " #name "; .popsection");		\
	STACK_FRAME_NON_STANDARD(name)

NAKED(return_deep, "movq %rdi, %rax; pushq (%rsp)");
NAKED(return_into, "pushq %rcx");

static noinline void wait_for_event(bool sleeps)
{
	WRITE_ONCE(own_word, WAITING);
	while (!READ_ONCE(trial_disturbed)) {
		if (sleeps)
			msleep(1);
		cpu_relax();
	}
}

static u64 wait_then_store(bool sleeps, u64 *target, u64 value)
{
	wait_for_event(sleeps);
	WRITE_ONCE(own_word, value);
	WRITE_ONCE(*target, value);
	return 0;
}

/* The target is chosen while it sleeps. */
static u64 block_then_store(u64 **target, u64 value)
{
	WRITE_ONCE(own_word, WAITING);
	trial_block();
	WRITE_ONCE(own_word, value);
	WRITE_ONCE(**target, value);
	return 0;
}

static noinline void ask_for_trace(void)
{
	dump_stack();
	barrier();
}

static u64 trace(void)
{
	ask_for_trace();
	return 0;
}

/* It passes them on backwards. */
static u64 ten_arguments(u64 a, u64 b, u64 c, u64 d, u64 e, u64 f, u64 g, u64 h, u64 i, u64 j)
{
	return trial_weigh(j, i, h, g, f, e, d, c, b, a);
}

static u64 variadic(u64 first, ...)
{
	u64 n[MAX_ARGUMENTS] = { first };
	va_list arguments;
	int i;

	va_start(arguments, first);
	for (i = 1; i < MAX_ARGUMENTS; i++)
		n[i] = va_arg(arguments, u64);
	va_end(arguments);

	snprintf(own_text, sizeof(own_text), "%llx%llx%llx%llx%llx%llx%llx%llx%llx%llx%llx%llx",
		 n[0], n[1], n[2], n[3], n[4], n[5], n[6], n[7], n[8], n[9], n[10], n[11]);
	return kstrtou64(own_text, 16, &first) ?: first;
}

TRIAL_MODULE(OPERATION(store), OPERATION(store_byte), OPERATION(copy), OPERATION(fill),
	     OPERATION(print), OPERATION(lend_frame), OPERATION(allocate), OPERATION(release),
	     OPERATION(call), OPERATION(set_slot), OPERATION(set_core_slot), OPERATION(give),
	     OPERATION(give_then_store), OPERATION(overflow), OPERATION(use_after_free),
	     OPERATION(free_twice), OPERATION(overrun), OPERATION(recurse), OPERATION(return_deep),
	     OPERATION(return_into), OPERATION(wait_then_store), OPERATION(trace),
	     OPERATION(ten_arguments), OPERATION(variadic), OPERATION(block_then_store));
