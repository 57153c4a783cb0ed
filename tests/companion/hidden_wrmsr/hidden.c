// SPDX-License-Identifier: GPL-2.0-only
/* A wrmsr inside an immediate. */
#include <linux/module.h>

int hidden(void)
{
	int value;

	asm("mov $0x300f, %0" : "=r"(value));
	return value;
}
EXPORT_SYMBOL(hidden);

MODULE_LICENSE("GPL");
