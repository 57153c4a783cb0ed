// SPDX-License-Identifier: GPL-2.0-only
/* What caller.c calls. */
#include <linux/module.h>

unsigned long callee_calls;
EXPORT_SYMBOL(callee_calls);

void callee_count(void)
{
	callee_calls++;
}
EXPORT_SYMBOL(callee_count);

MODULE_LICENSE("GPL");
