// SPDX-License-Identifier: GPL-2.0-only
/*
 * /sys/kernel/bulkhead/check. This walks the page tables as the CPU would, and
 * compares them with the monitor's records. It finds a table that the monitor does not
 * know, a mapping with the wrong key, or a count of mappings that has drifted.
 */
#include <linux/mm.h>
#include <linux/stop_machine.h>
#include <linux/vmalloc.h>

#include "../compartments/compartments.h"

struct check {
	struct table_walk walk;
	u32 *mappings;		/* how many were found for each frame */
	u32 *huge_mappings;	/* and for each block */
	unsigned long pgd;	/* the one that the walk is in */
	unsigned long tables;
	unsigned long problems;
	char first_problem[128];
};

static __printf(2, 3) void problem(struct check *check, const char *format, ...)
{
	va_list args;

	if (check->problems++)
		return;
	va_start(args, format);
	vsnprintf(check->first_problem, sizeof(check->first_problem), format, args);
	va_end(args);
}

static bool check_table(struct table_walk *walk, unsigned long pfn, int type)
{
	struct check *check = container_of(walk, struct check, walk);
	u64 *table = frame_address(pfn), *leaf = kernel_leaf((unsigned long)table);

	check->tables++;
	if (frame_type(pfn) != type || !leaf || entry_key(*leaf) != BULKHEAD_KEY_MONITOR)
		problem(check, "the table in frame %#lx is unprotected", pfn);

	if (type == FRAME_PGD) {
		unsigned int i;

		check->pgd = pfn;
		for (i = KERNEL_PGD_BOUNDARY; i < PTRS_PER_PGD; i++)
			if ((table[i] ^ bulkhead_kernel_pgd[i]) & ~_PAGE_ACCESSED)
				problem(check, "the root in frame %#lx has its own entry %u",
					pfn, i);
	}
	return true;
}

/* This avoids key_for(), which agrees with whatever bulkhead.weaken= did. */
static int right_key(unsigned long pfn, unsigned long address)
{
	int type = frame_type(pfn);

	if (owner_of(pfn) && (type == FRAME_SEALED || held_at(pfn) == address))
		return key_of(&bulkhead_compartments[owner_of(pfn)]);
	if (type == FRAME_TRANSIT)
		return BULKHEAD_KEY_TRANSIT;
	if (type == FRAME_PLAIN || type == FRAME_MAILBOX || type == FRAME_LOW)
		return BULKHEAD_KEY_CORE;
	return is_text(type) || type == FRAME_FROZEN ? BULKHEAD_KEY_TEXT : BULKHEAD_KEY_MONITOR;
}

/* While a key moves, the pages on either side have that key or are parked. */
static bool has_moving_key(u64 entry, unsigned long pfn)
{
	const struct key_move *move = &bulkhead_key_move;

	return move->to && entry_key(entry) == move->key &&
	       &bulkhead_compartments[owner_of(pfn)] == (move->from ?: move->to);
}

static void check_leaf(struct table_walk *walk, u64 *entry, int table_type,
		       unsigned long address, unsigned long pages)
{
	struct check *check = container_of(walk, struct check, walk);
	unsigned long first = entry_pfn(*entry) & -pages, pfn;
	bool is_user = *entry & _PAGE_USER;

	if (is_user == is_kernel_table(table_type))
		problem(check, "%#lx is in the wrong half", address);
	if (!is_user && !(*entry & _PAGE_NX) && (*entry & _PAGE_RW || !is_text(frame_type(first))))
		problem(check, "%#lx is executable, and is not sealed text", address);

	for (pfn = first; pfn < min(first + pages, bulkhead_nr_frames); pfn++) {
		int type = frame_type(pfn);

		check->mappings[pfn] += is_kernel_table(table_type);
		if (type == FRAME_LOW && *entry & _PAGE_RW)
			problem(check, "%#lx maps frame %#lx as writable", address, pfn);
		if (type == FRAME_SECRET && (!is_user || secret_owner(pfn) != check->pgd))
			problem(check, "%#lx maps frame %#lx, which is another's secret", address, pfn);
		if (is_user ? !is_counted(type) :
		    entry_key(*entry) != right_key(pfn, address) && !has_moving_key(*entry, pfn))
			problem(check, "%#lx maps frame %#lx with the wrong key", address, pfn);
	}
}

/* A walk would meet a table of hugetlbfs twice, and miss one that khugepaged has unlinked. */
static void count_user_mappings(struct check *check, const u64 *table, int type)
{
	unsigned long i, block, end;

	for (i = 0; i < PTRS_PER_PTE; i++) {
		if (!(table[i] & _PAGE_PRESENT))
			continue;
		if (type == FRAME_USER_PTE) {
			check->mappings[min(entry_pfn(table[i]), bulkhead_nr_frames)]++;
		} else if (table[i] & _PAGE_PSE) {
			block = first_block(type, table[i]);
			end = min(block + blocks_per_entry(type), nr_blocks());
			for (; block < end; block++)
				check->huge_mappings[block]++;
		}
	}
}

static void check_dma_table(struct check *check, unsigned long pfn, int type)
{
	unsigned int words = has_wide_entries(type) ? 2 : 1;
	const u64 *entry = frame_address(pfn);

	for (; entry < frame_address(pfn + 1); entry += words) {
		if (!is_valid_dma_entry(type, entry[0], entry[words - 1]))
			problem(check, "the IOMMU's table in frame %#lx has the entry %#llx", pfn, *entry);
		else if (type == FRAME_DMA_PTE && *entry & DMA_READ_WRITE)
			check->mappings[min(entry_pfn(*entry), bulkhead_nr_frames)]++;
	}
}

static void check_root(struct check *check, const struct monitor_cpu *cpu)
{
	unsigned int i;

	for (i = 0; cpu->root && i < PTRS_PER_PGD; i++)
		if (i != pgd_index(PRIVATE_PAGE) && (cpu->root[i] ^ cpu->pgd[i]) & ~_PAGE_ACCESSED)
			problem(check, "the root of CPU %u has its own entry %u", cpu->id, i);
}

static void check_block(struct check *check, unsigned long block)
{
	u64 word = check->huge_mappings[block] * BLOCK_ONE_MAPPING;
	unsigned int i;

	for (i = 0; i < PTRS_PER_PTE; i++)
		word += frame_type(block * PTRS_PER_PTE + i) != FRAME_PLAIN;
	if (word != bulkhead_blocks[block])
		problem(check, "block %#lx has the counts %#llx, and the monitor has %#llx", block,
			word, bulkhead_blocks[block]);
}

static u64 counted_mappings(unsigned long pfn)
{
	return (bulkhead_frames[pfn] & ~FRAME_NOT_RAM) / FRAME_ONE_MAPPING;
}

static int check_stopped_machine(void *data)
{
	struct check *check = data;
	unsigned long pfn, block;
	unsigned int cpu;

	bulkhead_walk_tables(&check->walk);
	for (cpu = 0; bulkhead_active() && cpu < bulkhead_nr_cpus; cpu++)
		check_root(check, &bulkhead_cpus[cpu]);
	for (pfn = 0; pfn < bulkhead_nr_frames; pfn++)
		if (is_lower_user_table(frame_type(pfn)))
			count_user_mappings(check, frame_address(pfn), frame_type(pfn));
		else if (is_dma_table(frame_type(pfn)))
			check_dma_table(check, pfn, frame_type(pfn));

	for (block = 0; block < nr_blocks(); block++)
		check_block(check, block);
	for (pfn = 0; pfn < bulkhead_nr_frames; pfn++)
		if (frame_type(pfn) == FRAME_PLAIN && counted_mappings(pfn) != check->mappings[pfn])
			problem(check, "frame %#lx has %u mappings, and the monitor counts %llu", pfn,
				check->mappings[pfn], counted_mappings(pfn));
	return 0;
}

/* Stop the machine, check it, and return the length of the report in @buf. */
int bulkhead_check(char *buf, size_t size)
{
	struct check check = { .walk = { check_table, check_leaf } };
	int length;

	/* One more stands for all frames beyond RAM. */
	check.mappings = vcalloc(bulkhead_nr_frames + 1 + nr_blocks(), sizeof(*check.mappings));
	if (!check.mappings)
		return -ENOMEM;
	check.huge_mappings = check.mappings + bulkhead_nr_frames + 1;
	stop_machine(check_stopped_machine, &check, NULL);
	vfree(check.mappings);

	length = scnprintf(buf, size, "tables: %lu\nproblems: %lu\n", check.tables, check.problems);
	if (check.problems)
		length += scnprintf(buf + length, size - length, "first: %s\n", check.first_problem);
	return length;
}
