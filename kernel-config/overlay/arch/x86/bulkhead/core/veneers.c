// SPDX-License-Identifier: GPL-2.0-only
/*
 * The displacement of a branch can spell a sequence, depending on where its two
 * ends happen to be. Such a branch goes by way of a veneer: a jump, somewhere that
 * makes both displacements harmless. Branches to one target share a veneer, which
 * lasts as long as the target does.
 */
#include <linux/memory.h>
#include <linux/unaligned.h>
#include <asm/text-patching.h>

#include "core.h"
#include "../shared/sequences.h"
#include "veneers.h"

#define JCC32_INSN_SIZE	6

unsigned int bulkhead_veneers_used;

/* All text is in the top 2 GiB, so the low half of an address will do. 0 is a free slot. */
static u32 veneer_targets[NR_VENEERS];

static bool is_branch(const u8 *code, int size)
{
	if (size == JCC32_INSN_SIZE)
		return code[0] == 0x0f && (code[1] & 0xf0) == 0x80;
	return size == CALL_INSN_SIZE &&
	       (code[0] == CALL_INSN_OPCODE || code[0] == JMP32_INSN_OPCODE);
}

/* The next instruction cannot be read, so assume that it completes any sequence begun here. */
static bool is_clean(const u8 *code, int size)
{
	const u8 *end = code + size;

	return !find_sequence(code, size) && end[-1] != 0x0f &&
	       !(end[-2] == 0x0f && (end[-1] == 0x01 || end[-1] == 0x22));
}

/* Point the branch in @code, which is to run at @site, to @target. */
static bool aim(u8 *code, unsigned long site, int size, unsigned long target)
{
	put_unaligned_le32(target - (site + size), code + size - 4);
	return is_clean(code, size);
}

static bool __ref write_veneer(unsigned int slot, unsigned long target)
{
	u8 code[sizeof(u64)] = { JMP32_INSN_OPCODE };
	u8 *veneer = bulkhead_veneers[slot];
	long error = 0;

	/* Here the next byte is known to be int3, which completes no sequence. */
	aim(code, (unsigned long)veneer, JMP32_INSN_SIZE, target);
	if (find_sequence(code, JMP32_INSN_SIZE))
		return false;

	if (system_state == SYSTEM_BOOTING)
		text_poke_early(veneer, code, JMP32_INSN_SIZE);
	else if (!bulkhead_active())
		text_poke(veneer, code, JMP32_INSN_SIZE);
	else
		error = bulkhead_request(BULKHEAD_BEGIN_PATCH, .patch.site = (u64)veneer,
					 .patch.bytes = get_unaligned_le64(code),
					 .patch.size = JMP32_INSN_SIZE).error ?:
			bulkhead_request(BULKHEAD_PATCH_HEADS).error;
	if (error)
		return false;

	veneer_targets[slot] = target;
	bulkhead_veneers_used++;
	return true;
}

/*
 * If @code, which is to run at @site, is a branch that might spell a sequence,
 * point it to a veneer and return true. Otherwise leave it as it is.
 */
bool bulkhead_route_branch(u8 *code, unsigned long site, int size)
{
	unsigned long target;
	unsigned int slot;

	if (!is_branch(code, size) || is_clean(code, size))
		return false;
	target = site + size + (s32)get_unaligned_le32(code + size - 4);

	for (slot = 0; slot < NR_VENEERS; slot++)
		if (veneer_targets[slot] == (u32)target &&
		    aim(code, site, size, (unsigned long)bulkhead_veneers[slot]))
			return true;

	for (slot = 0; slot < NR_VENEERS; slot++)
		if (!veneer_targets[slot] &&
		    aim(code, site, size, (unsigned long)bulkhead_veneers[slot]) &&
		    write_veneer(slot, target))
			return true;

	pr_err("no veneer is left for the branch at %pS\n", (void *)site);
	aim(code, site, size, target);
	return false;
}

/* The text from @start to @end is gone, and with it every branch to there. */
void bulkhead_forget_veneers(unsigned long start, unsigned long end)
{
	unsigned int slot;

	for (slot = 0; bulkhead_veneers_used && slot < NR_VENEERS; slot++) {
		if (veneer_targets[slot] >= (u32)start && veneer_targets[slot] < (u32)end) {
			veneer_targets[slot] = 0;
			bulkhead_veneers_used--;
		}
	}
}
