/* SPDX-License-Identifier: GPL-2.0-only */
/* Stack n is the upper half of slot n, and the lower half its guard. There is no stack 0. */
#ifndef _BULKHEAD_STACK_AREA_H
#define _BULKHEAD_STACK_AREA_H

#include <asm/page_types.h>

#define NR_STACKS		8192
#define STACK_SLOT_SIZE		(4 * PAGE_SIZE)
#define STACK_PAGES		2
#define STACK_AREA_SIZE		(NR_STACKS * STACK_SLOT_SIZE)

#endif /* _BULKHEAD_STACK_AREA_H */
