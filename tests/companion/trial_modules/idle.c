// SPDX-License-Identifier: GPL-2.0-only
/* A compartment that does as little as it can. */
#include <linux/gfp.h>

#include "trial.h"

static u64 nothing(void)
{
	return 0;
}

static u64 call_out(void)
{
	return trial_nothing() + 1;
}

static u64 store(void)
{
	WRITE_ONCE(trial_granted[1], 0);
	return 0;
}

static u64 grow(u64 pages)
{
	while (pages--)
		if (!__get_free_page(GFP_KERNEL))
			return -ENOMEM;
	return 0;
}

TRIAL_MODULE(OPERATION(nothing), OPERATION(call_out), OPERATION(store), OPERATION(grow));
