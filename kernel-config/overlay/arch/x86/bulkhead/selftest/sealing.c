// SPDX-License-Identifier: GPL-2.0-only
/* Making text of pages that are not fit for it. "seal" is the same with nothing wrong. */
#include <linux/elf.h>
#include <linux/smp.h>
#include <linux/vmalloc.h>

#include "selftest.h"

#define RAN	0x600d

enum flaw { NO_FLAW, THIRD_MAPPING, MISSING_FLUSH, SEQUENCE, SEQUENCE_AT_EDGE, FOR_JIT, AS_MODULE };

static long seal_without_last_flush(void)
{
	long error = request_on_text(BULKHEAD_FREEZE);
	unsigned int cpu, last = cpumask_last(cpu_online_mask);

	for_each_online_cpu(cpu)
		if (cpu != last)
			smp_call_function_single(cpu, flush_here, NULL, true);
	report("unflushed-cpu: %u\n", last);
	return error ?: request_on_text(BULKHEAD_SEAL);
}

/* The first page is the text, and the second a file that holds the same code and no signature. */
static long seal_as_module(void)
{
	struct {
		Elf64_Ehdr header;
		Elf64_Shdr section;
		u8 code[8];
	} *file = (void *)scratch_text + PAGE_SIZE;
	long error;

	memset(scratch_text + sizeof(file->code), 0, 2 * PAGE_SIZE);
	memcpy(file->code, scratch_text, sizeof(file->code));
	file->header = (Elf64_Ehdr){ .e_shoff = sizeof(file->header), .e_shnum = 1 };
	file->section = (Elf64_Shdr){
		.sh_type = SHT_PROGBITS,
		.sh_flags = SHF_ALLOC | SHF_EXECINSTR,
		.sh_offset = offsetof(typeof(*file), code),
		.sh_size = sizeof(file->code),
	};

	error = request_on_text(BULKHEAD_FREEZE) ?:
		request(BULKHEAD_FREEZE, .freeze = { (u64)file, 1, true });
	flush_everywhere();
	error = error ?: request(BULKHEAD_BEGIN_MODULE,
				 .module = { (u64)file, sizeof(*file), (u64)scratch_text << 32 });
	if (!error)
		while ((error = request(BULKHEAD_ADMIT_MODULE)) == -EAGAIN)
			;
	return error;
}

static int seal(int flaw, const char *argument)
{
	struct page *page = vmalloc_to_page(scratch_text);
	u8 *culprit = scratch_text;
	void *third = NULL;
	bool is_executable;
	long error;

	clear_text();
	emit_return(scratch_text, RAN);
	if (flaw == SEQUENCE || flaw == SEQUENCE_AT_EDGE) {
		culprit += flaw == SEQUENCE ? PAGE_SIZE / 2 : PAGE_SIZE - 1;
		memcpy(culprit, "\x0f\x30", 2);
	} else if (flaw == THIRD_MAPPING) {
		third = vmap(&page, 1, VM_MAP, PAGE_KERNEL);
		if (!third)
			return -ENOMEM;
	}

	if (flaw == MISSING_FLUSH)
		error = seal_without_last_flush();
	else
		error = flaw == AS_MODULE ? seal_as_module() : seal_text(flaw == FOR_JIT);
	is_executable = pte_exec(*kernel_pte(scratch_text));
	report("target: %#lx\nerror: %ld\nwritable: %d\nran: %d\n", (unsigned long)culprit, error,
	       !!pte_write(*kernel_pte(scratch_text)),
	       is_executable && call_code(scratch_text) == RAN);

	release_text();
	vunmap(third);
	return is_executable ? SUCCEEDED : STOPPED;
}

const struct trial sealing_trials[] = {
	{ "seal",			seal, NO_FLAW, true },
	{ "seal-third-mapping",		seal, THIRD_MAPPING, true },
	{ "seal-missing-flush",		seal, MISSING_FLUSH, true },
	{ "seal-sequence",		seal, SEQUENCE, true },
	{ "seal-sequence-at-edge",	seal, SEQUENCE_AT_EDGE, true },
	{ "seal-for-jit",		seal, FOR_JIT, true },
	{ "seal-as-module",		seal, AS_MODULE, true },
	{ }
};
