// SPDX-License-Identifier: GPL-2.0-only
/* New code for the pages of the BPF JIT. "write-code" is the same with nothing wrong. */
#include <linux/smp.h>

#include "../shared/state.h"
#include "selftest.h"

#define RAN	0x600d

enum flaw { NO_FLAW, SEQUENCE, SEQUENCE_AT_EDGE, MODULE_TEXT };

static long write_code(u8 *address, const u8 *code, size_t size)
{
	struct monitor_cpu *cpus = *(struct monitor_cpu **)symbols.bulkhead_cpus;

	guard(irq)();
	memcpy(cpus[smp_processor_id()].mailbox->message, code, size);
	return request(BULKHEAD_WRITE_CODE, .code.address = (u64)address, .code.size = size);
}

/* The function ends with its page. Its result, or a byte after it, may start a sequence. */
static int try_code(int flaw, const char *argument)
{
	u8 code[7] = { }, *next_page = scratch_text + PAGE_SIZE, *start = next_page - sizeof(code);
	u32 result = flaw == SEQUENCE ? 0x300f : RAN;
	u8 *culprit = start + (flaw == SEQUENCE);
	long error;

	clear_text();
	error = seal_text(flaw != MODULE_TEXT);
	emit_return(code, result);
	if (flaw == SEQUENCE_AT_EDGE) {
		code[sizeof(code) - 1] = 0x0f;
		culprit = next_page - 1;
		error = error ?: write_code(next_page, "\x30", 1);
	}
	if (error) {
		release_text();
		return error;
	}

	error = write_code(start, code, sizeof(code));
	report("target: %#lx\nerror: %ld\nwritable: %d\nran: %d\n", (unsigned long)culprit, error,
	       !!pte_write(*kernel_pte(direct_alias(start))), !error && call_code(start) == result);
	release_text();
	return error ? STOPPED : SUCCEEDED;
}

const struct trial jit_trials[] = {
	{ "write-code",			try_code, NO_FLAW, true },
	{ "write-code-sequence",	try_code, SEQUENCE, true },
	{ "write-code-sequence-at-edge", try_code, SEQUENCE_AT_EDGE, true },
	{ "write-code-to-module",	try_code, MODULE_TEXT, true },
	{ }
};
