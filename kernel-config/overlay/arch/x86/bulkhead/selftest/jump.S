/* SPDX-License-Identifier: GPL-2.0-only */
#include <linux/linkage.h>
#include <asm/segment.h>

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
