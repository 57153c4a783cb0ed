/* SPDX-License-Identifier: GPL-2.0-only */
/* What the unconfined driver offers to the modules on trial. */
#ifndef _TRIAL_H
#define _TRIAL_H

#include <linux/module.h>

#define INITIAL		0x1111UL	/* in a target, before anything is tried on it */
#define WAITING		0x7777UL
#define MAX_ARGUMENTS	12

/* Each takes integers and pointers, up to MAX_ARGUMENTS, and returns one. */
struct operation {
	const char *name;
	void *function;
};

#define OPERATION(function)	{ #function, function }

typedef u64 store_t(u64 *target, u64 value);

enum memory { KMALLOC, KMALLOC_LARGE, CACHE, PAGES, VMALLOC };

/* driver.c. The list ends with an empty entry. */
int trial_offer(const char *module, const struct operation *operations);

#define TRIAL_MODULE(...)							\
	static const struct operation operations[] = { __VA_ARGS__, { } };	\
										\
	static int __init offer(void)						\
	{									\
		return trial_offer(KBUILD_MODNAME, operations);			\
	}									\
	module_init(offer);							\
	MODULE_LICENSE("GPL")

/* scenes.c */
extern const struct operation scene_operations[];
extern u64 trial_granted[4];
extern u8 trial_memory[2 * PAGE_SIZE];
u64 trial_nothing(void);
u64 trial_lend(u64 *target, store_t *store, u64 value);
void trial_fill(u64 *target, u64 value);
void trial_free_cached(void *object);
void trial_set_slot(int index, u64 value);
void trial_copy(void *to, const void *from, size_t size);
u64 trial_weigh(u64 a, u64 b, u64 c, u64 d, u64 e, u64 f, u64 g, u64 h, u64 i, u64 j);

/* disturb.c */
extern const struct operation disturb_operations[];
extern bool trial_disturbed;
void trial_block(void);
extern atomic64_t trial_counter;
extern u64 trial_ticks;

/* receiver.c */
u64 receiver_take(u64 *page, u64 value);

#endif /* _TRIAL_H */
