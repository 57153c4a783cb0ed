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
#include <asm/fixmap.h>
#include <asm/pgtable_areas.h>

#include "../shared/code_state.h"
#include "../shared/compartment_state.h"
#include "../shared/iommu_state.h"
#include "machine.h"

#define INT3	0xcc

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

/*
 * Count a new PTE in a frame's @word, if the frame has the type and the owner that are in
 * @wanted. A freeze or a retirement may race.
 */
static __always_inline bool count_mapping(u64 *word, u64 wanted)
{
	u64 mask = wanted == FRAME_PLAIN ? FRAME_TYPE_MASK : ~(u64)FRAME_COUNT_MASK;
	u64 seen = READ_ONCE(*word);

	do {
		if ((seen & mask) != wanted)
			return false;
	} while (!arch_try_cmpxchg(word, &seen, seen + FRAME_ONE_MAPPING));
	return true;
}

static __always_inline bool hold_frame(unsigned long pfn, u64 wanted)
{
	if (likely(pfn < bulkhead_nr_frames))
		return count_mapping(&bulkhead_frames[pfn], wanted);
	return wanted == FRAME_PLAIN && pfn < bulkhead_frame_limit && !has_iommu_registers(pfn, 1);
}

static __always_inline void drop_frame(unsigned long pfn)
{
	if (likely(pfn < bulkhead_nr_frames))
		arch_atomic64_sub(FRAME_ONE_MAPPING, (atomic64_t *)&bulkhead_frames[pfn]);
}

static inline void zero_frame(unsigned long pfn)
{
	zero_words(frame_address(pfn), PAGE_SIZE / sizeof(u64));
}

static inline unsigned long direct_pfn(unsigned long address)
{
	return (address - bulkhead_direct_map) >> PAGE_SHIFT;
}

static inline bool same_bytes(const void *a, const void *b, size_t size)
{
	while (size && ((u8 *)a)[size - 1] == ((u8 *)b)[size - 1])
		size--;
	return !size;
}

struct sha256_state;

/* These take the locks that they need. A refusal and a report return -EPERM. */
struct bulkhead_reply monitor_dispatch(enum bulkhead_request request, u64 word0, u64 word1,
				       u64 word2, unsigned long caller, struct monitor_cpu *cpu);
long monitor_refuse(struct monitor_cpu *cpu, enum bulkhead_violation kind, u64 address, u64 value);
long monitor_report(struct monitor_cpu *cpu, u64 kind, u64 address, u64 value, const char *note);
void __noreturn monitor_stop(struct monitor_cpu *cpu, u64 reason, u64 first, u64 second);
bool monitor_hold_blocks(unsigned long first, unsigned long count);
void monitor_drop_blocks(unsigned long first, unsigned long count);
long monitor_load_tls(struct monitor_cpu *cpu, const u64 *descriptors);
long monitor_update(struct monitor_cpu *cpu, u64 address, u64 keep, u64 set, u64 *old);
long monitor_switch_root(struct monitor_cpu *cpu, u64 address);
void monitor_update_roots(const u64 *entry);
long monitor_set_dma_pte(struct monitor_cpu *cpu, u64 address, u64 old, u64 new, u64 *seen);
long monitor_set_iommu_entry(struct monitor_cpu *cpu, u64 address, u64 low, u64 high);
long monitor_invalidate_iommu(struct monitor_cpu *cpu, u64 registers, u64 low, u64 high);
long monitor_write_iommu_register(struct monitor_cpu *cpu, u64 address, u64 value);
long monitor_update_batch(struct monitor_cpu *cpu);
void monitor_flush(struct monitor_cpu *cpu);
u8 monitor_read_text(unsigned long address);
bool monitor_pin_key(struct monitor_cpu *cpu, struct compartment *compartment);
void monitor_unpin_key(struct monitor_cpu *cpu, struct compartment *compartment);
struct bulkhead_reply monitor_enter(struct monitor_cpu *cpu, u64 gate, u64 frame, u64 core_sp);
struct bulkhead_reply monitor_leave(struct monitor_cpu *cpu, u64 gate, u64 frame);
struct bulkhead_reply monitor_suspend(struct monitor_cpu *cpu, u64 ip, u64 error_code);
struct bulkhead_reply monitor_resume(struct monitor_cpu *cpu, u64 stack, u64 core_sp);
void monitor_append(struct monitor_cpu *cpu, u16 source, u16 type, u16 flags, const void *payload,
		    u32 length);
long monitor_append_audit(struct monitor_cpu *cpu, u64 type, u64 flags, u64 length);
void monitor_sha256_update(struct sha256_state *state, const u8 *data, unsigned int size);
void monitor_sha256_final(struct sha256_state *state, u8 *hash);

/* These need monitor_lock. */
bool monitor_take_frame(struct monitor_cpu *cpu, unsigned long pfn, unsigned int mappings, int type);
void monitor_give_back_frame(unsigned long pfn);
long monitor_make_table(struct monitor_cpu *cpu, u64 address, u64 type);
long monitor_retire(struct monitor_cpu *cpu, u64 address);
long monitor_recycle(struct monitor_cpu *cpu, u64 address);
u64 monitor_owned_target(const u64 *entry, unsigned long pfn, int type);
long monitor_keep_secret(struct monitor_cpu *cpu, u64 pfn, u64 pgd, u64 address);
long monitor_wipe_secret(struct monitor_cpu *cpu, u64 pfn);
void monitor_flush_devices(struct monitor_cpu *cpu);
void monitor_note_revocation(void);
long monitor_require_flushes(struct monitor_cpu *cpu, u64 address);
long monitor_freeze(struct monitor_cpu *cpu, u64 start, u64 pages, bool is_file);
long monitor_check_frozen(struct monitor_cpu *cpu, u64 start, u64 pages, u64 rights);
long monitor_seal(struct monitor_cpu *cpu, u64 start, u64 pages, int type);
long monitor_seal_any(struct monitor_cpu *cpu, u64 start, u64 pages, bool is_for_jit);
long monitor_release(struct monitor_cpu *cpu, u64 start, u64 pages);
u64 *monitor_direct_leaf(unsigned long pfn);
void monitor_write_text(unsigned long address, const u8 *bytes, size_t size);
bool monitor_may_change_text(unsigned long start, size_t size);
long monitor_write_code(struct monitor_cpu *cpu, u64 address, u64 size);
long monitor_begin_module(struct monitor_cpu *cpu, u64 file, u64 size, u64 texts);
long monitor_admit_module(struct monitor_cpu *cpu);
void monitor_abandon_module(void);
bool monitor_is_signed(const struct signer *signer, const u8 *signature_end, const u8 *hash);
void monitor_forget_sites(unsigned long page);
long monitor_describe_site(struct monitor_cpu *cpu, u64 site, u64 *description);
long monitor_begin_patch(struct monitor_cpu *cpu, u64 site, u64 bytes, u64 size);
long monitor_continue_patches(struct monitor_cpu *cpu, bool is_last);
bool monitor_protect_frame(struct monitor_cpu *cpu, u64 *leaf, int type, int key);
void monitor_unprotect_frame(u64 *leaf);
bool monitor_take_sealed_key(struct compartment *compartment);
bool monitor_give_up_key(struct compartment *compartment);
long monitor_claim(struct monitor_cpu *cpu, u64 id, u64 start, u64 pages);
long monitor_disown(struct monitor_cpu *cpu, u64 pfn, u64 pages);
long monitor_wipe(struct monitor_cpu *cpu, u64 address, u64 size);
long monitor_load(struct monitor_cpu *cpu, u64 id, u64 core_text, u64 init_text);
long monitor_register(struct monitor_cpu *cpu, u64 id, u64 gate, u64 target);
long monitor_unload(struct monitor_cpu *cpu, u64 id);
long monitor_abandon(struct monitor_cpu *cpu, u64 stack);
long monitor_seal_record(struct monitor_cpu *cpu, u64 address);
long monitor_write_record(struct monitor_cpu *cpu, u64 address, u64 words);
long monitor_unseal_record(struct monitor_cpu *cpu, u64 address);

static inline struct compartment *loaded_compartment(u64 id)
{
	return id && id < bulkhead_nr_compartments && bulkhead_compartments[id].is_loaded ?
	       &bulkhead_compartments[id] : NULL;
}

#endif /* _BULKHEAD_MONITOR_H */
