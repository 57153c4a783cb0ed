// SPDX-License-Identifier: GPL-2.0-only
/* As absolute.c, but the immediate would be in another module, which cannot move this one. */
#include "result.h"

unsigned int exported_page[PAGE_SIZE / sizeof(int)] __aligned(PAGE_SIZE) = {
	[0xf00 / sizeof(int)] = 12345,
};
EXPORT_SYMBOL(exported_page);

/* In data, where any bytes will do. */
static unsigned int *pointer = &exported_page[0xf00 / sizeof(int)];

static unsigned long address(void)
{
	return (unsigned long)READ_ONCE(pointer);
}
RESULT(address, address);

static unsigned long fetch(void)
{
	return *READ_ONCE(pointer);
}
RESULT(result, fetch);
