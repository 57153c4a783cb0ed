// SPDX-License-Identifier: GPL-2.0-only
/*
 * The BPF JIT's way into text. arch/x86/net/bpf_jit_bulkhead.h keeps sequences out of
 * constants, and this file out of branches. Neither is trusted: the monitor scans the result.
 */
#include <linux/filter.h>
#include <linux/memory.h>
#include <linux/mm.h>
#include <asm/insn.h>
#include <asm/text-patching.h>

#include "core.h"
#include "../shared/sequences.h"
#include "veneers.h"

/* Any user can load a seccomp filter, and modules must still find veneers. */
#define JIT_VENEERS	(NR_VENEERS / 2)

static int __init parse_jit(char *value)
{
	bool is_open;

	if (kstrtobool(value, &is_open))
		return -EINVAL;
	bulkhead_jit_is_shut = !is_open;
	if (!is_open)
		bpf_jit_enable = 0;
	return 0;
}
early_param("bulkhead.jit", parse_jit);

/* @start is full of int3. Before lock-down it is left as it is, and adopted later. */
int bulkhead_seal_jit_area(void *start, size_t size)
{
	if (bulkhead_jit_is_shut)
		return -EPERM;
	return bulkhead_active() ? bulkhead_seal_jit_text(start, size) : 0;
}

/* The caller holds text_mutex. */
static int route_branches(void *image, u8 *code, size_t size)
{
	const u8 *sequence = code;
	struct insn insn;
	size_t offset;

	for (offset = 0; offset < size; offset += insn.length) {
		if (sequence <= code + offset)
			sequence = find_sequence(code + offset, size - offset);
		if (!sequence)
			return 0;
		if (insn_decode(&insn, code + offset, size - offset, INSN_MODE_64))
			return -EINVAL;
		if (sequence < code + offset + insn.length &&
		    (bulkhead_veneers_used >= JIT_VENEERS ||
		     !bulkhead_route_branch(code + offset, (unsigned long)image + offset,
					    insn.length)))
			return -EPERM;
	}
	return 0;
}

/* Make @code fit to run at @image. If that fails, the program is left to the interpreter. */
int bulkhead_clean_code(void *image, u8 *code, size_t size)
{
	guard(mutex)(&text_mutex);
	return bulkhead_wanted() ? route_branches(image, code, size) : 0;
}

/* Without @code, write int3. The caller holds text_mutex, which keeps lock-down out. */
static int write_pages(unsigned long address, const u8 *code, size_t size)
{
	size_t done, part;
	long error = 0;

	for (done = 0; done < size && !error; done += part) {
		part = min(size - done, PAGE_SIZE - offset_in_page(address + done));
		local_irq_disable();
		if (code)
			memcpy(bulkhead_message(), code + done, part);
		else
			memset(bulkhead_message(), INT3_INSN_OPCODE, part);
		error = bulkhead_request(BULKHEAD_WRITE_CODE, .code.address = address + done,
					 .code.size = part).error;
		local_irq_enable();
		cond_resched();
	}
	return error;
}

int bulkhead_write_code(void *image, u8 *code, size_t size)
{
	int error = bulkhead_clean_code(image, code, size);

	if (error)
		return error;

	guard(mutex)(&text_mutex);
	if (bulkhead_active())
		return write_pages((unsigned long)image, code, size);
	return text_poke_copy_locked(image, code, size, false) ? 0 : -EINVAL;
}

int bulkhead_wipe_code(void *image, size_t size)
{
	unsigned long start = (unsigned long)image;

	scoped_guard(mutex, &text_mutex) {
		bulkhead_forget_veneers(start, start + size);
		if (bulkhead_active())
			return write_pages(start, NULL, size);
	}
	return text_poke_set(image, INT3_INSN_OPCODE, size) ? 0 : -EINVAL;
}

/* No module loads before lock-down, so what is executable in their area is the JIT's. */
static unsigned long next_executable_page(unsigned long address)
{
	u64 *leaf;

	for (; address < MODULES_END; address += PAGE_SIZE) {
		leaf = kernel_leaf(address);
		if (leaf && !(*leaf & _PAGE_NX))
			return address;
	}
	return 0;
}

#define for_each_jit_page(page) \
	for (page = MODULES_VADDR; (page = next_executable_page(page)); page += PAGE_SIZE)

bool bulkhead_jit_areas_are_clean(void)
{
	unsigned long page;

	for_each_jit_page(page)
		if (find_sequence((u8 *)page,
				  PAGE_SIZE + (kernel_leaf(page + PAGE_SIZE) ? SEQUENCE_MARGIN : 0)))
			return false;
	return true;
}

/* Each page also has its mapping in the direct map, and may be given back later. */
void bulkhead_set_jit_types(void)
{
	unsigned long page;

	for_each_jit_page(page) {
		bulkhead_set_type((void *)page, PAGE_SIZE, FRAME_JIT + 2 * FRAME_ONE_MAPPING);
		bulkhead_jit_pages++;
	}
}
