// SPDX-License-Identifier: GPL-2.0-only
/* A frame is either protected or free to be mapped, by a small page or inside a huge one. */
#include "monitor.h"

/* Add @one to a block's word, unless the word has any bit of @obstacles. */
static bool count_in_block(unsigned long block, u64 one, u64 obstacles)
{
	u64 word = READ_ONCE(bulkhead_blocks[block]);

	do {
		if (word & obstacles)
			return false;
	} while (!arch_try_cmpxchg(&bulkhead_blocks[block], &word, word + one));
	return true;
}

static void uncount_in_block(unsigned long block, u64 one)
{
	arch_atomic64_sub(one, (atomic64_t *)&bulkhead_blocks[block]);
}

void monitor_drop_blocks(unsigned long first, unsigned long count)
{
	unsigned long block;

	for (block = first; block < min(first + count, nr_blocks()); block++)
		uncount_in_block(block, BLOCK_ONE_MAPPING);
}

/* Count a new huge mapping, if it covers no protected frame. */
bool monitor_hold_blocks(unsigned long first, unsigned long count)
{
	unsigned long block;

	if ((first + count) * PTRS_PER_PTE > bulkhead_frame_limit ||
	    has_iommu_registers(first * PTRS_PER_PTE, count * PTRS_PER_PTE))
		return false;

	for (block = first; block < min(first + count, nr_blocks()); block++) {
		if (!count_in_block(block, BLOCK_ONE_MAPPING, weakened(BULKHEAD_WEAK_TABLES) ?
				    0 : BLOCK_ONE_MAPPING - 1)) {
			monitor_drop_blocks(first, block - first);
			return false;
		}
	}
	return true;
}

/* Give @type to a plain frame of RAM, if it has exactly @mappings and lies in no huge page. */
bool monitor_take_frame(struct monitor_cpu *cpu, unsigned long pfn, unsigned int mappings, int type)
{
	u64 word = mappings * FRAME_ONE_MAPPING;

	if (!count_in_block(pfn / PTRS_PER_PTE, BLOCK_ONE_PROTECTED, -BLOCK_ONE_MAPPING))
		return false;
	if (arch_cmpxchg(&bulkhead_frames[pfn], word, word | type) == word) {
		monitor_flush_devices(cpu);
		return true;
	}
	uncount_in_block(pfn / PTRS_PER_PTE, BLOCK_ONE_PROTECTED);
	return false;
}

/* Make the frame plain again. Its word has kept the count of its mappings. */
void monitor_give_back_frame(unsigned long pfn)
{
	WRITE_ONCE(bulkhead_frames[pfn], bulkhead_frames[pfn] & FRAME_COUNT_MASK);
	uncount_in_block(pfn / PTRS_PER_PTE, BLOCK_ONE_PROTECTED);
}
