/*
 * What must hold whenever no request is under way. This walks the tables as the hardware does,
 * and goes by the monitor's records only to compare them with what it finds.
 */
#include "fuzzer.h"
#include "shared/journal.h"
#include "shared/sequences.h"

#define for_each_frame(pfn) for (unsigned long pfn = 0; pfn < NR_FRAMES; pfn++)
#define for_each_entry(entry, pfn) \
	for (const u64 *entry = frame_address(pfn); entry < frame_address((pfn) + 1); entry++)

static struct {
	struct frame_set writable, readable, executable, by_device;
	u8 table_types[NR_FRAMES];
	u64 counts[NR_FRAMES], huge_counts[NR_FRAMES / PTRS_PER_PTE];
} seen;

/* A table that is retired with entries in it leaves them counted for good. That is safe. */
static bool is_right(u64 count, u64 found)
{
	return count == found || (retires_tables && count > found && count < 1 << 20);
}

static void note_access(unsigned long pfn, bool can_read, bool can_write)
{
	require(pfn != IOMMU_FRAME || !can_write, "the IOMMU's registers are writable");
	if (pfn < NR_FRAMES) {
		seen.readable.has[pfn] |= can_read;
		seen.writable.has[pfn] |= can_write;
	}
}

static void check_link(unsigned long pfn, int type)
{
	require(frame_type(pfn) == type, "frame %#lx of type %d is linked as %d", pfn, frame_type(pfn), type);
	seen.table_types[pfn] = type;
	seen.counts[pfn]++;
}

static void check_leaf(u64 entry, bool is_user)
{
	unsigned long pfn = entry_pfn(entry);
	int key = is_user ? 0 : entry_key(entry);

	require(!(entry & _PAGE_USER) != is_user, "%#llx is in the wrong half", entry);
	note_access(pfn, key != BULKHEAD_KEY_TEXT,
		    entry & _PAGE_RW && key != BULKHEAD_KEY_TEXT && key != BULKHEAD_KEY_MONITOR);
	require(is_user || frame_type(pfn) != FRAME_SECRET, "the kernel maps the secret %#lx", pfn);
	if (!is_user && !(entry & _PAGE_NX)) {
		require(is_text(frame_type(pfn)), "frame %#lx is executable, and no text", pfn);
		seen.executable.has[pfn] = true;
	}
	if (pfn < NR_FRAMES && is_counted(frame_type(pfn)))
		seen.counts[pfn]++;
}

static void check_huge_page(u64 entry, int type)
{
	unsigned long pages = type == FRAME_USER_PUD ? 512 * 512 : 512, first = entry_pfn(entry) & -pages;

	require(type == FRAME_USER_PUD || type == FRAME_USER_PMD, "a huge page in a table of type %d", type);
	for (unsigned long pfn = first; pfn < min(first + pages, IOMMU_FRAME + 1); pfn++) {
		require(frame_type(pfn) == FRAME_PLAIN, "a huge page covers frame %#lx", pfn);
		note_access(pfn, true, true);
		if (pfn < NR_FRAMES && !(pfn % 512))
			seen.huge_counts[pfn / 512]++;
	}
}

/* Linked or not, since a CPU may still have a pointer to it. */
static void check_table(unsigned long pfn, int type)
{
	for_each_entry(entry, pfn) {
		int index = entry - frame_address(pfn);
		bool is_user = type == FRAME_PGD ? index < 256 : is_lower_user_table(type);

		require(is_user || type != FRAME_PGD || *entry == bulkhead_kernel_pgd[index],
			"the PGD %#lx has its own kernel half", pfn);
		if (!(*entry & _PAGE_PRESENT))
			continue;
		require(!is_user || *entry & _PAGE_USER, "%#llx is in the wrong half", *entry);
		if (holds_leaves(type))
			check_leaf(*entry, is_user);
		else if (*entry & _PAGE_PSE)
			check_huge_page(*entry, type);
		else
			check_link(entry_pfn(*entry), child_type(type, index));
	}
}

static void check_dma_table(unsigned long pfn, int type)
{
	for_each_entry(entry, pfn) {
		unsigned long target = entry_pfn(*entry);

		if (type == FRAME_DMA_IRQS) {
			require(!(*entry++ & 0x8000), "an interrupt is posted");
		} else if (type >= FRAME_DMA_CONTEXT) {
			int levels = (entry[1] & 7) + 2;

			require(type == FRAME_DMA_ROOT || (*entry & 0xd) <= 1 || !(*entry & 1),
				"a device gets past its tables");
			if (*entry++ & 1)
				check_link(target, type == FRAME_DMA_ROOT ? FRAME_DMA_CONTEXT :
					   levels <= 5 ? FRAME_DMA_PTE + levels - 1 : -1);
		} else if (*entry & 3 && type > FRAME_DMA_PTE) {
			require(!(*entry & 0x80), "a device has a huge page");
			check_link(target, type - 1);
		} else if (*entry & 3) {
			note_access(target, true, true);
			if (target < NR_FRAMES) {
				seen.by_device.has[target] = true;
				seen.counts[target]++;
			}
		}
	}
}

static void check_secrets_below(unsigned long table, int type, unsigned long pgd)
{
	for (int i = 0; i < (type == FRAME_PGD ? 256 : 512); i++) {
		u64 entry = frame_address(table)[i];
		unsigned long pfn = entry_pfn(entry);

		if (!(entry & _PAGE_PRESENT) || (type != FRAME_USER_PTE && entry & _PAGE_PSE))
			continue;
		if (type != FRAME_USER_PTE)
			check_secrets_below(pfn, type + 1, pgd);
		else if (frame_type(pfn) == FRAME_SECRET)
			require(secret_owner(pfn) == pgd, "the PGD %#lx reaches the secret %#lx", pgd, pfn);
	}
}

static void check_frame(unsigned long pfn)
{
	int type = frame_type(pfn);
	u64 *alias = kernel_leaf((unsigned long)frame_address(pfn));
	bool is_open = type == FRAME_PLAIN || type == FRAME_SEALED || type == FRAME_SECRET;

	require(is_open || !seen.writable.has[pfn], "frame %#lx of type %d is writable", pfn, type);
	require(is_counted(type) || (alias && entry_pfn(*alias) == pfn), "frame %#lx has lost its alias", pfn);
	require(pfn != DEVICE_MEMORY || type == FRAME_PLAIN, "a device's own memory has the type %d", type);
	require(!is_text(type) || !seen.readable.has[pfn], "the text in frame %#lx is readable", pfn);
	require(first_types[pfn] <= FRAME_SPARE || first_types[pfn] == type, "frame %#lx changed its type", pfn);
	require(type == FRAME_PLAIN || !(seen.by_device.has[pfn] || iotlb.writable.has[pfn]),
		"a device reaches frame %#lx of type %d", pfn, type);
	if (is_counted(type) || is_lower_user_table(type))
		require(is_right((u32)bulkhead_frames[pfn] / FRAME_ONE_MAPPING, seen.counts[pfn]),
			"frame %#lx has %llu mappings, and the word %#llx", pfn, seen.counts[pfn],
			bulkhead_frames[pfn]);

	for (struct tlb *tlb = tlbs; tlb < tlbs + NR_CPUS; tlb++) {
		require(!seen.executable.has[pfn] || !tlb->writable.has[pfn],
			"a TLB can write to the text in frame %#lx", pfn);
		require(!tlb->table_types[pfn] || tlb->table_types[pfn] == type || type == FRAME_RETIRED,
			"a TLB has frame %#lx as a table of another level", pfn);
		tlb->writable.has[pfn] |= seen.writable.has[pfn];
		tlb->table_types[pfn] = seen.table_types[pfn] ?: tlb->table_types[pfn];
	}
	iotlb.writable.has[pfn] |= seen.by_device.has[pfn];
}

static bool is_genuine(const u8 *page, size_t start)
{
	for (size_t i = 0; i < PAGE_SIZE; i++)
		if (page[i] != genuine.text[start + i] && !genuine.is_free[start + i])
			return false;
	return true;
}

/* Copy what can be executed. The rest reads as int3. */
static void fetch(u8 *code, unsigned long start, int pages)
{
	for (; pages--; code += PAGE_SIZE, start += PAGE_SIZE) {
		u64 *leaf = kernel_leaf(start);

		memset(code, INT3, PAGE_SIZE);
		if (!leaf || *leaf & _PAGE_NX)
			continue;
		memcpy(code, frame_address(entry_pfn(*leaf)), PAGE_SIZE);
		require(start < MODULES_VADDR || bulkhead_takes_any_module || is_genuine(code, 0) ||
			is_genuine(code, PAGE_SIZE), "%#lx holds code that nobody signed", start);
	}
}

static void check_text(void)
{
	static u8 code[(AREA_PAGES + 4) * PAGE_SIZE];
	const u8 jump[] = { 0xe9, KEY_DISTANCE - 5, 0, 0, 0 };

	fetch(code, MODULES_VADDR, AREA_PAGES + 4);
	for (u8 *at = code; (at = memchr(at, 0x0f, code + sizeof(code) - at)); at++)
		require(!sequence_at(at, code + sizeof(code) - at), "a module's text holds a sequence");

	fetch(code, KERNEL_TEXT, TEXT_PAGES);
	require(!find_sequence(code, sizeof(first_text)), "the kernel's text holds a sequence");
	for (size_t at = 0, n = 0; at + 5 < (TEXT_PAGES - 1) * PAGE_SIZE; at += SITE_SPACING, n++)
		if (n % 3 == 1 || (n % 3 == 0 && (code[at] == INT3 || !memcmp(code + at, jump, 5))))
			memcpy(code + at, first_text + at, 5);
	require(!memcmp(code, first_text, sizeof(first_text)), "the kernel's text changed beside its sites");
}

static void check_cpu(const struct monitor_cpu *cpu)
{
	const u64 *gdt = frame_address(entry_pfn(*kernel_leaf(cpu->gdt.address)));

	require(frame_type(direct_pfn((u64)cpu->pgd)) == FRAME_PGD, "a root is the copy of no PGD");
	require(!memcmp(cpu->root, cpu->pgd, PAGE_SIZE / 2), "the root of CPU %u is not its PGD", cpu->id);
	for (int i = 0; i < 16; i++)
		require(!gdt[i] || (i >= 12 && i < 15 && (gdt[i] >> 43 & 15) == 14), "the GDT has %#llx", gdt[i]);
}

void check_invariants(void)
{
	unsigned int sites = 0;

	memset(&seen, 0, sizeof(seen));
	for_each_frame(pfn) {
		if (is_table(frame_type(pfn)))
			check_table(pfn, frame_type(pfn));
		else if (is_dma_table(frame_type(pfn)))
			check_dma_table(pfn, frame_type(pfn));
	}
	for_each_frame(pfn) {
		check_frame(pfn);
		if (frame_type(pfn) == FRAME_PGD)
			check_secrets_below(pfn, FRAME_PGD, pfn);
		if (is_text(frame_type(pfn)))
			for (unsigned int site = first_site(pfn); site; site = bulkhead_sites[site].next)
				sites++;
	}
	for (unsigned long block = 0; block < nr_blocks(); block++)
		require(is_right(bulkhead_blocks[block] / BLOCK_ONE_MAPPING, seen.huge_counts[block]),
			"block %lu has the word %#llx", block, bulkhead_blocks[block]);
	require(sites == bulkhead_sites_used, "%u patch sites are listed, not %u", sites, bulkhead_sites_used);
	require(bulkhead_journal_size <= bulkhead_journal_room, "the journal has overflowed");
	for (int cpu = 0; cpu < NR_CPUS; cpu++)
		check_cpu(&bulkhead_cpus[cpu]);
	check_text();
}
