/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Every privileged instruction that is left in the kernel after lock-down.
 *
 * Returns are bare, because a return thunk lies outside the monitor. No CPU with
 * PKS is known to need one.
 */
#include <linux/linkage.h>
#include <asm/asm.h>
#include <asm/processor-flags.h>
#include <asm/segment.h>

#include "../gate-stubs/monitor.h"
#include "../shared/msr_policy.h"
#include "../shared/state.h"

	.text

/*
 * struct bulkhead_reply bulkhead_enter(request, word0, word1, word2, caller)
 *
 * A jump can land on the wrmsr, so what follows it relies on no register, flag,
 * stack or segment base. The CPU's number comes from the GDT, which is protected.
 */
SYM_FUNC_START(bulkhead_enter)
	movq	%rdx, %r10
	movq	%rcx, %r11
.Lenter:
	movl	$MSR_IA32_PKRS, %ecx
	movl	$BULKHEAD_PKRS_MONITOR, %eax
	xorl	%edx, %edx
	write_enter
	cli
	cld

	movl	$__CPUNODE_SEG, %r9d
	lsl	%r9d, %r9d
	andl	$VDSO_CPUNODE_MASK, %r9d
	shlq	$MONITOR_CPU_SHIFT, %r9
	addq	bulkhead_cpus(%rip), %r9
	movq	%rsp, %rax
	leaq	1 << MONITOR_CPU_SHIFT(%r9), %rsp
	pushq	%rax
	pushq	%r9

	movq	%r10, %rdx
	movq	%r11, %rcx
	call	monitor_dispatch
	movq	%rax, %r10
	movq	%rdx, %r11

	popq	%r9
	popq	%rsp
	movl	$MSR_IA32_PKRS, %ecx
	movl	MONITOR_CPU_PKRS(%r9), %eax
	xorl	%edx, %edx
	write_leave
	movq	%r10, %rax
	movq	%r11, %rdx
	ret
	int3
SYM_FUNC_END(bulkhead_enter)

/* A check has failed, for the reason in %esi. This needs no stack, and never returns. */
SYM_CODE_START(bulkhead_stop)
	movl	$BULKHEAD_STOP, %edi
	movq	%rax, %r10
	movq	%rcx, %r11
	jmp	.Lenter
SYM_CODE_END(bulkhead_stop)

/*
 * The writes below need no key opened, only interrupts off. They take their operands
 * as the instruction gates do, keep every register, and set the carry flag if the
 * write faulted.
 */
.macro may_fault name
	_ASM_EXTABLE(bulkhead_insn_\name, .Lfaulted)
.endm

.macro succeed
	clc
	ret
	int3
.endm

SYM_FUNC_START(monitor_write_msr)
	movl	%edi, %ecx
	movl	%esi, %eax
	xorl	%edx, %edx
SYM_INNER_LABEL(bulkhead_write_msr, SYM_L_GLOBAL)
	write_msr
	may_fault msr
	require_allowed_msr bulkhead_halt_policy
	succeed
SYM_INNER_LABEL(bulkhead_halt_policy, SYM_L_GLOBAL)
	movl	$BULKHEAD_STOP_MSR, %esi
	{disp32} jmp bulkhead_stop
	succeed					/* only if bulkhead.weaken removed the halt */
SYM_FUNC_END(monitor_write_msr)

SYM_FUNC_START(bulkhead_write_cr0)
	write_cr0
	may_fault cr0
	succeed
SYM_FUNC_END(bulkhead_write_cr0)

SYM_FUNC_START(bulkhead_write_cr2)
	write_cr2
	succeed
SYM_FUNC_END(bulkhead_write_cr2)

SYM_FUNC_START(bulkhead_write_cr3)
	write_cr3
	may_fault cr3
	succeed
SYM_FUNC_END(bulkhead_write_cr3)

SYM_FUNC_START(monitor_write_cr4)
	movq	%rdi, %rax
SYM_INNER_LABEL(bulkhead_write_cr4, SYM_L_GLOBAL)
	write_cr4
	may_fault cr4
	succeed
.Lfaulted:
	stc
	ret
	int3
SYM_FUNC_END(monitor_write_cr4)
