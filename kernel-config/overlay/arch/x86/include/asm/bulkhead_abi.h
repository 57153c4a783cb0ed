/* SPDX-License-Identifier: GPL-2.0-only */
/* What the kernel can ask of the monitor. The monitor trusts none of it. */
#ifndef _ASM_X86_BULKHEAD_ABI_H
#define _ASM_X86_BULKHEAD_ABI_H

#define MSR_IA32_PKRS		0x6e1
#define X86_CR4_PKS		(1 << 24)

#define BULKHEAD_KEY_CORE	0
#define BULKHEAD_KEY_TEXT	1
#define BULKHEAD_KEY_MONITOR	2
#define BULKHEAD_KEY_TRANSIT	3	/* IST stacks, which every compartment may write */
#define BULKHEAD_KEY_PARKED	4	/* compartments that have no key just now */
#define BULKHEAD_FIRST_KEY	5
#define BULKHEAD_FIRST_SEALED	14
#define BULKHEAD_NR_KEYS	16

#define PKRS_NO_ACCESS(key)	(3 << (2 * (key)))
#define PKRS_NO_WRITE(key)	(2 << (2 * (key)))

#define BULKHEAD_PKRS_MONITOR	0
#define BULKHEAD_PKRS_CORE	(PKRS_NO_ACCESS(BULKHEAD_KEY_TEXT) | \
				 PKRS_NO_WRITE(BULKHEAD_KEY_MONITOR) | \
				 BULKHEAD_PKRS_SEALED)
#define BULKHEAD_PKRS_SEALED	0xa0000000

/* The requests that assembly makes. Their comments read as in enum bulkhead_request. */
#define BULKHEAD_ENTER		64	/* enter: replies with the function to call */
#define BULKHEAD_LEAVE		65	/* leave: replies with the core's stack pointer */
#define BULKHEAD_SUSPEND	66	/* suspend: replies with the core's stack pointer */
#define BULKHEAD_RESUME		67	/* resume: continues after an exit or a trap */
#define BULKHEAD_STOP		68	/* stop: stop every CPU, and say why on the console */

/* The reasons to stop. The first five are those of gate-stubs/monitor.h, in its order. */
#define BULKHEAD_STOP_ENTER	0
#define BULKHEAD_STOP_LEAVE	1
#define BULKHEAD_STOP_PKRS	2
#define BULKHEAD_STOP_CR0	3
#define BULKHEAD_STOP_CR4	4
#define BULKHEAD_STOP_MSR	5
#define BULKHEAD_STOP_TRAP	6
#define BULKHEAD_STOP_IOMMU	7

/*
 * The monitor runs with interrupts off, so a request does a bounded amount of work. One that
 * names pages takes at most these many, and one that moves a key fails with -EAGAIN until done.
 */
#define BULKHEAD_TEXT_STEP	16
#define BULKHEAD_KEY_STEP	64

/* The switch gate by which a compartment returns from any entry. */
#define BULKHEAD_RETURN_GATE	0

/*
 * A confined module's exit stub pushes either a function pointer or the number of a
 * switch gate. The number has these bits flipped, so that a null pointer is not taken
 * for a number. bulkhead_exit_gate flips them back, and so flips them in a pointer.
 */
#define BULKHEAD_GATE_TAG	0x7f000000

/* The protections that bulkhead.weaken= takes away, to show that their tests can fail. */
#define BULKHEAD_WEAK_KEYS	0x01
#define BULKHEAD_WEAK_TABLES	0x02
#define BULKHEAD_WEAK_XOM	0x04
#define BULKHEAD_WEAK_SCAN	0x08
#define BULKHEAD_WEAK_REGISTERS	0x10
#define BULKHEAD_WEAK_RECHECKS	0x20
#define BULKHEAD_WEAK_NMI	0x40
#define BULKHEAD_WEAK_CREDENTIALS 0x80
#define BULKHEAD_WEAK_CONSTANTS	0x100
#define BULKHEAD_WEAK_RESTART	0x200
#define BULKHEAD_WEAK_SITES	0x400
#define BULKHEAD_WEAK_DMA	0x800

/* The instruction gates, as indices into bulkhead_gate_counts. */
#define BULKHEAD_INSN_WRMSR	0
#define BULKHEAD_INSN_CR0	1
#define BULKHEAD_INSN_CR2	2
#define BULKHEAD_INSN_CR3	3
#define BULKHEAD_INSN_CR4	4
#define BULKHEAD_INSN_SGDT	5
#define BULKHEAD_INSN_SIDT	6
#define BULKHEAD_INSN_LGDT	7
#define BULKHEAD_INSN_LIDT	8
#define BULKHEAD_NR_INSN_GATES	9

#define INSN_GATE_COUNT_SIZE	8

#ifndef __ASSEMBLY__

#include <linux/build_bug.h>
#include <linux/instruction_pointer.h>
#include <linux/types.h>

/* Each comment starts with the member of union bulkhead_args that the request reads. */
enum bulkhead_request {
	/* Enter the monitor and leave it again. */
	BULKHEAD_PING,

	/* update: change one PTE, of any level. Replies with its old value. */
	BULKHEAD_UPDATE,
	/* Make the runs of updates that wait in this CPU's mailbox. */
	BULKHEAD_UPDATE_BATCH,
	/* table: turn a spare table from the pool into a PGD, or a user table below it. */
	BULKHEAD_MAKE_TABLE,
	/* table: take its level from a user table that nothing links to. */
	BULKHEAD_RETIRE,
	/* table: make a retired table spare, once every CPU has flushed its TLB. */
	BULKHEAD_RECYCLE,

	/* freeze: make module pages neither executable nor, for the kernel, writable. */
	BULKHEAD_FREEZE,
	/* Flush this CPU's TLB. Every CPU must, between a freeze and a seal or release. */
	BULKHEAD_FLUSH,
	/* text: scan frozen pages and make them executable, if code of any origin may run. */
	BULKHEAD_SEAL,
	/* text: wipe frozen pages and give them back to the core. */
	BULKHEAD_RELEASE,
	/* code: scan the BPF JIT's output in this CPU's mailbox, and put it in one of its pages. */
	BULKHEAD_WRITE_CODE,

	/* words: set the three TLS descriptors in this CPU's GDT. */
	BULKHEAD_LOAD_TLS,

	/* patch.site: reply with the site's size, and above that the opcode of a jcc. */
	BULKHEAD_DESCRIBE_SITE,
	/* patch: put int3 on a site, and remember its new bytes. */
	BULKHEAD_BEGIN_PATCH,
	/* Write all bytes except the first of every patch that has begun. */
	BULKHEAD_PATCH_TAILS,
	/* Write the rest of every patch that has begun. */
	BULKHEAD_PATCH_HEADS,

	/* report: log a violation that was stopped outside the monitor. */
	BULKHEAD_REPORT,
	/* report: log such a violation with the note in this CPU's mailbox. */
	BULKHEAD_REPORT_NOTE,

	/* load: record where a compartment's text lies. */
	BULKHEAD_LOAD,
	/* gate: give a switch gate its target, if the policy allows that target. */
	BULKHEAD_REGISTER,
	/* unload: remove a compartment's switch gates, and disown all its pages. */
	BULKHEAD_UNLOAD,
	/* abandon: the call on this private stack will never return. */
	BULKHEAD_ABANDON,
	/* claim: put a compartment's key on pages. */
	BULKHEAD_CLAIM,
	/* disown: give a compartment's frames back to the core. */
	BULKHEAD_DISOWN,
	/* wipe: zero part of a sealed compartment's page. */
	BULKHEAD_WIPE,

	/* audit: add the text in this CPU's mailbox to the journal. */
	BULKHEAD_APPEND_AUDIT,

	/* table: give this CPU's fixed root the user half of a PGD, by its physical address. */
	BULKHEAD_SWITCH_ROOT,

	/* module: start to check frozen text against a frozen copy of its module's file. */
	BULKHEAD_BEGIN_MODULE,
	/* Go on with that, and fail with -EAGAIN until it is sealed. The mailbox has the signature. */
	BULKHEAD_ADMIT_MODULE,

	/* update: set a PTE of an IOMMU to @set, if it holds @keep. Replies with its old value. */
	BULKHEAD_SET_DMA_PTE,
	/* wide: set a root entry, a context entry or an interrupt's entry of an IOMMU. */
	BULKHEAD_SET_IOMMU_ENTRY,
	/* wide: have the IOMMU whose registers are at @address carry out an invalidation. */
	BULKHEAD_INVALIDATE_IOMMU,
	/* wide: write @low to a register by which an IOMMU reports faults. */
	BULKHEAD_WRITE_IOMMU_REGISTER,

	/* secret: let only this address space map a frame, and let it do so at this address. */
	BULKHEAD_KEEP_SECRET,
	/* secret.pfn: wipe a secret frame that is no longer mapped, and make it plain. */
	BULKHEAD_WIPE_SECRET,

	/* record.address: protect a page of credentials, groups or a user namespace. */
	BULKHEAD_SEAL_RECORD,
	/* record: change such a page, from this CPU's mailbox. */
	BULKHEAD_WRITE_RECORD,
	/* record.address: give such a page back to the core. */
	BULKHEAD_UNSEAL_RECORD,
};

/*
 * The arguments of a request, which travel in %rsi, %rdx and %rcx. Every member
 * fills all three words, so that an initialiser leaves none of them undefined.
 */
union bulkhead_args {
	u64 words[3];

	/* @entry is an address in the direct map. See updated_entry() for the rest. */
	struct { u64 entry, keep, set; } update;
	struct { u64 address, type, unused; } table;
	struct { u64 start, pages, is_for_jit; } text;
	struct { u64 start, pages, is_file; } freeze;
	struct { u64 address, size, unused; } code;
	struct { u64 site, bytes, size; } patch;
	struct { u64 kind, address, value; } report;
	/* Each text is start << 32 | end, of the low halves of the two addresses. */
	struct { u64 compartment, core_text, init_text; } load;
	struct { u64 compartment, number, target; } gate;
	struct { u64 compartment, unused[2]; } unload;
	struct { u64 stack, unused[2]; } abandon;
	struct { u64 compartment, start, pages; } claim;
	struct { u64 pfn, pages, unused; } disown;
	struct { u64 address, size, unused; } wipe;
	struct { u64 address, words, unused; } record;
	struct { u64 type, flags, length; } audit;
	/* @size leaves out the signature. @texts is the low halves of core << 32 | init. */
	struct { u64 file, size, texts; } module;
	struct { u64 address, low, high; } wide;
	struct { u64 pfn, pgd, address; } secret;
	/* The values are %rax and %rcx after a write, or the vector and the address of a trap. */
	struct { u64 reason, values[2]; } stop;

	struct { u64 gate, frame, core_sp; } enter;
	struct { u64 gate, frame, unused; } leave;
	struct { u64 ip, error_code, unused; } suspend;
	/* @core_sp is 0 when the compartment resumes after a trap. */
	struct { u64 stack, unused, core_sp; } resume;
};

static_assert(sizeof(union bulkhead_args) == 3 * sizeof(u64));

/* The journal stores these numbers: add only at the end. */
enum bulkhead_violation {
	BULKHEAD_STORE,
	BULKHEAD_READ,
	BULKHEAD_BAD_MSR,
	BULKHEAD_BAD_CR0,
	BULKHEAD_BAD_CR4,
	BULKHEAD_BAD_PGD,
	BULKHEAD_BAD_DESCRIPTORS,
	BULKHEAD_BAD_TABLE,
	BULKHEAD_EXECUTABLE,
	BULKHEAD_ALIAS,
	BULKHEAD_PINNED,
	BULKHEAD_BAD_ENTRY,
	BULKHEAD_SEQUENCE,
	BULKHEAD_BAD_SITE,
	BULKHEAD_STALE_TLB,
	BULKHEAD_BAD_CALL,
	BULKHEAD_BAD_FREE,
	BULKHEAD_BAD_RETURN,
	BULKHEAD_BAD_ARGUMENT,
	BULKHEAD_BAD_GATE,
	BULKHEAD_BAD_TRANSFER,
	BULKHEAD_OVERFLOW,
	BULKHEAD_BAD_REQUEST,
	BULKHEAD_BAD_CREDENTIALS,
	BULKHEAD_UNSIGNED,
	BULKHEAD_BAD_DMA,
	BULKHEAD_BAD_SECRET,
	BULKHEAD_NR_VIOLATIONS,
};

/* The monitor returns this in %rax and %rdx. A refusal is -EPERM, and has been logged. */
struct bulkhead_reply {
	long error;
	u64 value;
};

/* A larger reply would be returned in memory, where assembly does not look. */
static_assert(sizeof(struct bulkhead_reply) == 2 * sizeof(u64));

struct bulkhead_reply bulkhead_call(enum bulkhead_request request, u64 word0, u64 word1, u64 word2,
				    unsigned long ip);

/*
 * Call the monitor, from any context, once bulkhead_active(). The arguments after
 * @request initialise a union bulkhead_args:
 *
 *	bulkhead_request(BULKHEAD_FREEZE, .text.start = start, .text.pages = pages);
 *
 * The log blames a refusal on the place of the call, or on @ip.
 */
#define bulkhead_request(request, ...) bulkhead_request_from(_THIS_IP_, request, __VA_ARGS__)

#define bulkhead_request_from(ip, request, ...) ({					\
	const union bulkhead_args __args = { __VA_ARGS__ };				\
											\
	bulkhead_call(request, __args.words[0], __args.words[1], __args.words[2], ip);	\
})

#endif /* __ASSEMBLY__ */

#endif /* _ASM_X86_BULKHEAD_ABI_H */
