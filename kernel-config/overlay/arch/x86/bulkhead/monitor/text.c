// SPDX-License-Identifier: GPL-2.0-only
/*
 * Turning module pages into text and back. Both ways lead through the frozen
 * state, in which a page is neither writable nor executable. It leaves that state
 * only after every CPU has flushed its TLB.
 *
 * The pages of the BPF JIT are text that takes new code later, which is scanned then.
 */
#include "monitor.h"
#include "../shared/sequences.h"

#define for_each_page(address, start, pages) \
	for (address = (start); address < (start) + (pages) * PAGE_SIZE; address += PAGE_SIZE)

static bool in_module_area(u64 start, u64 pages)
{
	return !(start % PAGE_SIZE) && start >= MODULES_VADDR && start < MODULES_END &&
	       pages <= BULKHEAD_TEXT_STEP && pages <= (MODULES_END - start) / PAGE_SIZE;
}

u64 *monitor_direct_leaf(unsigned long pfn)
{
	u64 *leaf = kernel_leaf((unsigned long)frame_address(pfn));

	return leaf && entry_pfn(*leaf) == pfn ? leaf : NULL;
}

static void set_leaf(u64 *leaf, int type, u64 rights)
{
	u64 entry = *leaf & ~(_PAGE_RW | _PAGE_NX);

	WRITE_ONCE(*leaf, settled(with_key(entry, key_for(type)) | rights));
}

static bool freeze_page(struct monitor_cpu *cpu, unsigned long address, bool is_file)
{
	u64 *leaf = kernel_leaf(address), *alias;
	unsigned long pfn;

	if (!leaf)
		return false;
	pfn = entry_pfn(*leaf);
	alias = pfn < bulkhead_nr_frames ? monitor_direct_leaf(pfn) : NULL;
	if (!alias || owner_of(pfn))
		return false;

	if (frame_type(pfn) == FRAME_TEXT || frame_type(pfn) == FRAME_JIT) {
		monitor_forget_sites(address);
		WRITE_ONCE(bulkhead_frames[pfn], FRAME_FROZEN + 2 * FRAME_ONE_MAPPING);
	} else if (frame_type(pfn) != FRAME_FROZEN && !monitor_take_frame(cpu, pfn, 2, FRAME_FROZEN)) {
		return false;
	}
	/* The monitor writes to a module's file. The key keeps all others out. */
	set_leaf(leaf, FRAME_FROZEN, _PAGE_NX | (is_file ? _PAGE_RW : 0));
	set_leaf(alias, FRAME_FROZEN, _PAGE_NX);
	return true;
}

/* After a refusal, the pages before the one at fault are frozen. */
long monitor_freeze(struct monitor_cpu *cpu, u64 start, u64 pages, bool is_file)
{
	unsigned long address;
	long error = 0;

	if (!in_module_area(start, pages))
		return monitor_refuse(cpu, BULKHEAD_BAD_REQUEST, start, pages);

	for_each_page(address, start, pages) {
		if (!freeze_page(cpu, address, is_file)) {
			error = monitor_refuse(cpu, BULKHEAD_ALIAS, address, 0);
			break;
		}
	}
	monitor_note_revocation();
	return error;
}

long monitor_check_frozen(struct monitor_cpu *cpu, u64 start, u64 pages, u64 rights)
{
	unsigned long address;

	if (!in_module_area(start, pages))
		return monitor_refuse(cpu, BULKHEAD_BAD_REQUEST, start, pages);
	for_each_page(address, start, pages)
		if (type_at(address) != FRAME_FROZEN || rights & ~*kernel_leaf(address))
			return monitor_refuse(cpu, BULKHEAD_BAD_REQUEST, address, pages);
	if (monitor_require_flushes(cpu, start))
		return -EPERM;
	write_back((void *)start, pages * PAGE_SIZE);
	return 0;
}

/* The address of a sequence that @code would form at @start, with the text around it; or 0. */
static unsigned long find_in_place(unsigned long start, const u8 *code, size_t size)
{
	const u8 *sequence = find_sequence(code, size);
	u8 window[2 * SEQUENCE_MARGIN];
	size_t edge, offset, i;

	if (sequence)
		return start + (sequence - code);

	for (edge = 0; size && edge <= size; edge += size) {
		for (i = 0; i < sizeof(window); i++) {
			offset = edge - SEQUENCE_MARGIN + i;
			window[i] = offset < size ? code[offset] : monitor_read_text(start + offset);
		}
		sequence = find_sequence(window, sizeof(window));
		if (sequence)
			return start + edge - SEQUENCE_MARGIN + (sequence - window);
	}
	return 0;
}

static long scan(struct monitor_cpu *cpu, unsigned long start, const u8 *code, size_t size)
{
	unsigned long sequence = weakened(BULKHEAD_WEAK_SCAN) ? 0 : find_in_place(start, code, size);

	return sequence ? monitor_refuse(cpu, BULKHEAD_SEQUENCE, sequence, 0) : 0;
}

long monitor_seal(struct monitor_cpu *cpu, u64 start, u64 pages, int type)
{
	long error = monitor_check_frozen(cpu, start, pages, 0) ?:
		     scan(cpu, start, (u8 *)start, pages * PAGE_SIZE);
	unsigned long address;

	if (error)
		return error;

	for_each_page(address, start, pages) {
		u64 *leaf = kernel_leaf(address);

		WRITE_ONCE(bulkhead_frames[entry_pfn(*leaf)], type + 2 * FRAME_ONE_MAPPING);
		set_leaf(leaf, type, 0);
		invalidate_page(address);
	}
	return 0;
}

/* Nobody vouches for these bytes. */
long monitor_seal_any(struct monitor_cpu *cpu, u64 start, u64 pages, bool is_for_jit)
{
	if (is_for_jit ? bulkhead_jit_is_shut : !bulkhead_takes_any_module)
		return monitor_refuse(cpu, BULKHEAD_UNSIGNED, start, 0);
	return monitor_seal(cpu, start, pages, is_for_jit ? FRAME_JIT : FRAME_TEXT);
}

long monitor_release(struct monitor_cpu *cpu, u64 start, u64 pages)
{
	long error = monitor_check_frozen(cpu, start, pages, 0);
	unsigned long address;

	if (error)
		return error;

	for_each_page(address, start, pages) {
		u64 *leaf = kernel_leaf(address);
		unsigned long pfn = entry_pfn(*leaf);
		u64 *alias = monitor_direct_leaf(pfn);

		/* Wipe the page, or a freeze and a release would be a way to read text. */
		set_leaf(alias, FRAME_FROZEN, _PAGE_NX | _PAGE_RW);
		invalidate_page((unsigned long)frame_address(pfn));
		zero_frame(pfn);

		set_leaf(leaf, FRAME_PLAIN, _PAGE_NX | _PAGE_RW);
		set_leaf(alias, FRAME_PLAIN, _PAGE_NX | _PAGE_RW);
		monitor_give_back_frame(pfn);
	}
	return 0;
}

/* A byte that cannot be executed reads as int3, which is part of no sequence. */
u8 monitor_read_text(unsigned long address)
{
	u64 *leaf = kernel_leaf(address), entry = leaf ? READ_ONCE(*leaf) : _PAGE_NX;

	if (entry & _PAGE_NX || !is_text(frame_type(entry_pfn(entry))))
		return INT3;
	return READ_ONCE(((u8 *)frame_address(entry_pfn(entry)))[address % PAGE_SIZE]);
}

static bool is_changeable(unsigned long address)
{
	return (type_at(address) == FRAME_TEXT || type_at(address) == FRAME_JIT) &&
	       !(*kernel_leaf(address) & _PAGE_NX);
}

/* For at most a page. A frozen neighbour reads as int3, but a TLB may still let it run. */
bool monitor_may_change_text(unsigned long start, size_t size)
{
	return is_changeable(start) && is_changeable(start + size - 1) &&
	       type_at(start - SEQUENCE_MARGIN) != FRAME_FROZEN &&
	       type_at(start + size + SEQUENCE_MARGIN) != FRAME_FROZEN;
}

/*
 * Write within one page, through the direct map. The key of text keeps other CPUs out
 * while it is writable.
 */
void monitor_write_text(unsigned long address, const u8 *bytes, size_t size)
{
	unsigned long pfn = entry_pfn(*kernel_leaf(address));
	u8 *target = (u8 *)frame_address(pfn) + address % PAGE_SIZE;
	u64 *alias = monitor_direct_leaf(pfn);

	set_leaf(alias, FRAME_TEXT, _PAGE_NX | _PAGE_RW);
	invalidate_page((unsigned long)target);
	/* Old and new bytes side by side could spell what neither does. */
	if (size > 1)
		fill_bytes(target, INT3, size);
	copy_bytes(target, bytes, size);
	set_leaf(alias, FRAME_TEXT, _PAGE_NX);
	invalidate_page((unsigned long)target);
}

long monitor_write_code(struct monitor_cpu *cpu, u64 address, u64 size)
{
	/* Another CPU can change the mailbox, so scan a copy. */
	static u8 code[PAGE_SIZE];
	long error;

	if (type_at(address) != FRAME_JIT || !size || size > PAGE_SIZE - address % PAGE_SIZE ||
	    !monitor_may_change_text(address, size))
		return monitor_refuse(cpu, BULKHEAD_BAD_SITE, address, 0);

	copy_bytes(code, cpu->mailbox->message, size);
	error = scan(cpu, address, code, size);
	if (!error)
		monitor_write_text(address, code, size);
	return error;
}
