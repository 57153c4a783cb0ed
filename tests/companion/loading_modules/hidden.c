// SPDX-License-Identifier: GPL-2.0-only
/* A wrmsr inside a constant. */
#include "result.h"

static unsigned int input;
module_param(input, uint, 0600);

static unsigned long hidden_mix(void)
{
	unsigned int value = input;

	asm("xorl $0x7a300f11, %0" : "+r"(value));
	return value;
}
RESULT(result, hidden_mix);
