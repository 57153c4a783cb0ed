/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The privileged instructions of the PKS monitor, for assembly files. The
 * monitor holds each of these once, and the audit knows them by their bytes: any
 * change takes a new version number.
 *
 * A jump can land on the instruction itself, past whatever was checked before
 * it. So each checks again afterwards, with nothing but the registers that the
 * instruction used, and halts rather than go on.
 */
#ifndef BULKHEAD_GATE_MONITOR_H
#define BULKHEAD_GATE_MONITOR_H

#define BULKHEAD_MONITOR_VERSION	1

/* Each write follows `nopl BULKHEAD_WRITE_MARK(%rax)`. */
#define BULKHEAD_WRITE_MARK		(0x4d4b42 | BULKHEAD_MONITOR_VERSION << 24)

/* A policy branches to \label if the write is forbidden. */

/* On the way in: PKRS, with every key open. Clobbers %ecx. */
.macro require_open_pkrs label
	xor	$0x6e1, %ecx
	or	%eax, %ecx
	jnz	\label
.endm

/* On the way out: PKRS, with key 1 closed and key 2 read-only. Clobbers %ecx and %edx. */
.macro require_closed_pkrs label
	xor	$0x6e1, %ecx
	mov	%eax, %edx
	and	$0x3c, %edx
	xor	$0x2c, %edx
	or	%edx, %ecx
	jnz	\label
.endm

.macro forbid_pkrs label
	cmp	$0x6e1, %ecx
	je	\label
.endm

.macro require_wp label
	bt	$16, %rax
	jnc	\label
.endm

/* SMEP, SMAP and PKS stay on. VMX stays off, since a VM exit can load PKRS. */
.macro require_pinned_cr4 label
.irp bit, 20, 21, 24
	bt	$\bit, %rax
	jnc	\label
.endr
	bt	$13, %rax
	jc	\label
.endm

.macro checked_write name, instruction, policy
	nopl	BULKHEAD_WRITE_MARK(%rax)
	.globl	bulkhead_insn_\name
bulkhead_insn_\name:
	\instruction
.ifnb \policy
	\policy	.Lhalt_\name
	jmp	.Lchecked_\name
	.globl	bulkhead_halt_\name
bulkhead_halt_\name:
.Lhalt_\name:
	cli
	hlt
	jmp	.Lhalt_\name		/* an NMI ends hlt */
.Lchecked_\name:
.endif
.endm

.macro write_enter
	checked_write enter, "wrmsr", require_open_pkrs
.endm

.macro write_leave
	checked_write leave, "wrmsr", require_closed_pkrs
.endm

.macro write_msr
	checked_write msr, "wrmsr", forbid_pkrs
.endm

.macro write_cr0
	checked_write cr0, "mov %rax, %cr0", require_wp
.endm

.macro write_cr2
	checked_write cr2, "mov %rax, %cr2"
.endm

/* No check can follow this one: the next instruction is fetched through the new tables. */
.macro write_cr3
	checked_write cr3, "mov %rax, %cr3"
.endm

.macro write_cr4
	checked_write cr4, "mov %rax, %cr4", require_pinned_cr4
.endm

#endif
