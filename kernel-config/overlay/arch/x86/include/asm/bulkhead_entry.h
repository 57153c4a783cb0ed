/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Macros for entry_64.S. The CPU keeps PKRS as it is when it takes a trap, so a
 * handler must never start while the monitor runs. The monitor calls nothing outside
 * its own text, so the interrupted address shows whether it was running.
 */
#ifndef _ASM_X86_BULKHEAD_ENTRY_H
#define _ASM_X86_BULKHEAD_ENTRY_H

#include <asm/bulkhead_abi.h>
#include <asm/errno.h>

#include "../../bulkhead/shared/stack_area.h"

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

/*
 * Halt the CPU if the trap came from the monitor, unless bulkhead_trapped() allows it.
 * Expects pt_regs above a return address. Clobbers %rax, %rcx, %rdx and %rsi.
 */
.macro BULKHEAD_CHECK_TRAP
	testb	$3, CS+8(%rsp)
	jnz	.Lnot_in_monitor_\@
	movq	RIP+8(%rsp), %rsi
	JUMP_UNLESS_IN_MONITOR %rsi, %rax, .Lnot_in_monitor_\@
	call	bulkhead_trapped
.Lnot_in_monitor_\@:
.endm

/*
 * Return at once from an NMI that interrupted the monitor. The monitor's caller raises
 * the NMI again. Expects only %rdx above the iret frame.
 */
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

/* This asks PKRS, because a compartment can put anything in its other registers. */
.macro JUMP_UNLESS_IN_COMPARTMENT label:req
	cmpl	$0, bulkhead_nr_compartments(%rip)
	je	\label
	cmpb	$0, bulkhead_locked(%rip)
	je	\label
	movl	$MSR_IA32_PKRS, %ecx
	rdmsr
	testb	$PKRS_NO_WRITE(BULKHEAD_KEY_CORE), %al
	jz	\label
.endm

/*
 * A handler runs with the core's rights, so the next two macros suspend the
 * compartment that was running. They follow BULKHEAD_CHECK_TRAP, and leave the number
 * of its private stack in %r13, which was 0. The first also moves pt_regs to the
 * core's stack, and returns from error_entry.
 */
.macro BULKHEAD_LEAVE_PRIVATE_STACK
	JUMP_UNLESS_IN_COMPARTMENT .Lin_core_\@
	jmp	bulkhead_trap_gate
.Lin_core_\@:
	/* A compartment that is held by checks has the core's keys, but not its stack. */
	movq	%rsp, %rax
	subq	bulkhead_stack_area(%rip), %rax
	cmpq	$STACK_AREA_SIZE, %rax
	jb	bulkhead_checked_trap
.endm

.macro BULKHEAD_SUSPEND_ON_IST
	JUMP_UNLESS_IN_COMPARTMENT .Lin_core_\@
	movl	$BULKHEAD_SUSPEND, %edi
	xorl	%edx, %edx
	call	bulkhead_enter
	movl	%eax, %r13d
.Lin_core_\@:
.endm

/*
 * Resume the compartment in %r13. From here to the iret, only an IST stack may be written.
 * The compartment may have to wait for a key, and off an IST stack it takes interrupts
 * meanwhile, if it took them before.
 */
.macro BULKHEAD_RESUME_COMPARTMENT on_ist=1
	testl	%r13d, %r13d
	jz	.Lin_core_\@
.Lagain_\@:
	movl	$BULKHEAD_RESUME, %edi
	movl	%r13d, %esi
	xorl	%ecx, %ecx
	call	bulkhead_enter
	testq	%rax, %rax
	jz	.Lin_core_\@
	cmpq	$-EAGAIN, %rax
	jne	.Lrefused_\@
.if !\on_ist
	testl	$X86_EFLAGS_IF, EFLAGS(%rsp)
	jz	.Lagain_\@
	sti
	pause
	cli
.endif
	jmp	.Lagain_\@
.Lrefused_\@:
	ud2
.Lin_core_\@:
.endm

#else

#define SYSCALL_SCRATCH	cpu_tss_rw + TSS_sp2

.macro BULKHEAD_CHECK_TRAP
.endm

.macro BULKHEAD_DEFER_NMI
.endm

.macro BULKHEAD_LEAVE_PRIVATE_STACK
.endm

.macro BULKHEAD_SUSPEND_ON_IST
.endm

.macro BULKHEAD_RESUME_COMPARTMENT on_ist=1
.endm

#endif

#endif /* _ASM_X86_BULKHEAD_ENTRY_H */
