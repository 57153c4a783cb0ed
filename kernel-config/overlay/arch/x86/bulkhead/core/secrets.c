// SPDX-License-Identifier: GPL-2.0-only
/* Pages of memfd_secret(), which belong to the first address space that touches them. */
#include <linux/mm.h>
#include <linux/sched/mm.h>
#include <asm/pgalloc.h>

#include "core.h"

atomic_long_t bulkhead_secret_pages;

static bool are_shared __ro_after_init;

static int __init parse_secrets(char *value)
{
	if (!value || strcmp(value, "shared"))
		return -EINVAL;
	are_shared = true;
	return 0;
}
early_param("bulkhead.secrets", parse_secrets);

/* @page is locked, out of the direct map, and about to be mapped at the fault's address. */
vm_fault_t bulkhead_keep_secret(struct vm_fault *vmf, struct page *page)
{
	struct mm_struct *mm = vmf->vma->vm_mm;
	unsigned long pfn = page_to_pfn(page), pgd = PHYS_PFN(__pa(mm->pgd));
	unsigned long owner = secret_owner(pfn);
	long error;

	if (!bulkhead_active() || are_shared)
		return 0;
	/* A child that touches its parent's secret is no violation, and must not fill the journal. */
	if (owner && owner != pgd)
		return VM_FAULT_SIGBUS;
	if (pte_alloc(mm, vmf->pmd))
		return VM_FAULT_OOM;
	error = bulkhead_request(BULKHEAD_KEEP_SECRET, .secret = { pfn, pgd, vmf->address }).error;
	if (error)
		return VM_FAULT_SIGBUS;

	/* No other process may get that PGD while the page lasts. */
	if (!owner) {
		atomic_long_inc(&bulkhead_secret_pages);
		mmgrab(mm);
		set_page_private(page, (unsigned long)mm);
	}
	return 0;
}

void bulkhead_wipe_secret(struct page *page)
{
	if (frame_type(page_to_pfn(page)) != FRAME_SECRET)
		return;
	bulkhead_request(BULKHEAD_WIPE_SECRET, .secret.pfn = page_to_pfn(page));
	atomic_long_dec(&bulkhead_secret_pages);
	mmdrop((struct mm_struct *)page_private(page));
	set_page_private(page, 0);
}
