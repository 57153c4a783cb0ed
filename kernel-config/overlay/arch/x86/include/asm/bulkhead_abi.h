/* SPDX-License-Identifier: GPL-2.0-only */
/* What the kernel can ask of the monitor. The monitor trusts none of it. */
#ifndef _ASM_X86_BULKHEAD_ABI_H
#define _ASM_X86_BULKHEAD_ABI_H

#define MSR_IA32_PKRS		0x6e1
#define X86_CR4_PKS		(1 << 24)

#define BULKHEAD_KEY_CORE	0
#define BULKHEAD_KEY_TEXT	1
#define BULKHEAD_KEY_MONITOR	2
#define BULKHEAD_KEY_TRANSIT	3	/* where the CPU pushes an NMI, whoever runs */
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

/* These come from assembly. */
#define BULKHEAD_ENTER		64	/* (gate, frame, core stack): gives the function */
#define BULKHEAD_LEAVE		65	/* (gate, frame): gives the core stack */
#define BULKHEAD_SUSPEND	66	/* (ip, error code): gives the core stack */
#define BULKHEAD_RESUME		67	/* (stack, -, core stack, or 0 after a trap) */

/* The gate that pairs with every entry. */
#define BULKHEAD_RETURN_GATE	0

/*
 * A stub pushes either a function pointer or a gate's number. The number has these
 * bits flipped, so that a null pointer is not taken for one. The exit gate flips
 * them back, and so flips them in a pointer.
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

/* The gates, in the order of their counters. */
#define BULKHEAD_GATE_WRMSR	0
#define BULKHEAD_GATE_CR0	1
#define BULKHEAD_GATE_CR2	2
#define BULKHEAD_GATE_CR3	3
#define BULKHEAD_GATE_CR4	4
#define BULKHEAD_GATE_SGDT	5
#define BULKHEAD_GATE_SIDT	6
#define BULKHEAD_GATE_LGDT	7
#define BULKHEAD_GATE_LIDT	8
#define BULKHEAD_NR_GATES	9

#ifndef __ASSEMBLY__

#include <linux/types.h>

enum bulkhead_request {
	/* Nothing: enter and leave. */
	BULKHEAD_PING,

	/* (entry, keep, set): *entry = (*entry & keep) | set. Gives the old value. */
	BULKHEAD_UPDATE,
	/* (count): that many updates, from this CPU's mailbox. */
	BULKHEAD_UPDATE_BATCH,
	/* (table): make a root of an unused table from the pool. */
	BULKHEAD_MAKE_ROOT,
	/* (table): take its level from an unlinked table; after a flush, make it spare. */
	BULKHEAD_RETIRE,
	BULKHEAD_RECYCLE,

	/* (address, pages): make module pages neither writable nor executable. */
	BULKHEAD_FREEZE,
	/* Flush this CPU's TLB. Every CPU must, between a freeze and the next two. */
	BULKHEAD_FLUSH,
	/* (address, pages): scan frozen pages and make them executable. */
	BULKHEAD_SEAL,
	/* (address, pages): wipe frozen pages and give them back. */
	BULKHEAD_RELEASE,

	/* (site): gives the size of a patch site, and in the next byte its opcode. */
	BULKHEAD_DESCRIBE_SITE,
	/* (site, bytes, size): put int3 on a site, and remember its new bytes. */
	BULKHEAD_BEGIN_PATCH,
	/* Write all but the first byte of every site begun; then the first. */
	BULKHEAD_PATCH_TAILS,
	BULKHEAD_PATCH_HEADS,
	/* (site, bytes, size): patch a site that no CPU can reach yet. */
	BULKHEAD_PATCH_NOW,

	/* (kind, address, value): log what was stopped outside the monitor. */
	BULKHEAD_REPORT,
	/* The same, with the note in this CPU's mailbox. */
	BULKHEAD_REPORT_NOTE,

	/* (compartment, core text, init text), each text as start << 32 | end. */
	BULKHEAD_LOAD,
	/* (compartment, gate, function): put a gate in the table, if the policy has it. */
	BULKHEAD_REGISTER,
	/* (compartment): remove its gates, and disown all its pages. */
	BULKHEAD_UNLOAD,
	/* (stack): the call on it will never return. */
	BULKHEAD_ABANDON,
	/* (compartment, address, pages): put its key on these. */
	BULKHEAD_CLAIM,
	/* (frame, pages): give these back to the core. */
	BULKHEAD_DISOWN,
	/* (address, size): zero part of a sealed page. */
	BULKHEAD_WIPE,

	/* (address): protect a new page for credentials. */
	BULKHEAD_ADD_CRED_PAGE,
	/* (slot): fill an unbound one from this CPU's mailbox. */
	BULKHEAD_SEAL_CRED,
	/* (slot): leave it without an owner. */
	BULKHEAD_UNBIND_CRED,

	/* (type, flags, length): add the text in this CPU's mailbox to the journal. */
	BULKHEAD_APPEND_AUDIT,
};

/* The journal stores these numbers: add only at the end. */
enum bulkhead_violation {
	BULKHEAD_STORE,
	BULKHEAD_READ,
	BULKHEAD_BAD_MSR,
	BULKHEAD_BAD_CR0,
	BULKHEAD_BAD_CR4,
	BULKHEAD_BAD_ROOT,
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
	BULKHEAD_NR_VIOLATIONS,
};

/* Returned in %rax and %rdx. A refusal is -EPERM, and has been logged. */
struct bulkhead_reply {
	long error;
	u64 value;
};

/* Only once bulkhead_active(). In any context. The log blames @ip for a refusal. */
struct bulkhead_reply bulkhead_call(enum bulkhead_request request, u64 a, u64 b, u64 c,
				    unsigned long ip);

#endif /* __ASSEMBLY__ */

#endif /* _ASM_X86_BULKHEAD_ABI_H */
