/* SPDX-License-Identifier: GPL-2.0-only */
#include <linux/linkage.h>
#include <asm/bulkhead_abi.h>
#include <asm/nospec-branch.h>
#include <asm/segment.h>
#include <asm/unwind_hints.h>

/*
 * void selftest_jump(target, rax, rdx, rcx, flags)
 *
 * A tail call with these flags set besides. After iretq, unlike popf and a jump,
 * the first instruction that the trap flag sees is the target.
 */
SYM_FUNC_START(selftest_jump)
	movq	%rsp, %rax
	pushq	$__KERNEL_DS
	pushq	%rax
	pushfq
	orq	%r8, (%rsp)
	pushq	$__KERNEL_CS
	pushq	%rdi
	movq	%rsi, %rax
	xorl	%edi, %edi		/* BULKHEAD_PING, should this reach the dispatcher */
	iretq
	ud2
SYM_FUNC_END(selftest_jump)

/* A debugger takes the CPU from here, and has it read an MSR at the next function. */
SYM_FUNC_START(selftest_park)
1:	jmp	1b
SYM_FUNC_END(selftest_park)

SYM_FUNC_START(selftest_read_msr)
	rdmsr
	ud2
SYM_FUNC_END(selftest_read_msr)

/* Note the rights that this runs with, and go on at selftest_detour_end with every register. */
SYM_FUNC_START(selftest_detour)
	pushq	selftest_detour_end(%rip)
	pushq	%rax
	pushq	%rcx
	pushq	%rdx
	movl	$MSR_IA32_PKRS, %ecx
	rdmsr
	movl	%eax, selftest_detour_pkrs(%rip)
	popq	%rdx
	popq	%rcx
	popq	%rax
	UNWIND_HINT_FUNC
	RET
SYM_FUNC_END(selftest_detour)
