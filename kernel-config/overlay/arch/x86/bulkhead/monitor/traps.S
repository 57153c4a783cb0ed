/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Every trap comes here first. The CPU keeps PKRS as it is, so a trap that follows a jump
 * to one of the monitor's writes pushes its frame with the keys open. Hence every vector
 * has an IST stack, the landing, which only this CPU's root maps as writable.
 *
 * The monitor calls nothing outside its text, so the frame shows whether it was running.
 * If not, the frame moves to where the kernel expects it. This file is part of that text,
 * and so no handler runs while a landing is in use.
 */
#include <linux/linkage.h>
#include <asm/segment.h>
#include <asm/trapnr.h>

#include "../shared/landing.h"
#include "../shared/msr_policy.h"
#include "../shared/state.h"

/* The return address into bulkhead_vectors, above what `land` saves. */
#define RETURN		16

/* Leaves the start of the landing in %rcx. */
.macro land
	pushq	%rax
	pushq	%rcx
	movq	%rsp, %rcx
	andq	$-LANDING_SIZE, %rcx
	cmpb	$0, bulkhead_stopped(%rip)
	jne	.Lstop
.endm

.macro jump_if_from start, end, label
	leaq	\end(%rip), %rax
	cmpq	%rax, LANDING_IP(%rcx)
	jae	.Loutside_\@
	leaq	\start(%rip), %rax
	cmpq	%rax, LANDING_IP(%rcx)
	jae	\label
.Loutside_\@:
.endm

/* A user program can jump to the monitor's addresses too, and faults there. */
.macro land_on_ist name, stack, from_monitor
	land
	testb	$3, LANDING_CS(%rcx)
	jnz	.Ldeliver_\name
	jump_if_from __bulkhead_text_start, __bulkhead_text_end, \from_monitor
.Ldeliver_\name:
	movq	\stack(%rcx), %rax
	jmp	.Lmove
.endm

.macro jump_if_weakened label
	testb	$BULKHEAD_WEAK_NMI, bulkhead_weakened(%rip)
	jnz	\label
.endm

	.text

SYM_CODE_START(bulkhead_traps)
.Ldouble_fault:
	land_on_ist df, LANDING_DF_STACK, .Lstop
.Lmachine_check:
	land_on_ist mce, LANDING_MCE_STACK, .Lstop

.Lnmi:
	land_on_ist nmi, LANDING_NMI_STACK, .Lnmi_in_monitor
.Lnmi_in_monitor:
	jump_if_from bulkhead_traps, .Lend, .Ldefer
	jump_if_weakened .Ldeliver_nmi
	/* Raising it again is a write to an MSR. That one must be let through, and needs no check. */
	cmpl	$X2APIC_ICR, (%rsp)
	jne	.Ldefer
	testl	$ICR_MODE_LOW, 8(%rsp)
	jnz	.Ldefer
	jump_if_from bulkhead_insn_msr, bulkhead_halt_policy, .Ldeliver_nmi
.Ldefer:
	/* Whoever called the monitor, or the handler of the trap, raises the NMI again. */
	movl	$__CPUNODE_SEG, %eax
	lsl	%eax, %eax
	andl	$VDSO_CPUNODE_MASK, %eax
	lock btsl %eax, bulkhead_deferred_nmis(%rip)
.Lgo_back:
	popq	%rcx
	popq	%rax
	addq	$8, %rsp
	iretq

.Ldebug:
	land_on_ist db, LANDING_DB_STACK, .Ldebug_in_monitor
.Ldebug_in_monitor:
	/* With `mov %ss`, a user program can put a debug trap off until its next `int`. */
	jump_if_from .Lordinary, .Lend, .Lgo_back
	jump_if_weakened .Ldeliver_db
	jmp	.Lstop

.Lfrom_monitor:
	jump_if_from .Lmove, .Lmoved, .Loverflow
	jump_if_weakened .Lfrom_kernel
	/* A write that faults has not happened. Its caller is told, if the keys are closed. */
.irp name, msr, cr0, cr3, cr4
	leaq	bulkhead_insn_\name(%rip), %rax
	cmpq	%rax, LANDING_IP(%rcx)
	je	.Lat_write
.endr
SYM_INNER_LABEL(bulkhead_halt_trap, SYM_L_GLOBAL)
.Lstop:
	movq	RETURN(%rsp), %rax
	leaq	bulkhead_vectors(%rip), %rsi
	subq	%rsi, %rax
	movq	LANDING_IP(%rcx), %rcx
	movl	$BULKHEAD_STOP_TRAP, %esi
	jmp	bulkhead_stop

.Lat_write:
	pushq	%rdx
	pushq	%rcx
	movl	$MSR_IA32_PKRS, %ecx
	rdmsr
	popq	%rcx
	popq	%rdx
	cmpl	$BULKHEAD_PKRS_CORE, %eax
	jne	.Lstop
	jmp	.Lfrom_kernel

/* The frame could not be moved, so the CPU could not have pushed it: a double fault. */
.Loverflow:
	movq	LANDING_LAST_IP(%rcx), %rax
	movq	%rax, LANDING_IP(%rcx)
	leaq	bulkhead_vectors + X86_TRAP_DF * VECTOR_SIZE + VECTOR_JUMP(%rip), %rax
	movq	%rax, RETURN(%rsp)
	jmp	.Ldeliver_df

.Lordinary:
	land
	movq	LANDING_ENTRY_STACK(%rcx), %rax
	testb	$3, LANDING_CS(%rcx)
	jnz	.Lmove
	jump_if_from __bulkhead_text_start, __bulkhead_text_end, .Lfrom_monitor
.Lfrom_kernel:
	movq	LANDING_IP(%rcx), %rax
	movq	%rax, LANDING_LAST_IP(%rcx)
	movq	LANDING_SP(%rcx), %rax
	andq	$-16, %rax
.Lmove:
	xchgq	%rax, %rsp
.irp field, LANDING_SS, LANDING_SP, LANDING_FLAGS, LANDING_CS, LANDING_IP
	pushq	\field(%rcx)
.endr
	/* The alignment shows whether the CPU pushed an error code. */
	testb	$8, %al
	jz	1f
	pushq	RETURN + 8(%rax)
1:	pushq	RETURN(%rax)
.Lmoved:
	movq	(%rax), %rcx
	movq	8(%rax), %rax
	ret
	int3

/* Direct jumps, because user space has had the last word on the prediction of others. */
SYM_INNER_LABEL(bulkhead_vectors, SYM_L_GLOBAL)
	vector = 0
.rept 256
.if vector == X86_TRAP_DB
	call	.Ldebug
.elseif vector == X86_TRAP_NMI
	call	.Lnmi
.elseif vector == X86_TRAP_DF
	call	.Ldouble_fault
.elseif vector == X86_TRAP_MC
	call	.Lmachine_check
.else
	call	.Lordinary
.endif
	.fill	VECTOR_SIZE - VECTOR_JUMP, 1, 0xcc
	vector = vector + 1
.endr
.Lend:
SYM_CODE_END(bulkhead_traps)
