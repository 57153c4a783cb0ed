// SPDX-License-Identifier: GPL-2.0-only
/* Reporting violations to the monitor, and putting its records into words. */
#include <linux/ratelimit.h>
#include <linux/uaccess.h>
#include <asm/ptrace.h>
#include <asm/trap_pf.h>

#include "../compartments/compartments.h"
#include "../compartments/probe.h"

static const char *const kind_names[BULKHEAD_NR_VIOLATIONS] = {
	[BULKHEAD_STORE]		= "store",
	[BULKHEAD_READ]			= "read",
	[BULKHEAD_BAD_MSR]		= "msr",
	[BULKHEAD_BAD_CR0]		= "cr0",
	[BULKHEAD_BAD_CR4]		= "cr4",
	[BULKHEAD_BAD_PGD]		= "root",
	[BULKHEAD_BAD_DESCRIPTORS]	= "descriptors",
	[BULKHEAD_BAD_TABLE]		= "table",
	[BULKHEAD_EXECUTABLE]		= "executable",
	[BULKHEAD_ALIAS]		= "alias",
	[BULKHEAD_PINNED]		= "pinned",
	[BULKHEAD_BAD_ENTRY]		= "entry",
	[BULKHEAD_SEQUENCE]		= "sequence",
	[BULKHEAD_BAD_SITE]		= "site",
	[BULKHEAD_STALE_TLB]		= "stale-tlb",
	[BULKHEAD_BAD_CALL]		= "call",
	[BULKHEAD_BAD_FREE]		= "free",
	[BULKHEAD_BAD_RETURN]		= "return",
	[BULKHEAD_BAD_ARGUMENT]		= "argument",
	[BULKHEAD_BAD_GATE]		= "gate",
	[BULKHEAD_BAD_TRANSFER]		= "transfer",
	[BULKHEAD_OVERFLOW]		= "overflow",
	[BULKHEAD_BAD_REQUEST]		= "request",
	[BULKHEAD_BAD_CREDENTIALS]	= "credentials",
	[BULKHEAD_UNSIGNED]		= "unsigned",
	[BULKHEAD_BAD_DMA]		= "dma",
	[BULKHEAD_BAD_SECRET]		= "secret",
};

/* Returns true if a grant allowed the store, and it has been made. */
bool bulkhead_kernel_fault(struct pt_regs *regs, unsigned long error_code, unsigned long address)
{
	bool is_store = error_code & X86_PF_WRITE;

	if (!bulkhead_active() || user_mode(regs))
		return false;
	if (!(error_code & X86_PF_PK)) {
		bulkhead_check_guard_page(regs, address);
		return false;
	}
	/* copy_from_kernel_nofault() only probes the address, so its failure is no violation. */
	if (!is_store && pagefault_disabled())
		return false;
	if (bulkhead_probe_fault(regs, error_code, address))
		return true;
	if (is_store && bulkhead_domain_of_stack(regs->sp))
		return bulkhead_handle_store(regs, address);
	if (is_store && bulkhead_report_sealed_store(regs, error_code, address))
		return false;

	bulkhead_report(is_store ? BULKHEAD_STORE : BULKHEAD_READ, address, error_code, regs->ip);
	return false;
}

/* Returns false if record @number is yet to come, or has been overwritten. */
bool bulkhead_read_record(u64 number, char *text)
{
	struct bulkhead_record record;

	/* Pairs with monitor_refuse(). */
	if (number >= smp_load_acquire(&bulkhead_violations))
		return false;
	record = bulkhead_log[number % BULKHEAD_LOG_SIZE];
	/* The copy is valid only if the monitor has not begun to reuse the slot. */
	smp_rmb();
	if (READ_ONCE(bulkhead_violations) - number >= BULKHEAD_LOG_SIZE)
		return false;

	snprintf(text, RECORD_TEXT_SIZE, "%llu %s cpu=%u address=0x%llx value=0x%llx by=%pS%s",
		 number + 1, kind_names[record.kind], record.cpu, record.address, record.value,
		 (void *)record.ip, record.note);
	return true;
}

/* This defers its printk(), because the caller may hold the scheduler's locks. */
void bulkhead_print_violations(void)
{
	static DEFINE_RATELIMIT_STATE(limit, DEFAULT_RATELIMIT_INTERVAL, 50);
	static atomic64_t printed;
	s64 number = atomic64_read(&printed);
	char text[RECORD_TEXT_SIZE];

	while (number < READ_ONCE(bulkhead_violations)) {
		if (!atomic64_try_cmpxchg(&printed, &number, number + 1))
			continue;
		if (__ratelimit(&limit) && bulkhead_read_record(number, text))
			printk_deferred(KERN_ERR pr_fmt("violation %s\n"), text);
		number++;
	}
	bulkhead_warn_if_journal_is_full();
}
