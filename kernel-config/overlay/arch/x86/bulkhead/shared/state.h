/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The monitor's memory. Boot code fills it in; after lock-down the kernel can
 * still read it, and only the monitor can write it.
 */
#ifndef _BULKHEAD_STATE_H
#define _BULKHEAD_STATE_H

#include <asm/bulkhead_abi.h>

/*
 * Each frame of RAM has a word in bulkhead_frames. The low byte is the frame's type.
 * The rest counts the PTEs that point to the frame, for plain frames and user tables.
 * For a secret frame and a table on the way to one, the upper half is the PFN of the
 * PGD that owns it. For text, it is the first of the frame's patch sites.
 *
 * A table keeps its type when it is unlinked. So a stale pointer to it, in a
 * paging-structure cache or in CR3, still finds PTEs that were checked for that level.
 * A user table below the PGD can be retired, and is spare again once every TLB has
 * been flushed.
 */
#define FRAME_PLAIN		0
#define FRAME_SPARE		1	/* in the pool of tables, and without a level */
#define FRAME_PGD		2
#define FRAME_USER_PUD		3
#define FRAME_USER_PMD		4
#define FRAME_USER_PTE		5
#define FRAME_KERNEL_PUD	6
#define FRAME_KERNEL_PMD	7
#define FRAME_KERNEL_PTE	8
#define FRAME_FROZEN		9	/* on its way to or from being text */
#define FRAME_TEXT		10
#define FRAME_FIXED_TEXT	11	/* never patched: the monitor, entry and boot code */
#define FRAME_MONITOR		12	/* this state, descriptor tables, constants */
#define FRAME_MAILBOX		13	/* the kernel may write it, but not remap it */
#define FRAME_RETIRED		14
#define FRAME_TRANSIT		15	/* the stacks of NMIs and other IST traps */
#define FRAME_SEALED		16	/* a sealed compartment's, with no other mapping */
#define FRAME_JIT		17	/* text that takes new code from the BPF JIT */
#define FRAME_LOW		18	/* in the first MiB, and never writable */
#define FRAME_SECRET		19	/* from memfd_secret() */
#define FRAME_RECORD		20	/* part of a task's identity */
#define FRAME_DMA_PTE		21	/* the IOMMU's lowest table; the four above it follow */
#define FRAME_DMA_CONTEXT	26
#define FRAME_DMA_ROOT		27
#define FRAME_DMA_IRQS		28	/* the table of interrupt remapping */

#define FRAME_WORD_SHIFT	3
#define FRAME_TYPE_MASK		0xff
#define FRAME_ONE_MAPPING	0x100
#define FRAME_OWNER_SHIFT	32
#define FRAME_COUNT_MASK	0x7fffff00	/* of a frame that can have an owner */

/* This keeps a plain frame plain for good: a device could change it behind the monitor's back. */
#define FRAME_NOT_RAM		(1UL << 63)

#define LOW_FRAMES		256

/*
 * A huge user page is counted in bulkhead_blocks, which has a word for each 2 MiB of RAM.
 * It counts such mappings and the frames that are not plain. One count is always 0.
 */
#define BLOCK_ONE_PROTECTED	1UL
#define BLOCK_ONE_MAPPING	(1UL << 32)

/* Each CPU has a block of this size: a struct monitor_cpu, and above that its monitor stack. */
#define MONITOR_CPU_SHIFT	13
#define MONITOR_CPU_PKRS	0	/* the offset of its pkrs */

#define PCPU_HOT_CPU_NUMBER	12

/* A table of every level has 512 PTEs, and four levels translate 48 bits. */
#define LEVEL_BITS		9
#define ADDRESS_SIGN_BIT	47

#ifndef __ASSEMBLY__

#include <linux/limits.h>
#include <linux/math.h>
#include <linux/stddef.h>
#include <asm/bulkhead_pgtable.h>
#include <asm/current.h>
#include <asm/desc_defs.h>
#include <asm/pgtable_types.h>

#define BULKHEAD_LOG_SIZE	256
#define BULKHEAD_NOTE_SIZE	160
#define RUNS_PER_KIND		80

/* A build of the monitor as a user program has the kernel's half elsewhere. */
#ifndef kernel_address
#define kernel_address(address)	(address)
#endif

/* Adjacent PTEs of one user table, by their addresses in the direct map. */
struct pte_run {
	u64 start, end;
};

struct bulkhead_mailbox {
	u32 nr_runs[BULKHEAD_RUN_KINDS];
	struct pte_run runs[BULKHEAD_RUN_KINDS][RUNS_PER_KIND];
	/* This has its own page, because an interrupt may need it while updates wait. */
	char message[PAGE_SIZE] __aligned(PAGE_SIZE);
} __aligned(PAGE_SIZE);

/* A ticket lock, so that a CPU waits for at most one request of each other CPU. */
struct monitor_lock {
	atomic_t next, serving;
};

struct monitor_cpu {
	u32 pkrs;			/* the rights with which this CPU leaves the monitor */
	unsigned int id;
	unsigned long caller;		/* the address that the current request came from */
	u64 calls;
	u64 updates;
	u64 flushed;			/* the last revocation that this TLB has seen */
	bool is_started;		/* online or parked; if not at lock-down, then never */
	struct bulkhead_mailbox *mailbox;
	const u64 *new_ptes;		/* this CPU's bulkhead_new_ptes */
	struct desc_ptr gdt, idt;

	u64 *root;			/* what CR3 always points to, or NULL with bulkhead.pcid */
	u64 *pgd;			/* the PGD whose user half the root has */
	struct monitor_lock root_lock;

	unsigned int stack;		/* the running compartment's private stack, or 0 */
	u64 rekeyed;			/* the last change of keys that this TLB has seen */
	u8 store[16];			/* the instruction that last faulted in a compartment */

	u8 stack_top[PAGE_SIZE] __aligned(PAGE_SIZE);
};

static_assert(sizeof(struct monitor_cpu) == 1 << MONITOR_CPU_SHIFT);
static_assert(offsetof(struct monitor_cpu, pkrs) == MONITOR_CPU_PKRS);

struct bulkhead_record {
	enum bulkhead_violation kind;
	unsigned int cpu;

	/* The fields from here on are the record's payload in the journal. */
	unsigned long ip;
	u64 address;
	u64 value;
	char note[BULKHEAD_NOTE_SIZE];
};

extern bool bulkhead_locked;
extern u16 bulkhead_weakened;
extern unsigned long bulkhead_direct_map;
extern unsigned long bulkhead_nr_frames;
extern unsigned long bulkhead_frame_limit;	/* higher bits of a PFN name an encryption key */
extern u64 *bulkhead_frames;
extern u64 *bulkhead_blocks;
extern u64 *bulkhead_kernel_pgd;
extern unsigned int bulkhead_nr_cpus;
extern struct monitor_cpu *bulkhead_cpus;
extern u64 bulkhead_violations;		/* record n is at n % BULKHEAD_LOG_SIZE */
extern struct bulkhead_record bulkhead_log[BULKHEAD_LOG_SIZE];
extern bool bulkhead_has_fixed_roots, bulkhead_has_invpcid;

/* What the monitor needs in order to stop the machine. */
extern bool bulkhead_stopped;
extern u16 bulkhead_serial_port;
extern u32 *bulkhead_xapic_icr;		/* NULL with an x2APIC */

/* Assembly indexes bulkhead_frames, and tests a frame's type and these flags as bytes. */
static_assert(sizeof(*bulkhead_frames) == 1 << FRAME_WORD_SHIFT);
static_assert(FRAME_TYPE_MASK == U8_MAX);
static_assert(sizeof(bool) == 1);
static_assert(offsetof(struct pcpu_hot, cpu_number) == PCPU_HOT_CPU_NUMBER);
static_assert(BULKHEAD_WEAK_NMI <= U8_MAX);

static inline bool weakened(unsigned int protection)
{
	return IS_ENABLED(CONFIG_BULKHEAD_SELFTEST) && bulkhead_weakened & protection;
}

/* Frames beyond RAM, such as device memory, are plain. */
static inline int frame_type(unsigned long pfn)
{
	if (pfn >= bulkhead_nr_frames)
		return FRAME_PLAIN;
	return READ_ONCE(bulkhead_frames[pfn]) & FRAME_TYPE_MASK;
}

static inline u64 *frame_address(unsigned long pfn)
{
	return (u64 *)(bulkhead_direct_map + (pfn << PAGE_SHIFT));
}

static inline bool is_table(int type)
{
	return type >= FRAME_PGD && type <= FRAME_KERNEL_PTE;
}

static inline bool is_kernel_table(int type)
{
	return type >= FRAME_KERNEL_PUD && type <= FRAME_KERNEL_PTE;
}

static inline bool is_lower_user_table(int type)
{
	return type >= FRAME_USER_PUD && type <= FRAME_USER_PTE;
}

static inline bool is_dma_table(int type)
{
	return type >= FRAME_DMA_PTE && type <= FRAME_DMA_IRQS;
}

/* Whether the mappings of such a frame come and go, so that its word counts them. */
static inline bool is_counted(int type)
{
	return type == FRAME_PLAIN || type == FRAME_LOW || type == FRAME_SECRET;
}

/* The PGD that alone may reach a secret frame or a user table, or 0. */
static inline unsigned long secret_owner(unsigned long pfn)
{
	int type = frame_type(pfn);

	if (type == FRAME_SECRET || is_lower_user_table(type))
		return READ_ONCE(bulkhead_frames[pfn]) >> FRAME_OWNER_SHIFT;
	return type == FRAME_PGD ? pfn : 0;
}

static inline bool holds_leaves(int type)
{
	return type == FRAME_USER_PTE || type == FRAME_KERNEL_PTE;
}

static inline bool is_text(int type)
{
	return type == FRAME_TEXT || type == FRAME_FIXED_TEXT || type == FRAME_JIT;
}

/* The type of the table that PTE @index links to, in a table of @type. */
static inline int child_type(int type, unsigned int index)
{
	if (type == FRAME_PGD && index >= PTRS_PER_PGD / 2)
		return FRAME_KERNEL_PUD;
	return type + 1;
}

/* The key on every mapping of a frame of @type. */
static inline int key_for(int type)
{
	if (type == FRAME_PLAIN || type == FRAME_MAILBOX || type == FRAME_LOW)
		return BULKHEAD_KEY_CORE;
	if (type == FRAME_TRANSIT)
		return BULKHEAD_KEY_TRANSIT;
	if (is_text(type) || type == FRAME_FROZEN)
		return weakened(BULKHEAD_WEAK_XOM) ? BULKHEAD_KEY_MONITOR : BULKHEAD_KEY_TEXT;
	return weakened(BULKHEAD_WEAK_KEYS) ? BULKHEAD_KEY_CORE : BULKHEAD_KEY_MONITOR;
}

/* This avoids PTE_PFN_MASK, which may be a variable that the kernel can write. */
static inline unsigned long entry_pfn(u64 entry)
{
	return (entry & GENMASK_ULL(51, PAGE_SHIFT)) >> PAGE_SHIFT;
}

static inline unsigned long nr_blocks(void)
{
	return DIV_ROUND_UP(bulkhead_nr_frames, PTRS_PER_PTE);
}

/* How many blocks a huge page covers, in a user table of @type. */
static inline unsigned long blocks_per_entry(int type)
{
	return type == FRAME_USER_PUD ? PTRS_PER_PMD : 1;
}

static inline unsigned long first_block(int type, u64 entry)
{
	return round_down(entry_pfn(entry) / PTRS_PER_PTE, blocks_per_entry(type));
}

/* As pte_wrprotect(). Dirty moves to a software bit, or this would map a shadow stack. */
static inline u64 write_protected(u64 entry)
{
	return (entry & ~(_PAGE_RW | _PAGE_DIRTY)) |
	       (entry & _PAGE_DIRTY) << (_PAGE_BIT_SAVED_DIRTY - _PAGE_BIT_DIRTY);
}

#define KEEP_ALL_BUT_WRITE	(~_PAGE_RW)

static inline u64 updated_entry(u64 old, u64 keep, u64 set)
{
	return (keep == KEEP_ALL_BUT_WRITE ? write_protected(old) : old & keep) | set;
}

/* _PAGE_PKEY_MASK is 0 unless user space has protection keys too. */
#define PTE_KEY_MASK	GENMASK_ULL(_PAGE_BIT_PKEY_BIT3, _PAGE_BIT_PKEY_BIT0)

static inline int entry_key(u64 entry)
{
	return (entry & PTE_KEY_MASK) >> _PAGE_BIT_PKEY_BIT0;
}

static inline u64 with_key(u64 entry, int key)
{
	return (entry & ~PTE_KEY_MASK) | (u64)key << _PAGE_BIT_PKEY_BIT0;
}

/* The present 4 KiB PTE that maps the kernel address @address, or NULL. */
static inline u64 *kernel_leaf(unsigned long address)
{
	u64 *table = bulkhead_kernel_pgd, *entry;
	int shift;

	address = kernel_address(address);
	if (address >> ADDRESS_SIGN_BIT != ULONG_MAX >> ADDRESS_SIGN_BIT)
		return NULL;
	for (shift = PGDIR_SHIFT; ; shift -= LEVEL_BITS) {
		entry = &table[address >> shift & (PTRS_PER_PTE - 1)];
		if (!(READ_ONCE(*entry) & _PAGE_PRESENT))
			return NULL;
		if (shift == PAGE_SHIFT)
			return entry;
		if (*entry & _PAGE_PSE)
			return NULL;
		table = frame_address(entry_pfn(*entry));
	}
}

/* The type of the frame at the kernel address @address; plain if there is none. */
static inline int type_at(unsigned long address)
{
	u64 *leaf = kernel_leaf(address);

	return leaf ? frame_type(entry_pfn(READ_ONCE(*leaf))) : FRAME_PLAIN;
}

#endif /* __ASSEMBLY__ */

#endif /* _BULKHEAD_STATE_H */
