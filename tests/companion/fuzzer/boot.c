/* The state in which lock-down leaves the machine. The seed chooses the boot options. */
#include "fuzzer.h"
#include "shared/journal.h"

#define NR_SITES 48
#define JOURNAL_SIZE 0x4000
#define GDT (KERNEL_TEXT + 9 * PAGE_SIZE)

extern char __data_start[], _end[];

unsigned long data_frame, root_table_frame, irq_table_frame;
u8 first_text[TEXT_PAGES * PAGE_SIZE], first_types[NR_FRAMES];
bool retires_tables;

/* The rest of the address space is this program's, so the machine has nothing there. */
unsigned long in_kernel_half(unsigned long address)
{
	bool exists = (address >= (unsigned long)__data_start && address < (unsigned long)_end) ||
		      address - DIRECT_MAP < NR_FRAMES * PAGE_SIZE ||
		      address - KERNEL_TEXT < MODULES_END - KERNEL_TEXT;

	return exists ? address | 0xffff800000000000 : 0;
}

static unsigned long new_frame(int type)
{
	static unsigned long next = BOOT_FRAMES;

	bulkhead_frames[next] = type;
	return next++;
}

static u64 *make_leaf(unsigned long address)
{
	u64 *table = bulkhead_kernel_pgd;
	int type = FRAME_KERNEL_PUD;

	address = kernel_address(address);
	for (int shift = PGDIR_SHIFT; shift > PAGE_SHIFT; shift -= LEVEL_BITS, type++) {
		u64 *entry = &table[address >> shift & 511];

		if (!*entry)
			*entry = new_frame(type) << PAGE_SHIFT | _PAGE_PRESENT | _PAGE_RW;
		table = frame_address(entry_pfn(*entry));
	}
	return &table[address >> PAGE_SHIFT & 511];
}

static void map_frame(unsigned long address, unsigned long pfn)
{
	int type = pfn == IOMMU_FRAME ? FRAME_MONITOR : frame_type(pfn);
	bool is_code = is_text(type) && address >= KERNEL_TEXT;

	*make_leaf(address) = with_key(pfn << PAGE_SHIFT | _PAGE_PRESENT | (is_code ? 0 : _PAGE_NX) |
				       (is_text(type) || type == FRAME_LOW ? 0 : _PAGE_RW), key_for(type));
	if (is_counted(type))
		bulkhead_frames[pfn] += FRAME_ONE_MAPPING;
}

static void make_text(void)
{
	bulkhead_sites = calloc(NR_SITES, sizeof(*bulkhead_sites));
	for (int site = 1; site < NR_SITES; site++)
		bulkhead_sites[site].next = site - 1;
	bulkhead_free_site = NR_SITES - 1;

	/* With the right byte before it, each of these ends a sequence. */
	memset(first_text, 0x30, sizeof(first_text));
	for (size_t at = 0; at + 5 < sizeof(first_text); at += SITE_SPACING)
		memcpy(first_text + at, "\x0f\x1f\x44\0", 5);
	for (int page = 0; page < TEXT_PAGES; page++) {
		unsigned long pfn = new_frame(page < TEXT_PAGES - 1 ? FRAME_TEXT : FRAME_FIXED_TEXT);

		memcpy(frame_address(pfn), first_text + page * PAGE_SIZE, PAGE_SIZE);
		map_frame(KERNEL_TEXT + page * PAGE_SIZE, pfn);
	}
	for (int n = 0; n * SITE_SPACING + 5 < (TEXT_PAGES - 1) * PAGE_SIZE; n++) {
		unsigned long site = KERNEL_TEXT + n * SITE_SPACING;

		if (n % 3 < 2)
			add_site(site, n % 3 ? 0 : site + KEY_DISTANCE);
	}
}

static void make_cpus(void)
{
	bulkhead_nr_cpus = NR_CPUS;
	bulkhead_cpus = aligned_alloc(PAGE_SIZE, NR_CPUS * sizeof(*bulkhead_cpus));
	bulkhead_has_fixed_roots = true;
	bulkhead_has_invpcid = one_in(2);
	for (int i = 0; i < NR_CPUS; i++) {
		bulkhead_cpus[i] = (struct monitor_cpu){
			.pkrs = BULKHEAD_PKRS_CORE,
			.id = i,
			.is_started = true,
			.mailbox = memset(aligned_alloc(PAGE_SIZE, sizeof(struct bulkhead_mailbox)), 0,
					  sizeof(struct bulkhead_mailbox)),
			.new_ptes = calloc(1, PAGE_SIZE),
			.gdt.address = GDT + i * PAGE_SIZE,
			.root = calloc(1, PAGE_SIZE),
			.pgd = bulkhead_kernel_pgd,
		};
		map_frame(GDT + i * PAGE_SIZE, new_frame(FRAME_MONITOR));
	}
}

/*
 * Each has an entry and an exit. The first three are sealed, which is one too many. The
 * others are loaded already, and outnumber the keys.
 */
static void make_compartments(void)
{
	bulkhead_nr_compartments = NR_COMPARTMENTS + 1;
	bulkhead_compartments = calloc(bulkhead_nr_compartments, sizeof(*bulkhead_compartments));
	bulkhead_nr_rules = 2 * NR_COMPARTMENTS + 1;
	bulkhead_rules = calloc(bulkhead_nr_rules + 1, sizeof(*bulkhead_rules));
	bulkhead_holdings = calloc(NR_FRAMES, sizeof(*bulkhead_holdings));
	bulkhead_activations = calloc(NR_STACKS, sizeof(*bulkhead_activations));
	bulkhead_stack_area = MODULES_VADDR;
	for (int id = 1; id <= NR_COMPARTMENTS; id++) {
		bulkhead_compartments[id] = (struct compartment){
			.is_sealed = id <= 3, .group = id % 4, .first_rule = 2 * id - 1, .end_rule = 2 * id + 1
		};
		bulkhead_rules[2 * id - 1] = (struct rule){ .kind = RULE_ENTRY, .compartment = id };
		bulkhead_rules[2 * id] = (struct rule){
			.kind = RULE_EXIT, .compartment = id, .export = KERNEL_TEXT
		};
		if (id > 3) {
			monitor_load(bulkhead_cpus, id, 0, 0);
			bulkhead_rules[2 * id - 1].target = KERNEL_TEXT;
		}
	}
}

static void make_iommu(void)
{
	bulkhead_nr_iommus = 1;
	bulkhead_iommus = malloc(sizeof(*bulkhead_iommus));
	*bulkhead_iommus = (struct iommu){
		.registers = (void *)IOMMU_REGISTERS,
		.first_frame = IOMMU_FRAME, .end_frame = IOMMU_FRAME + 1,
		.faults_start = 0x220, .faults_end = 0x230,
		.queue = frame_address(new_frame(FRAME_MONITOR)),
		.descriptor_size = 16,
		.is_done_at = data_frame << PAGE_SHIFT,
	};
	root_table_frame = new_frame(FRAME_DMA_ROOT);
	irq_table_frame = new_frame(FRAME_DMA_IRQS);
	map_frame(IOMMU_REGISTERS, IOMMU_FRAME);
}

static void choose_signers(void)
{
	bulkhead_takes_any_module = one_in(2);
	bulkhead_jit_is_shut = !bulkhead_takes_any_module;
	bulkhead_nr_signers = 2;
	for (int i = 0; i < 2; i++) {
		bulkhead_signers[i].words = genuine.key_size / sizeof(u64);
		memcpy(bulkhead_signers[i].modulus, genuine.modulus, genuine.key_size);
	}
	/* The first key has signed nothing. */
	bulkhead_signers[0].modulus[1]++;
}

void boot(void)
{
	unsigned long pfn, address;

	start_machine();
	retires_tables = one_in(2);
	bulkhead_direct_map = DIRECT_MAP;
	bulkhead_nr_frames = NR_FRAMES;
	bulkhead_frame_limit = 1 << 24;
	bulkhead_frames = calloc(NR_FRAMES, sizeof(u64));
	bulkhead_blocks = calloc(nr_blocks(), sizeof(u64));
	bulkhead_journal = calloc(1, JOURNAL_SIZE);
	bulkhead_journal_room = JOURNAL_SIZE;
	for (pfn = 0; pfn < POOL + POOL_SIZE; pfn++)
		bulkhead_frames[pfn] = pfn >= POOL ? FRAME_SPARE : FRAME_LOW;

	bulkhead_frames[DEVICE_MEMORY] = FRAME_NOT_RAM;
	bulkhead_kernel_pgd = frame_address(new_frame(FRAME_PGD));
	data_frame = new_frame(FRAME_MONITOR);
	for (address = (unsigned long)__data_start; address < (unsigned long)_end;
	     address = (address & PAGE_MASK) + PAGE_SIZE)
		map_frame(address, data_frame);
	make_text();
	make_cpus();
	make_compartments();
	make_iommu();
	choose_signers();
	for (pfn = 0; pfn < AREA_PAGES; pfn++)
		map_frame(MODULES_VADDR + pfn * PAGE_SIZE, LOOSE + pfn);

	/* All tables first, so that each has its key. The last loose frames are fit for secrets. */
	for (pfn = 0; pfn < NR_FRAMES; pfn++)
		make_leaf((unsigned long)frame_address(pfn));
	for (pfn = 0; pfn < NR_FRAMES; pfn++) {
		if (pfn < LOOSE + LOOSE_SIZE - 16 || pfn >= LOOSE + LOOSE_SIZE)
			map_frame((unsigned long)frame_address(pfn), pfn);
		first_types[pfn] = frame_type(pfn);
		bulkhead_blocks[pfn / PTRS_PER_PTE] += frame_type(pfn) != FRAME_PLAIN;
	}
	bulkhead_locked = true;
}
