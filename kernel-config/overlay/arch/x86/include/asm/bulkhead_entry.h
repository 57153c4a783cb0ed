/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Macros for entry_64.S. The CPU keeps PKRS as it is when it takes a trap. No trap gets
 * here from the monitor with its keys open, but one may come from a compartment.
 */
#ifndef _ASM_X86_BULKHEAD_ENTRY_H
#define _ASM_X86_BULKHEAD_ENTRY_H

#include <asm/bulkhead_abi.h>
#include <asm/errno.h>

#include "../../bulkhead/shared/stack_area.h"

#ifdef CONFIG_BULKHEAD

#define SYSCALL_SCRATCH	bulkhead_syscall_scratch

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
 * compartment that was running. They expect pt_regs above a return address, and leave
 * the number of its private stack in %r13, which was 0. The first also moves pt_regs to
 * the core's stack, and returns from error_entry.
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

.macro BULKHEAD_LEAVE_PRIVATE_STACK
.endm

.macro BULKHEAD_SUSPEND_ON_IST
.endm

.macro BULKHEAD_RESUME_COMPARTMENT on_ist=1
.endm

#endif

#endif /* _ASM_X86_BULKHEAD_ENTRY_H */
