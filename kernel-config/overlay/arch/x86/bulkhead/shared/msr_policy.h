/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The MSRs that a running kernel may write, for assembly files. It is a list of
 * what is known to be harmless, because so much else is not: MSRs set the entry
 * points, move the APIC over RAM, and aim tracing and hypervisor writes at
 * physical addresses. The most used come first.
 */
#ifndef _BULKHEAD_MSR_POLICY_H
#define _BULKHEAD_MSR_POLICY_H

#include <asm/msr-index.h>

/* asm/apicdef.h has these, but only for C. */
#define X2APIC_FIRST	0x800
#define X2APIC_ICR	0x830
#define ICR_MODE_HIGH	0x400
#define ICR_MODE_LOW	0x300

/* Their drivers define these, or compute them. */
#define UNCORE_FIRST		0x2000	/* all uncore PMUs of Alder Lake, Sapphire Rapids and later */
#define UNCORE_COUNT		0x2000
#define MTRR_VARIABLE_FIRST	0x200
#define RESCTRL_MASKS_END	0xd90

.macro allow_msrs label, first, count=1
	cmpl	$\first, %ecx
.if \count == 1
	je	\label
.else
	jb	.Lbelow_\@
	cmpl	$(\first + \count), %ecx
	jb	\label
.Lbelow_\@:
.endif
.endm

/* Branch to \forbidden unless %ecx may be set to %edx:%eax. Changes only the flags. */
.macro require_allowed_msr forbidden
	allow_msrs .Lallowed_\@, MSR_IA32_TSC_DEADLINE

	/* INIT and SIPI, delivery modes 5 and 6, would restart a CPU without its keys. */
	cmpl	$X2APIC_ICR, %ecx
	jne	.Lnot_icr_\@
	testl	$ICR_MODE_HIGH, %eax
	jz	.Lallowed_\@
	testl	$ICR_MODE_LOW, %eax
	jz	.Lallowed_\@
	jmp	\forbidden
.Lnot_icr_\@:
	allow_msrs .Lallowed_\@, X2APIC_FIRST, 0x40

	/* The state of a task */
	allow_msrs .Lallowed_\@, MSR_FS_BASE
	allow_msrs .Lallowed_\@, MSR_KERNEL_GS_BASE
	allow_msrs .Lallowed_\@, MSR_IA32_SPEC_CTRL, 2		/* and PRED_CMD */
	allow_msrs .Lallowed_\@, MSR_IA32_FLUSH_CMD
	allow_msrs .Lallowed_\@, MSR_IA32_XFD, 2
	allow_msrs .Lallowed_\@, MSR_MISC_FEATURES_ENABLES
	allow_msrs .Lallowed_\@, MSR_TEST_CTRL
	allow_msrs .Lallowed_\@, MSR_IA32_U_CET
	allow_msrs .Lallowed_\@, MSR_IA32_PL3_SSP
	allow_msrs .Lallowed_\@, MSR_IA32_PASID

	/* Shares of the cache and of memory bandwidth */
	allow_msrs .Lallowed_\@, MSR_IA32_QM_EVTSEL, (RESCTRL_MASKS_END - MSR_IA32_QM_EVTSEL)
	allow_msrs .Lallowed_\@, MSR_IA32_L3_QOS_CFG, 2		/* and L2 */
	allow_msrs .Lallowed_\@, MSR_MISC_FEATURE_CONTROL	/* prefetchers */

	/* Performance counters, except those that record to memory */
	allow_msrs .Lallowed_\@, MSR_IA32_PERFCTR0, 10
	allow_msrs .Lallowed_\@, MSR_P6_EVNTSEL0, 10
	allow_msrs .Lallowed_\@, MSR_IA32_PMC0, 10
	allow_msrs .Lallowed_\@, MSR_CORE_PERF_FIXED_CTR0, 7
	allow_msrs .Lallowed_\@, MSR_CORE_PERF_FIXED_CTR_CTRL, 4	/* and the global ones */
	allow_msrs .Lallowed_\@, MSR_OFFCORE_RSP_0, 2
	allow_msrs .Lallowed_\@, MSR_SNOOP_RSP_0, 2
	allow_msrs .Lallowed_\@, MSR_PEBS_LD_LAT_THRESHOLD, 2	/* and PEBS_FRONTEND: filters */
	allow_msrs .Lallowed_\@, MSR_IA32_PMC_V6_GP0_CTR, 0x100
	allow_msrs .Lallowed_\@, UNCORE_FIRST, UNCORE_COUNT
	allow_msrs .Lallowed_\@, MSR_PERF_METRICS
	allow_msrs .Lallowed_\@, MSR_IA32_DEBUGCTLMSR

	/* Power, thermal management and machine checks */
	allow_msrs .Lallowed_\@, MSR_IA32_PERF_CTL, 4		/* to THERM_STATUS */
	allow_msrs .Lallowed_\@, MSR_IA32_ENERGY_PERF_BIAS, 3	/* and the package's thermal MSRs */
	allow_msrs .Lallowed_\@, MSR_HWP_INTERRUPT, 5		/* to HWP_STATUS */
	allow_msrs .Lallowed_\@, MSR_PM_ENABLE
	allow_msrs .Lallowed_\@, MSR_IA32_POWER_CTL
	allow_msrs .Lallowed_\@, MSR_PKG_CST_CONFIG_CONTROL
	allow_msrs .Lallowed_\@, MSR_IA32_TEMPERATURE_TARGET
	/* RAPL's limits. The MSR just below them is DS_AREA. */
	allow_msrs .Lallowed_\@, MSR_VR_CURRENT_CONFIG, (0x660 - MSR_VR_CURRENT_CONFIG)
	allow_msrs .Lallowed_\@, MSR_IA32_UMWAIT_CONTROL
	allow_msrs .Lallowed_\@, MSR_IA32_TSC_ADJUST
	allow_msrs .Lallowed_\@, MSR_IA32_MCG_STATUS, 2		/* and MCG_CTL */
	allow_msrs .Lallowed_\@, MSR_IA32_MCG_EXT_CTL
	allow_msrs .Lallowed_\@, MSR_IA32_MC0_CTL, 0x80
	allow_msrs .Lallowed_\@, MSR_IA32_MC0_CTL2, 0x20

	/* Memory types: the MTRRs, and PAT among them */
	allow_msrs .Lallowed_\@, MTRR_VARIABLE_FIRST, (MSR_IA32_CR_PAT + 1 - MTRR_VARIABLE_FIRST)
	allow_msrs .Lallowed_\@, MSR_MTRRdefType

	/* A panic clears this on every CPU that has SVM. */
	cmpl	$MSR_VM_HSAVE_PA, %ecx
	jne	\forbidden
	testl	%eax, %eax
	jnz	\forbidden
	testl	%edx, %edx
	jnz	\forbidden
.Lallowed_\@:
.endm

#endif /* _BULKHEAD_MSR_POLICY_H */
