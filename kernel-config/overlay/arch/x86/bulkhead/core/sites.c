// SPDX-License-Identifier: GPL-2.0-only
/* Listing the kernel's own patch sites for the monitor, which adds those of modules itself. */
#include <linux/jump_label.h>
#include <linux/kallsyms.h>
#include <linux/moduleparam.h>
#include <linux/sizes.h>
#include <linux/static_call.h>
#include <linux/vmalloc.h>
#include <asm/sections.h>

#include "core.h"
#include "veneers.h"

#undef MODULE_PARAM_PREFIX
#define MODULE_PARAM_PREFIX "bulkhead."

static unsigned int module_sites __ro_after_init = SZ_128K;
module_param(module_sites, uint, 0);

static unsigned int nr_sites;

bool bulkhead_allocate_sites(void)
{
	unsigned int site;

	nr_sites = min_t(u64, MAX_SITES, 1ULL + module_sites + NR_VENEERS +
			 (__stop___jump_table - __start___jump_table) +
			 (__stop_static_call_sites - __start_static_call_sites) +
			 (__static_call_text_end - __static_call_text_start) / TRAMPOLINE_SIZE);
	bulkhead_sites = vcalloc(nr_sites, sizeof(*bulkhead_sites));
	if (!bulkhead_sites)
		return false;
	for (site = 1; site < nr_sites; site++)
		bulkhead_sites[site].next = site - 1;
	bulkhead_free_site = nr_sites - 1;
	return true;
}

static void list(const void *site, unsigned long target)
{
	unsigned long address = (unsigned long)site;

	if (is_kernel_text(address) && type_at(address) == FRAME_TEXT)
		WARN_ON_ONCE(!add_site(address, target));
}

/* Text has its type by now. */
void bulkhead_list_kernel_sites(void)
{
	const struct static_call_site *call;
	const struct jump_entry *key;
	const char *trampoline;
	unsigned int slot;

	bulkhead_set_type(bulkhead_sites, nr_sites * sizeof(*bulkhead_sites), FRAME_MONITOR);
	for (key = __start___jump_table; key < __stop___jump_table; key++)
		list((void *)jump_entry_code(key), jump_entry_target(key));
	for (call = __start_static_call_sites; call < __stop_static_call_sites; call++)
		list(offset_to_ptr(&call->addr), 0);
	for (trampoline = PTR_ALIGN(&__static_call_text_start[0], 4);
	     trampoline < __static_call_text_end; trampoline += TRAMPOLINE_SIZE)
		list(trampoline, 0);
	for (slot = 0; slot < NR_VENEERS; slot++)
		list(bulkhead_veneers[slot], 0);
}
