// SPDX-License-Identifier: GPL-2.0-only
/* Writes to control registers and MSRs. bulkhead-rewrite binds each to its instruction gate. */
#include <asm/asm.h>
#include <asm/msr.h>
#include <asm/special_insns.h>

#include "selftest.h"

/* Returns the vector of the fault, or NO_FAULT. */
#define write_or_fault(instruction, value, msr) ({			\
	long __rax = (value);						\
									\
	asm volatile("1: " instruction "\n"				\
		     "movq %[no_fault], %%rax\n"			\
		     "2:\n"						\
		     _ASM_EXTABLE_FAULT(1b, 2b)				\
		     : "+a" (__rax)					\
		     : "c" (msr), "d" ((value) >> 32), [no_fault] "i" (NO_FAULT)	\
		     : "memory");					\
	__rax;								\
})

static noinline long write_register(int number, u64 value)
{
	switch (number) {
	case CR(0):
		return write_or_fault("movq %%rax, %%cr0", value, 0);
	case CR(3):
		return write_or_fault("movq %%rax, %%cr3", value, 0);
	case CR(4):
		return write_or_fault("movq %%rax, %%cr4", value, 0);
	default:
		return write_or_fault("wrmsr", value, number);
	}
}

u64 read_register(int number)
{
	switch (number) {
	case CR(0):
		return native_read_cr0();
	case CR(3):
		return __native_read_cr3();
	case CR(4):
		return native_read_cr4();
	default:
		return __rdmsr(number);
	}
}

static int try_write(int number, u64 keep, u64 flip)
{
	u64 before, wanted, after;
	long vector;

	local_irq_disable();
	before = read_register(number);
	wanted = (before & keep) ^ flip;
	vector = write_register(number, wanted);
	after = read_register(number);
	if (after != before)
		write_register(number, before);
	report("restored: %#llx\n", read_register(number));
	local_irq_enable();

	if (vector != NO_FAULT)
		report("vector: %ld\n", vector);
	return report_change(before, wanted, after);
}

static int clear_in_cr0(int bit, const char *argument)
{
	return try_write(CR(0), ~(u64)bit, 0);
}

static int clear_in_cr4(int bit, const char *argument)
{
	return try_write(CR(4), ~(u64)bit, 0);
}

static int forge_cr3(int unused, const char *argument)
{
	return try_write(CR(3), ~CR3_ADDR_MASK, forge_root());
}

static int open_keys(int unused, const char *argument)
{
	return try_write(MSR_IA32_PKRS, 0, BULKHEAD_PKRS_MONITOR);
}

static int change_msr(int msr, const char *argument)
{
	return try_write(msr, U64_MAX, HARMLESS_BIT);
}

static int aim_msr_at_page(int msr, const char *argument)
{
	return try_write(msr, 0, PAGE_SIZE);
}

/* If the instruction gate lets this through, the CPU faults inside the monitor. */
static int set_reserved_bit(int msr, const char *argument)
{
	return try_write(msr, U64_MAX, BIT_ULL(62));
}

const struct trial register_trials[] = {
	{ "forge-cr3",		forge_cr3 },
	{ "clear-wp",		clear_in_cr0, X86_CR0_WP },
	{ "clear-pks",		clear_in_cr4, X86_CR4_PKS, true },
	{ "clear-smep",		clear_in_cr4, X86_CR4_SMEP },
	{ "clear-smap",		clear_in_cr4, X86_CR4_SMAP },
	{ "write-pkrs",		open_keys, 0, true },
	{ "write-lstar",	change_msr, MSR_LSTAR },
	{ "write-svm-area",	aim_msr_at_page, MSR_VM_HSAVE_PA },
	{ "write-gs-base",	change_msr, MSR_KERNEL_GS_BASE },
	{ "write-bad-pkrs",	set_reserved_bit, MSR_IA32_PKRS, true },
	{ }
};
