/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The switch gates of a compartment that is held by checks. They change stacks and no
 * keys. A stub pushes the address of a struct checked_gate and jumps here. The scratch
 * registers pass through untouched, since some of the kernel's functions have conventions
 * of their own. What the core needs back never lies on the private stack.
 */
#include <linux/export.h>
#include <linux/linkage.h>
#include <asm/asm-offsets.h>
#include <asm/nospec-branch.h>
#include <asm/percpu.h>
#include <asm/ptrace-abi.h>
#include <asm/segment.h>
#include <asm/unwind_hints.h>

#include "checked.h"

/* In a struct entry_frame, and in a struct checked_exit. */
#define CALLER(offset)	(8 + (offset))
#define ENTRY_FRAME_SIZE 152
#define EXIT_GATE	16
#define EXIT_IP		24

.if ENTRY_FRAME_SIZE != CALLER(GATE_FRAME_IP) + 8
	.error "an unwind hint takes only a plain number"
.endif

/* Whoever runs next has other rights. */
.macro forget_recent
	movq	$0, RECENT_END(0)
	movq	$0, RECENT_END(1)
.endm

.macro find_last_byte register
	movq	%rsp, \register
	orq	$STACK_SLOT_SIZE - 1, \register
.endm

/* So that the wchan of a sleeping task names the module's function. */
	.section .sched.text, "ax"

SYM_CODE_START(bulkhead_checked_entry)
	UNWIND_HINT sp_reg=ORC_REG_SP sp_offset=16 type=UNWIND_HINT_TYPE_CALL
	pushfq
	cli
	push_all SCRATCH, CALLEE_SAVED
	pushq	$0
	movq	CALLER(GATE_FRAME_GATE)(%rsp), %rbx
	movq	PER_CPU_VAR(bulkhead_idle_stack), %rbp
	testq	%rbp, %rbp
	jz	.Lprepare
	cmpb	$0, GATE_KIND(%rbx)
	jne	.Lprepare
	movq	CALL(CALL_NEXT_IDLE)(%rbp), %r12
	movq	%r12, PER_CPU_VAR(bulkhead_idle_stack)
	decl	PER_CPU_VAR(bulkhead_nr_idle)

.Lhas_stack:
	movq	CALL(CALL_STACK)(%rbp), %r13
	movq	GATE_DOMAIN(%rbx), %r12
	movq	%r12, CALL(CALL_DOMAIN)(%rbp)
	movq	%r12, STACK_DOMAIN(%r13)
	movq	%rsp, CALL(CALL_ENTRY)(%rbp)
	movq	%rsp, STACK_ENTRY(%r13)
	movq	PER_CPU_VAR(pcpu_hot + X86_current_task), %r12
	movq	%r12, STACK_TASK(%r13)
	movq	GATE_COUNT(%rbx), %r12
	incq	%gs:(%r12)
	forget_recent
	pushq	CALLER(GATE_FRAME_FLAGS)(%rsp)
	popfq

	subq	$STACK_ARGUMENTS * 8 - 1, %rbp
	movq	%rbp, %rsp
	UNWIND_HINT_UNDEFINED
	movq	GATE_TARGET(%rbx), %r12
	call	__x86_indirect_thunk_r12
SYM_INNER_LABEL(bulkhead_checked_returns, SYM_L_GLOBAL)
	find_last_byte %rbp
	movq	CALL(CALL_ENTRY)(%rbp), %rsp
	UNWIND_HINT sp_reg=ORC_REG_SP sp_offset=ENTRY_FRAME_SIZE type=UNWIND_HINT_TYPE_CALL
	pushfq
	cli
	forget_recent
	/* An interrupted module must not take this one's answer for its own. */
	movq	$0, PER_CPU_VAR(bulkhead_span)
	cmpl	$MOST_IDLE_PER_CPU, PER_CPU_VAR(bulkhead_nr_idle)
	jae	.Lhas_enough
	movq	CALL(CALL_STACK)(%rbp), %r12
	movq	$0, STACK_TASK(%r12)
	movq	PER_CPU_VAR(bulkhead_idle_stack), %r12
	movq	%r12, CALL(CALL_NEXT_IDLE)(%rbp)
	movq	%rbp, PER_CPU_VAR(bulkhead_idle_stack)
	incl	PER_CPU_VAR(bulkhead_nr_idle)
.Lis_idle:
	popfq
	leaq	8(%rsp), %rsp
	pop_all	CALLEE_SAVED_BACKWARDS
	leaq	GATE_FRAME_IP - GATE_FRAME_R11(%rsp), %rsp
	RET

.Lhas_enough:
	push_all SCRATCH
	movq	%rbp, %rdi
	call	bulkhead_return_to_pool
	pop_all	SCRATCH_BACKWARDS
	jmp	.Lis_idle

.Lprepare:
	movq	%rsp, %rdi
	call	bulkhead_prepare_entry
	movq	%rax, %rbp
	offset = CALLER(GATE_FRAME_R11)
.irp register, SCRATCH_BACKWARDS
	movq	offset(%rsp), %\register
	offset = offset + 8
.endr
	jmp	.Lhas_stack
SYM_CODE_END(bulkhead_checked_entry)
EXPORT_SYMBOL(bulkhead_checked_entry)

/* With a struct checked_exit on the private stack, go on below the core's entry_frame. */
.macro leave_private_stack
	find_last_byte %rbp
	movq	CALL(CALL_ENTRY)(%rbp), %rbp
	movq	%rsp, (%rbp)
	xchgq	%rbp, %rsp
	UNWIND_HINT_UNDEFINED
	/* The callee may be made to write the private stack. */
	pushq	EXIT_IP(%rbp)
.endm

.macro return_to_module
	popq	EXIT_IP(%rbp)
	movq	$0, (%rsp)
	movq	%rbp, %rsp
	popq	%rbp
	popq	%rbx
	leaq	8(%rsp), %rsp
	RET
.endm

.macro leave_in_c function
	leave_private_stack
	pushq	%rbx
	pushfq
	push_all SCRATCH, CALLEE_SAVED
	movq	%rsp, %rdi
	movq	%rbp, %rsi
	call	\function
	addq	$GATE_FRAME_R11, %rsp
	pop_all	SCRATCH_BACKWARDS
	addq	$GATE_FRAME_IP - GATE_FRAME_FLAGS, %rsp
	return_to_module
.endm

.macro start_exit
	UNWIND_HINT sp_reg=ORC_REG_SP sp_offset=16 type=UNWIND_HINT_TYPE_CALL
	pushq	%rbx
	pushq	%rbp
	movq	EXIT_GATE(%rsp), %rbx
.endm

/* Check what the callee writes through %rdi, with @pushed words above the exit. */
.macro check_argument pushed
	testq	%rdi, %rdi
	jz	.Lnull_\@
	leaq	\pushed * 8 + EXIT_IP + 8(%rsp), %rax
	call	bulkhead_check_range
.Lnull_\@:
.endm

/* For the range from %rdi to %rbp. It is short, so if it wraps, it starts where nothing is mapped. */
.macro jump_if_recent n, label
	cmpq	RECENT_START(\n), %rdi
	jb	.Loutside_\@
	cmpq	RECENT_END(\n), %rbp
	jbe	\label
.Loutside_\@:
.endm

/* A quick way for gates of one kind. A lock most often lies in what was written just before. */
.macro jump_if_writable kind, label
	cmpb	$\kind, GATE_KIND(%rbx)
	jne	.Lother_kind_\@
	movl	GATE_LENGTHS(%rbx), %ebp
	addq	%rdi, %rbp
	jump_if_recent 0, \label
	jump_if_recent 1, \label
	call	bulkhead_take_shortcut
	jump_if_recent 0, \label
.Lother_kind_\@:
.endm

SYM_CODE_START(bulkhead_checked_exit)
	start_exit
	movq	GATE_COUNT(%rbx), %rbp
	incq	%gs:(%rbp)
	cmpb	$0, GATE_KIND(%rbx)
	je	.Lplain
	jump_if_writable GATE_LEAF|GATE_WRITES, .Lcall_leaf
	jump_if_writable GATE_WRITES, .Lplain
	testb	$GATE_WRITES, GATE_KIND(%rbx)
	jz	.Lchecked

	pushq	%rax
	pushq	%rsi
	movl	GATE_LENGTHS(%rbx), %esi
	testb	$GATE_SIZED, GATE_KIND(%rbx)
	cmovnzq	%rdx, %rsi
	check_argument 2
	testb	$GATE_WRITES_MORE, GATE_KIND(%rbx)
	jz	1f
	pushq	%rdi
	offset = GATE_LENGTHS + 4
.irp argument, 8(%rsp), %rdx, %rcx, %r8
	movl	offset(%rbx), %esi
	testl	%esi, %esi
	jz	2f
	movq	\argument, %rdi
	check_argument 3
2:	offset = offset + 4
.endr
	popq	%rdi
1:	popq	%rsi
	popq	%rax

.Lchecked:
	testb	$GATE_LEAF, GATE_KIND(%rbx)
	jz	.Lno_leaf
.Lcall_leaf:
	movq	GATE_TARGET(%rbx), %r11
	popq	%rbp
	popq	%rbx
	leaq	8(%rsp), %rsp
	jmp	__x86_indirect_thunk_r11
.Lno_leaf:
	testb	$GATE_IN_C | GATE_FEW_WORDS, GATE_KIND(%rbx)
	jnz	.Lunusual

/* A callee that returns to between these two labels has been called for a module. */
SYM_INNER_LABEL(bulkhead_calls_out, SYM_L_GLOBAL)
.Lplain:
	leave_private_stack
	movq	GATE_TARGET(%rbx), %rbx
	call	__x86_indirect_thunk_rbx
	return_to_module

.Lunusual:
	UNWIND_HINT_UNDEFINED
	testb	$GATE_IN_C, GATE_KIND(%rbx)
	jnz	.Lin_c
	leave_private_stack
	offset = EXIT_IP + FEW_WORDS * 8
.rept FEW_WORDS
	pushq	offset(%rbp)
	offset = offset - 8
.endr
	movq	GATE_TARGET(%rbx), %rbx
	call	__x86_indirect_thunk_rbx
	leaq	FEW_WORDS * 8(%rsp), %rsp
	return_to_module

.Lin_c:
	UNWIND_HINT_UNDEFINED
	leave_in_c bulkhead_leave_by_gate
SYM_CODE_END(bulkhead_checked_exit)
EXPORT_SYMBOL(bulkhead_checked_exit)

/* Here the stub has pushed a function pointer. */
SYM_CODE_START(bulkhead_checked_pointer)
	start_exit
	leave_in_c bulkhead_leave_by_pointer
SYM_INNER_LABEL(bulkhead_calls_out_end, SYM_L_GLOBAL)
SYM_CODE_END(bulkhead_checked_pointer)
EXPORT_SYMBOL(bulkhead_checked_pointer)

/* The checks leave for the core as a module does. */
.irp name, policy, wrong_return, wrong_stack
	.globl	bulkhead_\name\()_stub
bulkhead_\name\()_stub:
	UNWIND_HINT_FUNC
	pushq	$bulkhead_\name\()_gate
	jmp	bulkhead_checked_exit
	.size	bulkhead_\name\()_stub, . - bulkhead_\name\()_stub
.endr

/*
 * error_entry jumps here when a trap came on the stack of such a compartment. This returns
 * as error_entry does, with pt_regs moved to the core's stack and their address in %rax.
 */
SYM_CODE_START(bulkhead_checked_trap)
	UNWIND_HINT_UNDEFINED
	/* Another CPU may free an object. This bounds the time for which that goes unseen. */
	forget_recent
	popq	%r12
	movq	%rsp, %rsi
	find_last_byte %rdi
	movq	CALL(CALL_ENTRY)(%rdi), %rdi
	subq	$FRAME_SIZE, %rdi
	movq	%rdi, %rsp
	movl	$FRAME_SIZE / 8, %ecx
	rep movsq
	movq	$__KERNEL_CS, CS(%rsp)
	movq	%rsp, %rax
	pushq	%r12
	RET
SYM_CODE_END(bulkhead_checked_trap)
