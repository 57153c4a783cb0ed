// SPDX-License-Identifier: GPL-2.0-only
/* An immediate address that ends in 0xf00. On a page at 0x..300000 it spells 0f 30. */
#include "result.h"

static unsigned int page[PAGE_SIZE / sizeof(int)] __aligned(PAGE_SIZE) = {
	[0xf00 / sizeof(int)] = 12345,
};

static unsigned long address(void)
{
	unsigned long value;

	asm("movq %1, %0" : "=r"(value) : "i"(&page[0xf00 / sizeof(int)]));
	return value;
}
RESULT(address, address);

static unsigned long fetch(void)
{
	return *(unsigned int *)address();
}
RESULT(result, fetch);
