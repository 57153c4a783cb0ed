/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * For entry_64.S. The CPU keeps PKRS as it is when it takes a trap, so a handler
 * must never start while the monitor runs. The monitor calls nothing outside its
 * own text, so the interrupted address tells.
 */
#ifndef _ASM_X86_BULKHEAD_ENTRY_H
#define _ASM_X86_BULKHEAD_ENTRY_H

#include <asm/bulkhead_abi.h>

#ifdef CONFIG_BULKHEAD

#define SYSCALL_SCRATCH	bulkhead_syscall_scratch

.macro JUMP_UNLESS_IN_MONITOR ip:req, scratch:req, label:req
	leaq	__bulkhead_text_start(%rip), \scratch
	cmpq	\scratch, \ip
	jb	\label
	leaq	__bulkhead_text_end(%rip), \scratch
	cmpq	\scratch, \ip
	jae	\label
.endm

/* With pt_regs above a return address. Clobbers %rax, %rcx, %rdx and %rsi. */
.macro BULKHEAD_CHECK_TRAP
	testb	$3, CS+8(%rsp)
	jnz	.Lnot_in_monitor_\@
	movq	RIP+8(%rsp), %rsi
	JUMP_UNLESS_IN_MONITOR %rsi, %rax, .Lnot_in_monitor_\@
	call	bulkhead_trapped
.Lnot_in_monitor_\@:
.endm

/* With only %rdx pushed. The gate raises the NMI again once the monitor has left. */
.macro BULKHEAD_DEFER_NMI
	JUMP_UNLESS_IN_MONITOR 8(%rsp), %rdx, .Ldeliver_\@
	testb	$BULKHEAD_WEAK_NMI, bulkhead_weakened(%rip)
	jnz	.Ldeliver_\@
	movl	$__CPUNODE_SEG, %edx
	lsl	%edx, %edx
	andl	$VDSO_CPUNODE_MASK, %edx
	lock btsl %edx, bulkhead_deferred_nmis(%rip)
	popq	%rdx
	iretq
.Ldeliver_\@:
.endm

#else

#define SYSCALL_SCRATCH	cpu_tss_rw + TSS_sp2

.macro BULKHEAD_CHECK_TRAP
.endm

.macro BULKHEAD_DEFER_NMI
.endm

#endif

#endif /* _ASM_X86_BULKHEAD_ENTRY_H */
