/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * What a module calls before each store and each return. docs/companion/checks.md has
 * the conventions. A check of a store changes only the flags and %rdi, in which it takes
 * the address. It returns only if the store may go ahead.
 */
#include <linux/export.h>
#include <linux/linkage.h>
#include <asm/asm-offsets.h>
#include <asm/page_types.h>
#include <asm/percpu.h>

#include "checked.h"

#define CHECK(name)	SYM_FUNC_START(bulkhead_check_##name)
#define END(name)	SYM_FUNC_END(bulkhead_check_##name); EXPORT_SYMBOL(bulkhead_check_##name)

.macro find_domain register
	movq	%rsp, \register
	orq	$STACK_SLOT_SIZE - 1, \register
	movq	CALL(CALL_DOMAIN)(\register), \register
.endm

/* A sum that wraps passes, but then the store faults: the last page is never mapped. */
.macro return_if_recent size, n
	cmpq	RECENT_START(\n), %rdi
	jb	.Lbelow_\@
	addq	$\size, %rdi
	cmpq	RECENT_END(\n), %rdi
	ja	.Labove_\@
	RET
.Labove_\@:
	subq	$\size, %rdi
.Lbelow_\@:
.endm

/* For the range from %rdi to %rsi. */
.macro return_if_range_is_recent n
	cmpq	RECENT_START(\n), %rdi
	jb	.Loutside_\@
	cmpq	RECENT_END(\n), %rsi
	ja	.Loutside_\@
	RET
.Loutside_\@:
.endm

/* The slot also holds the stack's guard, and the next slot starts with another. */
.macro return_if_on_stack
	xorq	%rsp, %rdi
	cmpq	$STACK_SLOT_SIZE, %rdi
	jae	.Lelsewhere_\@
	RET
.Lelsewhere_\@:
	xorq	%rsp, %rdi
.endm

/* SMAP decides on a store to user space. */
.macro look_up size, reported_size, recall=bulkhead_recall
	pushq	%rsi
	pushq	%rax
	movl	$\size, %esi
	call	\recall
	testb	%al, %al
	jz	.Lunknown_\@
.Lallowed_\@:
	popq	%rax
	popq	%rsi
	RET
.Lunknown_\@:
	testq	%rdi, %rdi
	jns	.Lallowed_\@
	movl	$\reported_size, %esi
	leaq	3 * 8(%rsp), %rax
	call	ask_policy
	jmp	.Lallowed_\@
.endm

/*
 * Set ZF if the per-CPU offset in %rdi has a shortcut. That is the very offset, and an empty one
 * is an offset at which a store faults. If the task moves before its store, it writes the
 * same variable of another CPU.
 */
.macro test_percpu_shortcut size
.if \size == 4 || \size == 8
	pushq	%rax
	pushq	%rdi
	find_domain %rax
	andl	$8 * (NR_PERCPU_SHORTCUTS - 1), %edi
	movq	DOMAIN_PERCPU(%rax, %rdi), %rax
	popq	%rdi
.if \size == 4
	btcq	$NARROW_BIT, %rax
.endif
	cmpq	%rax, %rdi
	popq	%rax
.else
	testq	%rsp, %rsp
.endif
.endm

/* The direct map lies below the stacks, and so skips their test. */
.macro check size, reported_size
	cmpq	%rsp, %rdi
	jae	.Lhigh_\@
.Lnot_in_frames_\@:
	return_if_recent \size, 0
	return_if_recent \size, 1
	call	bulkhead_take_shortcut
	return_if_recent \size, 0
	return_if_on_stack
	pushq	%rdi
	subq	PER_CPU_VAR(this_cpu_off), %rdi
	test_percpu_shortcut \size
	popq	%rdi
	jne	.Lno_shortcut_\@
	RET
.Lno_shortcut_\@:
	look_up	\size, \reported_size
.Lhigh_\@:
	return_if_on_stack
	jmp	.Lnot_in_frames_\@
.endm

.macro check_percpu size, reported_size
	test_percpu_shortcut \size
	jne	.Lno_shortcut_\@
	RET
.Lno_shortcut_\@:
	addq	PER_CPU_VAR(this_cpu_off), %rdi
	look_up	\size, \reported_size
.endm

/* The value lies above the return address. Only one in the top 2 GiB can be code. */
.macro check_word how, is_percpu=0
	cmpq	$__START_KERNEL_map, 8(%rsp)
	jae	.Lmay_be_code_\@
.Lharmless_\@:
	\how	8, SIZE_OF_POINTER
.Lmay_be_code_\@:
	pushq	%rax
	pushq	%rdi
	movq	3 * 8(%rsp), %rdi
	call	bulkhead_is_harmless
	testb	%al, %al
	popq	%rdi
	popq	%rax
	jnz	.Lharmless_\@
.if \is_percpu
	addq	PER_CPU_VAR(this_cpu_off), %rdi
.endif
	look_up	8, SIZE_OF_POINTER, recall=never
.endm

/* bts and its kin can name any bit in memory. Its number lies above the return address. */
.macro check_bit size, load, shift
	pushq	%rax
	\load	2 * 8(%rsp), %rax
	sarq	$\shift, %rax
	leaq	(%rdi, %rax, \size), %rdi
	popq	%rax
	jmp	bulkhead_check_\size
.endm

/* For rep with %rcx elements at %rdi. This keeps %rdi. */
.macro check_string size
	/* A short fill from within the stack ends there, or in the guard. */
	cmpq	$PAGE_SIZE / 8, %rcx
	ja	.Llong_\@
	xorq	%rsp, %rdi
	cmpq	$STACK_SLOT_SIZE, %rdi
	jae	.Lelsewhere_\@
	xorq	%rsp, %rdi
	RET
.Lelsewhere_\@:
	xorq	%rsp, %rdi
.Llong_\@:
	testq	%rdi, %rdi
	jns	.Luser_\@
	pushq	%rsi
	pushq	%rax
	imulq	$\size, %rcx, %rsi
	jno	.Lcounted_\@
	movq	$-1, %rsi
.Lcounted_\@:
	leaq	3 * 8(%rsp), %rax
	call	bulkhead_check_range
	popq	%rax
	popq	%rsi
.Luser_\@:
	RET
.endm

/* The return address that is in question lies @depth bytes above this routine's own. */
.macro check_return depth
	pushq	%rax
	movq	SHADOW_OFFSET + \depth + 8(%rsp), %rax
	cmpq	%rax, \depth + 8(%rsp)
	popq	%rax
	jne	.Lwrong_\@
	RET
.Lwrong_\@:
	leaq	\depth(%rsp), %rdi
	movq	(%rsp), %rsi
	call	bulkhead_wrong_return_stub
	ud2
.endm

	.text

CHECK(1);	check 1, 1;	END(1)
CHECK(2);	check 2, 2;	END(2)
CHECK(4);	check 4, 4;	END(4)
CHECK(8);	check 8, 8;	END(8)
CHECK(16);	check 16, 16;	END(16)
CHECK(32);	check 32, 32;	END(32)
CHECK(64);	check 64, 64;	END(64)
CHECK(word);	check_word check;	END(word)

CHECK(percpu_1);	check_percpu 1, 1;	END(percpu_1)
CHECK(percpu_2);	check_percpu 2, 2;	END(percpu_2)
CHECK(percpu_4);	check_percpu 4, 4;	END(percpu_4)
CHECK(percpu_8);	check_percpu 8, 8;	END(percpu_8)
CHECK(percpu_16);	check_percpu 16, 16;	END(percpu_16)
CHECK(percpu_word);	check_word check_percpu, is_percpu=1;	END(percpu_word)

CHECK(bit_4);	check_bit 4, movslq, 5;	END(bit_4)
CHECK(bit_8);	check_bit 8, movq, 6;	END(bit_8)

CHECK(string_1);	check_string 1;	END(string_1)
CHECK(string_2);	check_string 2;	END(string_2)
CHECK(string_4);	check_string 4;	END(string_4)
CHECK(string_8);	check_string 8;	END(string_8)

CHECK(return);			check_return 8;		END(return)
CHECK(return_under_flags);	check_return 16;	END(return_under_flags)

/*
 * Set bulkhead_span for the bytes at %rdi, whose number lies above the return address. This
 * refuses nothing: if it cannot tell at once, each store has its own check.
 */
.macro span_if_recent n
	cmpq	RECENT_START(\n), %rdi
	jb	.Lbelow_\@
	addq	8(%rsp), %rdi
	cmpq	RECENT_END(\n), %rdi
	jbe	.Lis_writable
	subq	8(%rsp), %rdi
.Lbelow_\@:
.endm

CHECK(span)
	cmpq	%rsp, %rdi
	jae	.Lmay_be_frames
.Lnot_frames:
	span_if_recent 0
	span_if_recent 1
	call	bulkhead_take_shortcut
	span_if_recent 0
	movq	$0, PER_CPU_VAR(bulkhead_span)
	RET
.Lmay_be_frames:
	/* No span is longer than a guard. */
	xorq	%rsp, %rdi
	cmpq	$STACK_SLOT_SIZE, %rdi
	jb	.Lis_writable
	xorq	%rsp, %rdi
	jmp	.Lnot_frames
.Lis_writable:
	movq	$__START_KERNEL_map, PER_CPU_VAR(bulkhead_span)
	RET
END(span)

/* A function calls this first. It keeps the flags too. */
CHECK(in)
	pushq	8(%rsp)
	popq	SHADOW_OFFSET + 8(%rsp)
	RET
END(in)

/* %rdi is about to become the stack pointer. */
CHECK(stack)
	return_if_on_stack
	leaq	8(%rsp), %rsi
	call	bulkhead_wrong_stack_stub
	ud2
END(stack)

/* It stands in for each check when the monitor is off. */
SYM_FUNC_START(bulkhead_no_check)
	RET
SYM_FUNC_END(bulkhead_no_check)

/* Make the range from \start to \end the most recent one. See struct recent_range for the order. */
.macro make_recent start, end
	pushq	RECENT_START(0)
	pushq	RECENT_END(0)
	popq	RECENT_END(1)
	popq	RECENT_START(1)
	movq	\end, RECENT_END(0)
	movq	\start, RECENT_START(0)
.endm

/*
 * If %rdi is in a page of the module's, in a frame that has a shape or in a usual loan, make a
 * range there the most recent one. The module may write that, though it need not hold %rdi.
 */
SYM_FUNC_START(bulkhead_take_shortcut)
	pushq	%rax
	pushq	%rcx
	movq	%rdi, %rax
	subq	bulkhead_direct_map(%rip), %rax
	shrq	$PAGE_SHIFT, %rax
	cmpq	bulkhead_nr_frames(%rip), %rax
	jae	.Lno_frame
	movq	bulkhead_frame_shapes(%rip), %rcx
	movzbl	(%rcx, %rax), %ecx
	shll	$SHAPE_SHIFT, %ecx
	jnz	.Lhas_shape

	/* A holding is the address of the frame's mapping, and in its low bits the owner. */
	shlq	$HOLDING_SHIFT, %rax
	addq	bulkhead_holdings(%rip), %rax
	find_domain %rcx
	movq	DOMAIN_ID(%rcx), %rcx
	xorq	HOLDING_HELD(%rax), %rcx
	testl	$PAGE_SIZE - 1, %ecx
	jnz	.Lnone
	leaq	PAGE_SIZE(%rcx), %rax
	make_recent %rcx, %rax
.Lnone:
	popq	%rcx
	popq	%rax
	RET

.Lno_frame:
	movq	%rdi, %rax
	subq	bulkhead_stack_area(%rip), %rax
	cmpq	$STACK_AREA_SIZE, %rax
	jae	.Lnone
	call	bulkhead_recall_loan
	jmp	.Lnone

.Lhas_shape:
	movl	%edi, %eax
	andl	bulkhead_shapes + SHAPE_MASK(%rcx), %eax
	cmpl	bulkhead_shapes + SHAPE_USED(%rcx), %eax
	jae	.Lnone
	/* The fraction of offset / size, times size, is the offset in the object. */
	imull	bulkhead_shapes + SHAPE_INVERSE(%rcx), %eax
	imulq	bulkhead_shapes + SHAPE_SIZE(%rcx), %rax
	shrq	$32, %rax
	pushq	%rdx
	movq	bulkhead_shapes + SHAPE_LINK(%rcx), %rdx
	subq	%rax, %rdx
	addq	%rdi, %rdx
	shrl	$STRIPE_SHIFT, %eax
	andl	bulkhead_shapes + SHAPE_STRIPE_MASK(%rcx), %eax
	addl	bulkhead_shapes + SHAPE_FIRST(%rcx), %eax
	andl	$NR_RIGHTS - 1, %eax
	pushq	%rsi
	find_domain %rsi
	movq	DOMAIN_RIGHTS(%rsi, %rax, 8), %rsi
	cmpw	%cx, %si
	jne	.Lmay_be_current

	/* As is_free_object(), which decides if the link leads nowhere or nearby. */
	movq	%rdx, %rax
	bswapq	%rax
	xorq	(%rdx), %rax
	xorq	bulkhead_shapes + SHAPE_SECRET(%rcx), %rax
	jz	.Lno_rights
	xorq	%rdi, %rax
	shrq	$32, %rax
	jz	.Lno_rights

.Lhas_rights:
	movslq	%esi, %rax
	sarq	$16, %rax
	sarq	$32, %rsi
	addq	%rdx, %rax
	addq	%rdx, %rsi
	make_recent %rax, %rsi
.Lno_rights:
	popq	%rsi
	popq	%rdx
	popq	%rcx
	popq	%rax
	RET

/* A right to the running task alone has this shape's number, but with another bit set. */
.Lmay_be_current:
	orl	$ONLY_CURRENT, %ecx
	cmpw	%cx, %si
	jne	.Lno_rights
	movq	%rdx, %rax
	subq	bulkhead_shapes + SHAPE_LINK - ONLY_CURRENT(%rcx), %rax
	cmpq	PER_CPU_VAR(pcpu_hot + X86_current_task), %rax
	je	.Lhas_rights
	jmp	.Lno_rights
SYM_FUNC_END(bulkhead_take_shortcut)

SYM_FUNC_START_LOCAL(never)
	xorl	%eax, %eax
	RET
SYM_FUNC_END(never)

/*
 * Check %rsi bytes at %rdi, for a call by the module whose return address lies below %rax.
 * The callee may run on this stack, so that address is out of bounds.
 * Clobbers %rax and %rsi.
 */
SYM_FUNC_START(bulkhead_check_range)
	addq	%rdi, %rsi
	jc	.Lunknown
	cmpq	%rax, %rdi
	jb	.Lelsewhere
	xorq	%rsp, %rsi
	cmpq	$STACK_SLOT_SIZE, %rsi
	jae	1f
	RET
1:	xorq	%rsp, %rsi
.Lelsewhere:
	return_if_range_is_recent 0
	return_if_range_is_recent 1
	call	bulkhead_take_shortcut
	return_if_range_is_recent 0
	subq	%rdi, %rsi
	jz	.Lempty
	pushq	%rax
	call	bulkhead_recall
	testb	%al, %al
	popq	%rax
	jz	ask_policy
.Lempty:
	RET
.Lunknown:
	subq	%rdi, %rsi
	jmp	ask_policy
SYM_FUNC_END(bulkhead_check_range)

/* Call bulkhead_ask_policy(%rdi, %rsi, %rax) on the core's stack. */
SYM_FUNC_START_LOCAL(ask_policy)
.irp register, rdi, rsi, rdx, rcx, r8, r9, r10, r11
	pushq	%\register
.endr
	movq	%rax, %rdx
	call	bulkhead_policy_stub
.irp register, r11, r10, r9, r8, rcx, rdx, rsi, rdi
	popq	%\register
.endr
	RET
SYM_FUNC_END(ask_policy)
