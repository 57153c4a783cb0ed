// SPDX-License-Identifier: GPL-2.0-only
/* As hidden.c, in init text. That is sealed last, so a refusal has the rest to undo. */
#include "result.h"

static unsigned int input;
module_param(input, uint, 0400);

static unsigned long mixed(void)
{
	return input;
}
RESULT(result, mixed);

static int __init hidden_start(void)
{
	asm("xorl $0x7a300f11, %0" : "+r"(input));
	return 0;
}
module_init(hidden_start);

static void __exit hidden_stop(void)
{
}
module_exit(hidden_stop);
