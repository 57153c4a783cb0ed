/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The instruction gates. bulkhead-rewrite replaces each privileged instruction with a
 * call to one, by the convention in gate-stubs/convention.h.
 *
 * An instruction gate checks the operand, so that a bad one is refused and logged. It
 * is ordinary kernel code and opens no key; the monitor checks again after the write.
 * It leaves interrupts off, because the call site restores the flags.
 */
#include <linux/export.h>
#include <linux/linkage.h>
#include <asm/asm.h>
#include <asm/nospec-branch.h>
#include <asm/page_types.h>
#include <asm/percpu.h>
#include <asm/processor-flags.h>

#include "../gate-stubs/convention.h"
#include "../gate-stubs/monitor.h"
#include "../shared/msr_policy.h"
#include "../shared/state.h"

/*
 * The bare instruction, for use until lock-down and on a CPU without PKS. Lock-down
 * unmaps it with the rest of .head.text.
 */
.macro boot_gate name, instruction
	.pushsection .head.text, "ax"
SYM_FUNC_START_LOCAL(bulkhead_boot_\name)
1:	\instruction
	RET
2:	addq	$BULKHEAD_GATE_FAULT_SKIP, (%rsp)
	RET
	_ASM_EXTABLE(1b, 2b)
SYM_FUNC_END(bulkhead_boot_\name)
	.popsection
.endm

.macro gate_start name, number, instruction
	boot_gate \name, "\instruction"
SYM_FUNC_START(bulkhead_monitor_\name)
	nopl	BULKHEAD_GATE_MARK(%rax)
	cli
	cmpb	$0, bulkhead_locked(%rip)
	je	bulkhead_boot_\name
	incq	PER_CPU_VAR(bulkhead_gate_counts + INSN_GATE_COUNT_SIZE * \number)
.endm

.macro gate_end name
SYM_FUNC_END(bulkhead_monitor_\name)
EXPORT_SYMBOL(bulkhead_monitor_\name)
.endm

/* Call \function(\number, %rax, %rcx, %rdx, return address). ZF is set if it says false. */
.macro call_c function, number
.irp register, rax, rcx, rdx, rsi, rdi, r8, r9, r10, r11
	pushq	%\register
.endr
	movq	9 * 8(%rsp), %r8
	xchgq	%rcx, %rdx
	movq	%rax, %rsi
	movl	$\number, %edi
	call	\function
	testb	%al, %al
.irp register, r11, r10, r9, r8, rdi, rsi, rdx, rcx, rax
	popq	%\register
.endr
.endm

.macro register_gate name, number, instruction, policy, write
	gate_start \name, \number, "\instruction"
.ifnb \policy
	\policy	.Lforbidden_\name
.endif
.Lwrite_\name:
	call	\write
	jnc	gate_return
	jmp	gate_fault
.ifnb \policy
.Lforbidden_\name:
	call_c	bulkhead_refuse_write, \number
	jz	.Lwrite_\name
	jmp	gate_fault
.endif
	gate_end \name
.endm

/* The descriptor tables never move after lock-down, so their instructions are emulated. */
.macro table_gate name, number
	gate_start \name, \number, "\name (%rax)"
	call_c	bulkhead_emulate_table_register, \number
	jnz	gate_return
	jmp	gate_fault
	gate_end \name
.endm

/* With fixed roots there is no write, and the gate does not come back here. */
.macro require_pgd forbidden
	cmpb	$0, bulkhead_has_fixed_roots(%rip)
	je	.Lwritten_\@
	call_c	bulkhead_emulate_cr3, BULKHEAD_INSN_CR3
	jnz	gate_return
	jmp	gate_fault
.Lwritten_\@:
	pushq	%rdx
	movq	%rax, %rdx
	btrq	$X86_CR3_PCID_NOFLUSH_BIT, %rdx
	shrq	$PAGE_SHIFT, %rdx
	cmpq	bulkhead_nr_frames(%rip), %rdx
	jb	.Lin_ram_\@
	xorl	%edx, %edx			/* frame 0 is the firmware's */
.Lin_ram_\@:
	shlq	$FRAME_WORD_SHIFT, %rdx
	addq	bulkhead_frames(%rip), %rdx
	cmpb	$FRAME_PGD, (%rdx)
	popq	%rdx
	jne	\forbidden
.endm

	.text

	register_gate wrmsr, BULKHEAD_INSN_WRMSR, "wrmsr", require_allowed_msr, bulkhead_write_msr
	register_gate cr0, BULKHEAD_INSN_CR0, "movq %rax, %cr0", require_wp, bulkhead_write_cr0
	register_gate cr2, BULKHEAD_INSN_CR2, "movq %rax, %cr2", , bulkhead_write_cr2
	register_gate cr3, BULKHEAD_INSN_CR3, "movq %rax, %cr3", require_pgd, bulkhead_write_cr3
	register_gate cr4, BULKHEAD_INSN_CR4, "movq %rax, %cr4", require_pinned_cr4, \
		      bulkhead_write_cr4
	table_gate sgdt, BULKHEAD_INSN_SGDT
	table_gate sidt, BULKHEAD_INSN_SIDT
	table_gate lgdt, BULKHEAD_INSN_LGDT
	table_gate lidt, BULKHEAD_INSN_LIDT

SYM_FUNC_START_LOCAL(gate_fault)
	addq	$BULKHEAD_GATE_FAULT_SKIP, (%rsp)
	jmp	gate_return
SYM_FUNC_END(gate_fault)

SYM_FUNC_START_LOCAL(gate_return)
	pushq	%rdx
	movl	PER_CPU_VAR(pcpu_hot + PCPU_HOT_CPU_NUMBER), %edx
	btl	%edx, bulkhead_deferred_nmis(%rip)
	popq	%rdx
	jc	1f
	RET
1:	call_c	bulkhead_raise_deferred_nmi, 0
	RET
SYM_FUNC_END(gate_return)
