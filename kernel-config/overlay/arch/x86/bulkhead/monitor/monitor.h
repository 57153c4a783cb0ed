/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The code in this directory is all that runs with every key open. It runs with
 * interrupts off and on a stack of its own. It calls nothing outside itself, uses
 * no per-CPU variable, and follows no pointer that the kernel could have changed.
 * The Makefile checks the first of those.
 */
#ifndef _BULKHEAD_MONITOR_H
#define _BULKHEAD_MONITOR_H

#include <linux/array_size.h>
#include <linux/atomic.h>
#include <linux/errno.h>
#include <linux/minmax.h>
#include <asm/processor.h>

#include "../shared/compartment_state.h"

#define INT3	0xcc

/* A ticket lock, so that a CPU waits for at most one request of each other CPU. */
struct monitor_lock {
	atomic_t next, serving;
};

/* Serialises changes to the monitor's state, except the atomic updates to user tables. */
extern struct monitor_lock monitor_lock;

static inline void lock(struct monitor_lock *lock)
{
	int ticket = arch_atomic_fetch_add(1, &lock->next);

	while (raw_atomic_read_acquire(&lock->serving) != ticket)
		cpu_relax();
}

static inline void unlock(struct monitor_lock *lock)
{
	raw_atomic_set_release(&lock->serving, arch_atomic_read(&lock->serving) + 1);
}

/* With these bits set, the CPU never writes the PTE. */
static inline u64 settled(u64 entry)
{
	return (entry & ~_PAGE_DIRTY) | _PAGE_ACCESSED | (entry & _PAGE_RW ? _PAGE_DIRTY : 0);
}

/* Count a new PTE in a frame's @word, if the frame has @type. A freeze or a retirement may race. */
static __always_inline bool count_mapping(u64 *word, int type)
{
	u64 seen = READ_ONCE(*word);

	do {
		if ((seen & FRAME_TYPE_MASK) != type)
			return false;
	} while (!arch_try_cmpxchg(word, &seen, seen + FRAME_ONE_MAPPING));
	return true;
}

static inline void fill_bytes(void *to, u8 byte, size_t size)
{
	asm volatile("rep stosb" : "+D" (to), "+c" (size) : "a" (byte) : "memory");
}

static inline void zero_frame(unsigned long pfn)
{
	unsigned long words = PAGE_SIZE / sizeof(u64);
	u64 *word = frame_address(pfn);

	asm volatile("rep stosq" : "+D" (word), "+c" (words) : "a" (0UL) : "memory");
}

static inline void copy_bytes(void *to, const void *from, size_t size)
{
	asm volatile("rep movsb" : "+D" (to), "+S" (from), "+c" (size) : : "memory");
}

static inline void invalidate_page(unsigned long address)
{
	asm volatile("invlpg (%0)" : : "r" (address) : "memory");
}

/* entry.S */
void monitor_write_cr4(unsigned long value);

/* dispatch.c */
struct bulkhead_reply monitor_dispatch(enum bulkhead_request request, u64 word0, u64 word1,
				       u64 word2, unsigned long caller, struct monitor_cpu *cpu);

/* log.c. Both return -EPERM. */
long monitor_refuse(struct monitor_cpu *cpu, enum bulkhead_violation kind, u64 address, u64 value);
long monitor_report(struct monitor_cpu *cpu, u64 kind, u64 address, u64 value, const char *note);

/* frames.c */
bool monitor_hold_blocks(unsigned long first, unsigned long count);
void monitor_drop_blocks(unsigned long first, unsigned long count);
bool monitor_take_frame(unsigned long pfn, unsigned int mappings, int type);
void monitor_give_back_frame(unsigned long pfn);

/* descriptors.c */
long monitor_load_tls(struct monitor_cpu *cpu, const u64 *descriptors);

/* tables.c */
long monitor_update(struct monitor_cpu *cpu, u64 address, u64 keep, u64 set, u64 *old);
long monitor_make_table(struct monitor_cpu *cpu, u64 address, u64 type);
long monitor_retire(struct monitor_cpu *cpu, u64 address);
long monitor_recycle(struct monitor_cpu *cpu, u64 address);

/* batch.c */
long monitor_update_batch(struct monitor_cpu *cpu);

/* tlb.c. All except monitor_flush() need monitor_lock. */
void monitor_note_revocation(void);
void monitor_flush(struct monitor_cpu *cpu);
long monitor_require_flushes(struct monitor_cpu *cpu, u64 address);

/* text.c. These need monitor_lock. */
long monitor_freeze(struct monitor_cpu *cpu, u64 start, u64 pages);
long monitor_seal(struct monitor_cpu *cpu, u64 start, u64 pages, bool is_for_jit);
long monitor_release(struct monitor_cpu *cpu, u64 start, u64 pages);
u64 *monitor_direct_leaf(unsigned long pfn);
u8 monitor_read_text(unsigned long address);
void monitor_write_text(unsigned long address, const u8 *bytes, size_t size);
bool monitor_may_change_text(unsigned long start, size_t size);
long monitor_write_code(struct monitor_cpu *cpu, u64 address, u64 size);

/* patch.c. These need monitor_lock. */
long monitor_describe_site(struct monitor_cpu *cpu, u64 site, u64 *description);
long monitor_begin_patch(struct monitor_cpu *cpu, u64 site, u64 bytes, u64 size);
long monitor_patch_tails(struct monitor_cpu *cpu);
long monitor_patch_heads(struct monitor_cpu *cpu);
long monitor_patch_now(struct monitor_cpu *cpu, u64 site, u64 bytes, u64 size);

/* keys.c. All except pinning and unpinning need monitor_lock. */
bool monitor_pin_key(struct monitor_cpu *cpu, struct compartment *compartment);
void monitor_unpin_key(struct monitor_cpu *cpu, struct compartment *compartment);
bool monitor_protect_frame(u64 *leaf, int type, int key);
bool monitor_take_sealed_key(struct compartment *compartment);
bool monitor_give_up_key(struct compartment *compartment);
long monitor_claim(struct monitor_cpu *cpu, u64 id, u64 start, u64 pages);
long monitor_disown(struct monitor_cpu *cpu, u64 pfn, u64 pages);
long monitor_wipe(struct monitor_cpu *cpu, u64 address, u64 size);

/* switch.c. Loading, registering and unloading need monitor_lock. */
long monitor_load(struct monitor_cpu *cpu, u64 id, u64 core_text, u64 init_text);
long monitor_register(struct monitor_cpu *cpu, u64 id, u64 gate, u64 target);
long monitor_unload(struct monitor_cpu *cpu, u64 id);
long monitor_abandon(struct monitor_cpu *cpu, u64 stack);
struct bulkhead_reply monitor_enter(struct monitor_cpu *cpu, u64 gate, u64 frame, u64 core_sp);
struct bulkhead_reply monitor_leave(struct monitor_cpu *cpu, u64 gate, u64 frame);
struct bulkhead_reply monitor_suspend(struct monitor_cpu *cpu, u64 ip, u64 error_code);
struct bulkhead_reply monitor_resume(struct monitor_cpu *cpu, u64 stack, u64 core_sp);

/* credentials.c. These need monitor_lock. */
long monitor_add_cred_page(struct monitor_cpu *cpu, u64 address);
long monitor_seal_cred(struct monitor_cpu *cpu, u64 address);
long monitor_unbind_cred(struct monitor_cpu *cpu, u64 address);

/* journal.c */
void monitor_append(struct monitor_cpu *cpu, u16 source, u16 type, u16 flags, const void *payload,
		    u32 length);
long monitor_append_audit(struct monitor_cpu *cpu, u64 type, u64 flags, u64 length);

/* sha256.c */
struct sha256_state;
void monitor_sha256_update(struct sha256_state *state, const u8 *data, unsigned int size);
void monitor_sha256_final(struct sha256_state *state, u8 *hash);

static inline struct compartment *loaded_compartment(u64 id)
{
	return id && id < bulkhead_nr_compartments && bulkhead_compartments[id].is_loaded ?
	       &bulkhead_compartments[id] : NULL;
}

#endif /* _BULKHEAD_MONITOR_H */
