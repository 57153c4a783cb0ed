/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The switch gates, by which a call enters or leaves a compartment. This file switches
 * stacks, and crossing.c does the rest. A stub in the module pushes the number of a
 * switch gate and jumps here. Every register is kept, since some of the kernel's
 * functions have conventions of their own.
 *
 * Only code with a compartment's rights writes its stack, so sealing covers it.
 */
#include <linux/export.h>
#include <linux/linkage.h>
#include <asm/nospec-branch.h>
#include <asm/ptrace-abi.h>
#include <asm/segment.h>
#include <asm/unwind_hints.h>

#include "../shared/state.h"
#include "frame.h"

.macro assert_size size, registers:vararg
	.Lsize = 0
.irp register, \registers
	.Lsize = .Lsize + 8
.endr
.if .Lsize != \size
	.error "these registers do not fill their part of struct gate_frame"
.endif
.endm

	assert_size GATE_FRAME_R11, CALLEE_SAVED
	assert_size GATE_FRAME_FLAGS, SCRATCH, CALLEE_SAVED

/*
 * Save a struct gate_frame. Without the monitor, the loader has replaced each switch
 * gate's number with its target, so a return goes straight there.
 */
.macro start_gate
	cmpb	$0, bulkhead_locked(%rip)
	jne	.Lon_\@
	RET
.Lon_\@:
	pushfq
	cli
	push_all SCRATCH, CALLEE_SAVED
.endm

.macro pop_frame
	pop_all	CALLEE_SAVED_BACKWARDS, SCRATCH_BACKWARDS
	popfq
.endm

/*
 * Call the monitor to leave a compartment. It returns with the core's rights, so
 * the address that it returns to must not be where the compartment can write.
 */
.macro leave_compartment
	.pushsection .rodata, "a"
	.balign	8
.Lslot_\@:
	.quad	.Lback_\@
	.popsection
	leaq	.Lslot_\@(%rip), %rsp
	jmp	bulkhead_enter
.Lback_\@:
	UNWIND_HINT_UNDEFINED
.endm

	.text

SYM_CODE_START(bulkhead_entry_gate)
	UNWIND_HINT sp_reg=ORC_REG_SP sp_offset=16 type=UNWIND_HINT_TYPE_CALL
	start_gate
	pushq	$0
	movq	%rsp, %rdi
	call	bulkhead_run_entry
SYM_INNER_LABEL(bulkhead_entry_returns, SYM_L_GLOBAL)
	addq	$8, %rsp
	pop_frame
	leaq	8(%rsp), %rsp
	RET
SYM_CODE_END(bulkhead_entry_gate)
EXPORT_SYMBOL(bulkhead_entry_gate)

/*
 * struct leaving bulkhead_run(request, gate or stack, to, from, words)
 *
 * Copy a frame to the private stack and run the compartment from there, until it
 * returns or calls out. Interrupts must be off.
 */
SYM_CODE_START(bulkhead_run)
	UNWIND_HINT_FUNC
	push_all CALLEE_SAVED
	movq	%rdx, %r12
	movq	%rcx, %r13
	movq	%r8, %r14
	movq	%rsp, %rcx
	movq	GATE_FRAME_IP(%r13), %r8
	call	bulkhead_enter
	testq	%rax, %rax
	jz	.Linside
	movq	%rax, %rdx
	xorl	%eax, %eax
	pop_all	CALLEE_SAVED_BACKWARDS
	RET

.Linside:
	UNWIND_HINT_UNDEFINED
	movq	%r12, %rdi
	movq	%r13, %rsi
	movq	%r14, %rcx
	rep movsq
	movq	%r12, %rsp
	testq	%rdx, %rdx
	jz	.Lresume
	movq	%rdx, GATE_FRAME_GATE(%rsp)
	leaq	bulkhead_return_gate(%rip), %rax
	movq	%rax, GATE_FRAME_IP(%rsp)
	pop_frame
	RET
.Lresume:
	pop_frame
	leaq	8(%rsp), %rsp
	RET
SYM_CODE_END(bulkhead_run)

SYM_CODE_START(bulkhead_return_gate)
	UNWIND_HINT_UNDEFINED
	pushq	$0
	pushq	$BULKHEAD_RETURN_GATE ^ BULKHEAD_GATE_TAG
	jmp	bulkhead_exit_gate
SYM_CODE_END(bulkhead_return_gate)

SYM_CODE_START(bulkhead_exit_gate)
	UNWIND_HINT sp_reg=ORC_REG_SP sp_offset=16 type=UNWIND_HINT_TYPE_CALL
	start_gate
	movq	%rsp, %r12
	movq	GATE_FRAME_GATE(%rsp), %r13
	xorq	$BULKHEAD_GATE_TAG, %r13
	movl	$BULKHEAD_LEAVE, %edi
	movq	%r13, %rsi
	movq	%r12, %rdx
	movq	GATE_FRAME_IP(%rsp), %r8
	leave_compartment
	testq	%rdx, %rdx
	jz	.Lnot_in_compartment
	movq	%rdx, %rsp

	/* Return from bulkhead_run(), with the monitor's verdict in the frame's address. */
	andl	$LEAVE_REFUSED, %eax
	andq	$~LEAVE_REFUSED, %r12
	orq	%r12, %rax
	movq	%r13, %rdx
	pop_all	CALLEE_SAVED_BACKWARDS
	RET

.Lnot_in_compartment:
	movq	%r12, %rsp
	ud2
SYM_CODE_END(bulkhead_exit_gate)
EXPORT_SYMBOL(bulkhead_exit_gate)

/*
 * error_entry jumps here when a trap came on a private stack. This suspends the
 * compartment and returns as error_entry does, with the moved pt_regs in %rax.
 */
SYM_CODE_START(bulkhead_trap_gate)
	UNWIND_HINT_UNDEFINED
	popq	%r12
	movq	%rsp, %r14
	movl	$BULKHEAD_SUSPEND, %edi
	movq	RIP(%r14), %rsi
	movq	ORIG_RAX(%r14), %rdx
	leave_compartment
	movl	%eax, %r13d

	leaq	-FRAME_SIZE(%rdx), %rsp
	movq	%r14, %rsi
	movq	%rsp, %rdi
	movl	$FRAME_SIZE / 8, %ecx
	rep movsq
	movq	$__KERNEL_CS, CS(%rsp)
	movq	%rsp, %r14
	pushq	%r12
	/* A module that calls nothing would otherwise keep a deferred NMI waiting for good. */
	call	bulkhead_raise_deferred_nmi
	movq	%r14, %rax
	RET
SYM_CODE_END(bulkhead_trap_gate)

/*
 * void bulkhead_call_out(struct gate_frame *frame, target, stack arguments, their number)
 *
 * Call @target on this stack, with the scratch registers in @frame, and put them
 * back there. The callee finds @frame in %r13.
 */
SYM_FUNC_START(bulkhead_call_out)
	push_all CALLEE_SAVED
	movq	%rdi, %r13
	movq	%rsi, %r12
	subq	$STACK_ARGUMENTS * 8, %rsp
	movq	%rdx, %rsi
	movq	%rsp, %rdi
	rep movsq

	offset = GATE_FRAME_R11
.irp register, SCRATCH_BACKWARDS
	movq	offset(%r13), %\register
	offset = offset + 8
.endr
	call	__x86_indirect_thunk_r12
SYM_INNER_LABEL(bulkhead_call_returns, SYM_L_GLOBAL)
	offset = GATE_FRAME_R11
.irp register, SCRATCH_BACKWARDS
	movq	%\register, offset(%r13)
	offset = offset + 8
.endr

	addq	$STACK_ARGUMENTS * 8, %rsp
	pop_all	CALLEE_SAVED_BACKWARDS
	RET
SYM_FUNC_END(bulkhead_call_out)

/* void bulkhead_leave_ist_stack(new stack, sp, ip): go on in bulkhead_stack_overflowed(). */
SYM_CODE_START(bulkhead_leave_ist_stack)
	UNWIND_HINT_UNDEFINED
	movq	%rdi, %rsp
	movq	%rsi, %rdi
	movq	%rdx, %rsi
	call	bulkhead_stack_overflowed
	ud2
SYM_CODE_END(bulkhead_leave_ist_stack)
