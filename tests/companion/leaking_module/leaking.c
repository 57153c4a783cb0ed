// SPDX-License-Identifier: GPL-2.0-only
/* Leaks page tables as it loads, for the leak check to find. */
#include <linux/module.h>
#include <linux/sched/mm.h>

/* Keep the tables of the process that loads us, which stay linked. */
static bool address_space;
module_param(address_space, bool, 0);

/* The address of pte_alloc_one_kernel(), which is not exported. Its table is linked nowhere. */
static unsigned long allocator;
module_param(allocator, ulong, 0);

static int __init leaking_init(void)
{
	pte_t *(*allocate)(struct mm_struct *) = (void *)allocator;

	if (address_space)
		mmget(current->mm);
	return allocate && !allocate(NULL) ? -ENOMEM : 0;
}
module_init(leaking_init);

static void __exit leaking_exit(void)
{
}
module_exit(leaking_exit);

MODULE_LICENSE("GPL");
