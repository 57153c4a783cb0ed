// SPDX-License-Identifier: GPL-2.0-only
/* Indirect calls of the planted type, into the image and from it. */
#include <linux/module.h>

struct s585;

extern int (*volatile planted_callback)(struct s585 *);
int planted_call(void);

static int own_answer(struct s585 *unused)
{
	return 6;
}

static int __init typed_init(void)
{
	int from_image = planted_callback(NULL);

	planted_callback = own_answer;
	pr_info("planted: the module's calls gave %d and %d\n", from_image, planted_call());
	return 0;
}
module_init(typed_init);

MODULE_DESCRIPTION("Calls through a kCFI type whose hash holds a wrmsr");
MODULE_LICENSE("GPL");
