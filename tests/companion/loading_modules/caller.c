// SPDX-License-Identifier: GPL-2.0-only
/*
 * Calls to another module from every offset modulo 64 KiB: their size is odd.
 * Wherever the two modules are, one displacement starts with 0f 30.
 */
#include <linux/linkage.h>

#include "result.h"

extern unsigned long callee_calls;
void call_from_everywhere(void);

asm(".pushsection .text\n"
    ".type call_from_everywhere, @function\n"
    "call_from_everywhere:\n"
    ".rept 0x10000\n"
    "	call callee_count\n"
    ".endr\n"
    ASM_RET
    ".size call_from_everywhere, . - call_from_everywhere\n"
    ".popsection");

static unsigned long count_calls(void)
{
	callee_calls = 0;
	call_from_everywhere();
	return callee_calls;
}
RESULT(result, count_calls);
