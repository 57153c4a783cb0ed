/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Instructions that hide a wrmsr (0f 30) and may fault. No encoding of the same
 * length is clean, so the rewriter has to move each one to a trampoline.
 */
#include <linux/linkage.h>
#include <asm/asm.h>
#include <asm/processor-flags.h>

/* In the order of register_names[] in main.c. */
#define SEEDED	rax, rbx, rcx, rdx, rsi, rbp, r8, r9, r10, r11, r12, r13, r14, r15

/*
 * bool name(const void *operand)
 *
 * Run one instruction with every register and flag live, and store them all in
 * snapshot[]. Returns whether it faulted.
 *
 * RET comes last, so a trampoline that follows the function and lacks its own
 * ORC entry cannot inherit the right one by luck.
 */
.macro SITE name, insn:vararg
SYM_FUNC_START(\name)
	.irp reg, rbx, rbp, r12, r13, r14, r15
	push	%\reg
	.endr
	push	$0			/* the return value */

	.set seed, 0
	.irp reg, SEEDED
	.set seed, seed + 0x0101010101010101
	movabs	$seed, %\reg
	.endr
	push	$(X86_EFLAGS_IF | X86_EFLAGS_CF | X86_EFLAGS_SF | X86_EFLAGS_OF)
	popf

1:	\insn
	jmp	3f
2:	movb	$1, (%rsp)
	_ASM_EXTABLE(1b, 2b)

3:	.set slot, 0
	.irp reg, SEEDED, rdi
	mov	%\reg, snapshot + slot(%rip)
	.set slot, slot + 8
	.endr
	pushf
	pop	%rax
	mov	%rax, snapshot + slot(%rip)

	.irp reg, rax, r15, r14, r13, r12, rbp, rbx
	pop	%\reg
	.endr
	RET
SYM_FUNC_END(\name)
.endm

	.text
SITE	site_displacement,	movl 0x300f(%rdi), %eax
SITE	site_immediate,		cmpl $0x300f, (%rdi)
