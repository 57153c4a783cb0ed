/* SPDX-License-Identifier: GPL-2.0-only */
/* Where generic code calls into arch/x86/bulkhead. */
#ifndef _LINUX_BULKHEAD_H
#define _LINUX_BULKHEAD_H

#include <linux/types.h>

struct module;
struct page;

#define BULKHEAD_PLACEMENTS	32

/* The search for an address at which a module's relocations form no sequence. */
struct bulkhead_placement {
	unsigned int attempts;
	bool rejected;
	size_t percpu_size;	/* not 0 if the per-CPU area was to blame */
	size_t percpu_align;
	void __percpu *percpu_spacers[BULKHEAD_PLACEMENTS];
};

#ifdef CONFIG_BULKHEAD

void bulkhead_lock_down(void);
bool bulkhead_owns_table(struct page *page);
void bulkhead_free_table(struct page *page);
int bulkhead_seal_module(struct module *mod, const void *elf,
			 struct bulkhead_placement *placement);
bool bulkhead_next_placement(struct bulkhead_placement *placement);

#else

static inline void bulkhead_lock_down(void) { }
static inline bool bulkhead_owns_table(struct page *page) { return false; }
static inline void bulkhead_free_table(struct page *page) { }

static inline int bulkhead_seal_module(struct module *mod, const void *elf,
				       struct bulkhead_placement *placement)
{
	return 0;
}

static inline bool bulkhead_next_placement(struct bulkhead_placement *placement)
{
	return false;
}

#endif

#endif /* _LINUX_BULKHEAD_H */
