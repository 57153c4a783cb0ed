/* SPDX-License-Identifier: GPL-2.0-only */
#include <linux/module.h>

static int call_and_show(char *text, const struct kernel_param *parameter)
{
	unsigned long (*function)(void) = parameter->arg;

	return sprintf(text, "%lu\n", function());
}

static const struct kernel_param_ops result_ops = { .get = call_and_show };

/* Reading the parameter @name calls @function. */
#define RESULT(name, function)	module_param_cb(name, &result_ops, function, 0400)

MODULE_LICENSE("GPL");
