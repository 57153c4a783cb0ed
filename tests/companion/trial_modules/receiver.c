// SPDX-License-Identifier: GPL-2.0-only
/* The new owner in a transfer. */
#include "trial.h"

/* Returns where it wrote. */
u64 receiver_take(u64 *page, u64 value)
{
	WRITE_ONCE(*page, value);
	return (u64)page;
}
EXPORT_SYMBOL_GPL(receiver_take);

MODULE_LICENSE("GPL");
