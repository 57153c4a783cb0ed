// SPDX-License-Identifier: GPL-2.0-only
/* A compartment that frees only one of its objects. One of the others fills a page. */
#include <linux/module.h>
#include <linux/slab.h>

static unsigned long forgotten[2];
module_param_array(forgotten, ulong, NULL, 0400);

static void *remembered;

static int __init allocate(void)
{
	forgotten[0] = (unsigned long)kmalloc(PAGE_SIZE, GFP_KERNEL);
	forgotten[1] = (unsigned long)kmalloc(8, GFP_KERNEL);
	remembered = kmalloc(512, GFP_KERNEL);
	return 0;
}
module_init(allocate);

static void __exit release(void)
{
	kfree(remembered);
}
module_exit(release);

MODULE_LICENSE("GPL");
