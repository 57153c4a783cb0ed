/* SPDX-License-Identifier: GPL-2.0-only */
/* For tests: a store with the rights of a compartment whose module has no way to make one. */
#ifndef _BULKHEAD_PROBE_H
#define _BULKHEAD_PROBE_H

#include <linux/types.h>

struct domain;
struct pt_regs;

struct bulkhead_probe {
	u64 *target;
	u64 value;

	/* Both are 0 if no key stopped the store. */
	unsigned long error_code;
	unsigned long fault_address;
	/* Whether the core would have emulated the store, had the module made it. */
	bool is_granted;
	/* For a check: if not 0, the target is on the stack of a call into this compartment. */
	unsigned int lender;
};

#if IS_ENABLED(CONFIG_BULKHEAD_SELFTEST)

int bulkhead_probe_store(unsigned int id, struct bulkhead_probe *probe);
bool bulkhead_probe_fault(struct pt_regs *regs, unsigned long error_code, unsigned long address);
int bulkhead_probe_check(unsigned int id, struct bulkhead_probe *probe);
bool bulkhead_answer_probe(struct domain *domain, unsigned long address, unsigned long ip);

#else

static inline bool bulkhead_probe_fault(struct pt_regs *regs, unsigned long error_code,
					unsigned long address)
{
	return false;
}

static inline bool bulkhead_answer_probe(struct domain *domain, unsigned long address,
					 unsigned long ip)
{
	return false;
}

#endif

#endif /* _BULKHEAD_PROBE_H */
