// SPDX-License-Identifier: GPL-2.0-only
/* Handing executable memory to the monitor, and taking the pages back. */
#include <linux/memory.h>
#include <linux/vmalloc.h>
#include <asm/tlbflush.h>

#include "../compartments/compartments.h"

u64 bulkhead_module_text_pages, bulkhead_jit_pages;

static unsigned long protected_pages(unsigned long start)
{
	unsigned long pages = 0;

	while (is_text(type_at(start + pages * PAGE_SIZE)) ||
	       type_at(start + pages * PAGE_SIZE) == FRAME_FROZEN)
		pages++;
	return pages;
}

/* @flag is the third word of the request. */
static long in_steps(enum bulkhead_request request, const void *text, unsigned long pages, bool flag)
{
	unsigned long start = (unsigned long)text, step;
	long error = 0;

	for (; pages && !error; pages -= step, start += step * PAGE_SIZE) {
		step = min(pages, BULKHEAD_TEXT_STEP);
		error = bulkhead_request(request, .words = { start, step, flag }).error;
		cond_resched();
	}
	return error;
}

/* The pages are wiped, and writable again. The caller holds bulkhead_flush_mutex. */
static void release(const void *text)
{
	unsigned long pages = protected_pages((unsigned long)text);

	if (!pages)
		return;
	if (is_text(type_at((unsigned long)text))) {
		in_steps(BULKHEAD_FREEZE, text, pages, false);
		bulkhead_flush_all();
	}
	in_steps(BULKHEAD_RELEASE, text, pages, false);
	flush_tlb_all();
}

int bulkhead_seal_jit_text(void *text, size_t size)
{
	long error;

	guard(mutex)(&bulkhead_flush_mutex);
	error = in_steps(BULKHEAD_FREEZE, text, PFN_UP(size), false);
	bulkhead_flush_all();
	if (!error)
		error = in_steps(BULKHEAD_SEAL, text, PFN_UP(size), true);
	if (error)
		release(text);
	else
		bulkhead_jit_pages += PFN_UP(size);
	return error;
}

/* An RSA signature is the last thing in its PKCS #7 message, which ends at @end. */
static long take_admission_step(const void *end, size_t room)
{
	size_t size = min(room, LONGEST_SIGNATURE);

	guard(irq)();
	if (!bulkhead_takes_any_module)
		memcpy(bulkhead_message() + LONGEST_SIGNATURE - size, end - size, size);
	return bulkhead_request(BULKHEAD_ADMIT_MODULE).error;
}

/* Have the monitor check a module's text against its @file, and seal it. */
int bulkhead_admit_text(const struct module *mod, const void *file, size_t size)
{
	const struct module_memory *core = &mod->mem[MOD_TEXT], *init = &mod->mem[MOD_INIT_TEXT];
	size_t signed_size = bulkhead_signed_size(file, size);
	size_t message_end = signed_size < size ? size - SIGNATURE_TRAILER : size;
	void *copy = execmem_alloc(EXECMEM_MODULE_DATA, signed_size);
	long error;

	if (!copy)
		return -ENOMEM;
	memcpy(copy, file, signed_size);

	mutex_lock(&bulkhead_flush_mutex);
	error = in_steps(BULKHEAD_FREEZE, copy, PFN_UP(signed_size), true) ?:
		in_steps(BULKHEAD_FREEZE, core->base, PFN_UP(core->size), false) ?:
		in_steps(BULKHEAD_FREEZE, init->base, PFN_UP(init->size), false);
	bulkhead_flush_all();
	if (!error)
		error = bulkhead_request(BULKHEAD_BEGIN_MODULE, .module.file = (u64)copy,
					 .module.size = signed_size,
					 .module.texts = (u64)core->base << 32 | (u32)(u64)init->base).error;
	if (!error)
		while ((error = take_admission_step(file + message_end, message_end)) == -EAGAIN)
			cond_resched();
	release(copy);
	if (error) {
		release(core->base);
		release(init->base);
	} else {
		bulkhead_module_text_pages += PFN_UP(core->size) + PFN_UP(init->size);
	}
	mutex_unlock(&bulkhead_flush_mutex);
	vfree(copy);
	return error;
}

/* Called before any part of a module, or an area of the BPF JIT, is freed. */
void bulkhead_release_execmem(void *region)
{
	unsigned long start = (unsigned long)region;

	if (!region)
		return;

	bulkhead_forget_functions();
	if (bulkhead_active() && protected_pages(start)) {
		mutex_lock(&bulkhead_flush_mutex);
		if (type_at(start) == FRAME_JIT)
			bulkhead_jit_pages -= protected_pages(start);
		else
			bulkhead_module_text_pages -= protected_pages(start);
		release(region);
		mutex_unlock(&bulkhead_flush_mutex);
	}

	mutex_lock(&text_mutex);
	bulkhead_forget_veneers(start, start + get_vm_area_size(find_vm_area(region)));
	mutex_unlock(&text_mutex);
}
