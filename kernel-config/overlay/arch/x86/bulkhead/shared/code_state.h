/* SPDX-License-Identifier: GPL-2.0-only */
/* What may become text, and where it may change. As in state.h, only the monitor can write it. */
#ifndef _BULKHEAD_CODE_STATE_H
#define _BULKHEAD_CODE_STATE_H

#include "state.h"

#define RSA_WORDS		64
#define LONGEST_SIGNATURE	(RSA_WORDS * sizeof(u64))
#define MAX_SIGNERS		32
#define MAX_SITES		(1 << (32 - PAGE_SHIFT))
#define TRAMPOLINE_SIZE		8	/* of a static call */

/* An RSA key with the exponent 65537. The lowest word comes first. */
struct signer {
	u64 modulus[RSA_WORDS];
	unsigned int words;
};

/* Each frame of text has a list of these. Site 0 ends a list. */
struct patch_site {
	u32 offset : PAGE_SHIFT, next : 32 - PAGE_SHIFT;
	u32 target;		/* the low half of where a static key jumps; 0 for a static call */
};

extern bool bulkhead_takes_any_module, bulkhead_jit_is_shut;
extern unsigned int bulkhead_nr_signers;
extern struct signer bulkhead_signers[MAX_SIGNERS];
extern unsigned int bulkhead_sites_used, bulkhead_free_site;
extern struct patch_site *bulkhead_sites;

static inline unsigned int first_site(unsigned long pfn)
{
	return bulkhead_frames[pfn] >> FRAME_OWNER_SHIFT;
}

static inline void set_first_site(unsigned long pfn, u64 site)
{
	WRITE_ONCE(bulkhead_frames[pfn], (u32)bulkhead_frames[pfn] | site << FRAME_OWNER_SHIFT);
}

/* @address is in FRAME_TEXT. Returns false if there is no room. */
static inline bool add_site(unsigned long address, u32 target)
{
	unsigned long pfn = entry_pfn(*kernel_leaf(address));
	unsigned int site = bulkhead_free_site;

	if (!site)
		return false;
	bulkhead_free_site = bulkhead_sites[site].next;
	bulkhead_sites[site] = (struct patch_site){ address % PAGE_SIZE, first_site(pfn), target };
	set_first_site(pfn, site);
	bulkhead_sites_used++;
	return true;
}

#endif /* _BULKHEAD_CODE_STATE_H */
