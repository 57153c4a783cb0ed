/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The privileged instructions of the PKS monitor, for assembly files. The
 * monitor holds each of these once, and the audit knows them by their bytes: any
 * change takes a new version number.
 *
 * A jump can land on the instruction itself, past whatever was checked before
 * it. So each checks again afterwards, with nothing but the registers that the
 * instruction used, and goes to bulkhead_stop rather than go on. The bytes that
 * the audit knows end with the opcode of that jump.
 */
#ifndef BULKHEAD_GATE_MONITOR_H
#define BULKHEAD_GATE_MONITOR_H

#define BULKHEAD_MONITOR_VERSION	2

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

/*
 * SMEP, SMAP and PKS stay on. VMX and SMX stay off, since they can start code without the
 * keys, and so does FRED, which delivers traps without the IDT.
 */
.macro require_pinned_cr4 label
.irp bit, 20, 21, 24
	bt	$\bit, %rax
	jnc	\label
.endr
.irp bit, 13, 14, 32
	bt	$\bit, %rax
	jc	\label
.endr
.endm

/* bulkhead_stop gets \reason, one of BULKHEAD_STOP_*, in %esi. */
.macro checked_write name, instruction, policy, reason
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
	mov	$\reason, %esi
	{disp32} jmp bulkhead_stop
.Lchecked_\name:
.endif
.endm

.macro write_enter
	checked_write enter, "wrmsr", require_open_pkrs, 0
.endm

.macro write_leave
	checked_write leave, "wrmsr", require_closed_pkrs, 1
.endm

.macro write_msr
	checked_write msr, "wrmsr", forbid_pkrs, 2
.endm

.macro write_cr0
	checked_write cr0, "mov %rax, %cr0", require_wp, 3
.endm

.macro write_cr2
	checked_write cr2, "mov %rax, %cr2"
.endm

/*
 * No check can follow this one: the next instruction is fetched through the new tables.
 * So lock-down erases it, unless the kernel was told to keep PCID.
 */
.macro write_cr3
	checked_write cr3, "mov %rax, %cr3"
.endm

.macro write_cr4
	checked_write cr4, "mov %rax, %cr4", require_pinned_cr4, 4
.endm

#endif
