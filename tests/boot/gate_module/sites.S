/* SPDX-License-Identifier: GPL-2.0-only */
/* The module's own privileged writes. Each returns 0, or -EIO if it faults. */
#include <linux/linkage.h>
#include <asm/asm.h>
#include <asm/errno.h>

.macro WRITE_AND_RETURN insn:vararg
1:	\insn
	mov	$0, %eax
	RET
2:	mov	$-EIO, %eax
	RET
	_ASM_EXTABLE(1b, 2b)
.endm

	.text
/* int own_wrmsr(u32 msr, u64 value) */
SYM_FUNC_START(own_wrmsr)
	mov	%edi, %ecx
	mov	%esi, %eax
	mov	%rsi, %rdx
	shr	$32, %rdx
	WRITE_AND_RETURN wrmsr
SYM_FUNC_END(own_wrmsr)

/* int own_cr0(u32 unused, u64 value) */
SYM_FUNC_START(own_cr0)
	mov	%rsi, %rdx
	WRITE_AND_RETURN mov %rdx, %cr0
SYM_FUNC_END(own_cr0)
