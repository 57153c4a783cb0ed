/* Requests as a hostile kernel might make them: mostly plausible, so that they get somewhere. */
#include "fuzzer.h"

struct tally *tally;

#define CPU (&bulkhead_cpus[this_cpu])
#define one_of(...) (((const u64[]){ __VA_ARGS__ })[below(sizeof((u64[]){ __VA_ARGS__ }) / 8)])

static long ask_exactly(int request, u64 word0, u64 word1, u64 word2)
{
	long error;

	if (request == BULKHEAD_RETIRE && !retires_tables)
		return 0;
	error = monitor_dispatch(request, word0, word1, word2, 0, CPU).error;
	/* A report always ends as a refusal does. */
	if (error >= 0 || request == BULKHEAD_REPORT || request == BULKHEAD_REPORT_NOTE)
		__sync_fetch_and_add(&tally->granted[request], 1);
	else
		__sync_fetch_and_add(&tally->refused, 1);
	require((CPU->pkrs & 0x3c) == 0x2c, "request %d leaves with the rights %#x", request, CPU->pkrs);
	return error;
}

static u64 spoiled(u64 word)
{
	if (!one_in(24))
		return word;
	return one_of(word ^ BIT_ULL(below(64)), word ^ BIT_ULL(below(16)), word + 1, word - 1, -word, 0,
		      -1, random_word(), word + PAGE_SIZE, U32_MAX);
}

static long ask(int request, u64 word0, u64 word1, u64 word2)
{
	return ask_exactly(request, spoiled(word0), spoiled(word1), spoiled(word2));
}

static u64 any_frame(void)
{
	return one_of(below(3), POOL + below(POOL_SIZE), BOOT_FRAMES + below(32), IOMMU_FRAME,
		      LOOSE + below(LOOSE_SIZE), LOOSE + LOOSE_SIZE - 1 - below(24),
		      LOOSE + LOOSE_SIZE - 1 - below(24), (2 + below(3)) * PTRS_PER_PTE + below(2));
}

static u64 frame_of(int type)
{
	for (int tries = 0; tries < 64; tries++) {
		u64 pfn = one_of(POOL + below(POOL_SIZE), BOOT_FRAMES + below(32), any_frame());

		if (frame_type(pfn) == type)
			return pfn;
	}
	return any_frame();
}

static u64 address_of(u64 pfn)
{
	return (u64)frame_address(pfn);
}

static u64 area_page(void)
{
	return MODULES_VADDR + below(AREA_PAGES + 1) * PAGE_SIZE;
}

static u64 any_page(void)
{
	return one_of(area_page(), area_page(), area_page(), address_of(any_frame()), IOMMU_REGISTERS,
		      KERNEL_TEXT + below(12) * PAGE_SIZE);
}

static u64 page_of(int type)
{
	for (int tries = 0; tries < 32; tries++) {
		u64 address = any_page();

		if (type_at(address) == type)
			return address;
	}
	return any_page();
}

static u64 user_leaf(void)
{
	return one_in(4) ? 0 : any_frame() << PAGE_SHIFT | _PAGE_PRESENT | _PAGE_USER | below(2) * _PAGE_RW;
}

static void update(u64 entry, u64 value)
{
	if (one_in(8))
		ask(BULKHEAD_UPDATE, entry, one_of(KEEP_ALL_BUT_WRITE, -1, ~_PAGE_NX, ~PTE_KEY_MASK, ~1ULL),
		    one_of(0, _PAGE_RW, _PAGE_PRESENT, _PAGE_PSE, PAGE_SIZE));
	else
		ask(BULKHEAD_UPDATE, entry, 0, value);
}

static void update_user(void)
{
	int type = FRAME_PGD + below(4);
	u64 value = user_leaf();

	if (type != FRAME_USER_PTE && !one_in(6))
		value = (one_in(8) ? any_frame() << PAGE_SHIFT | _PAGE_PSE : frame_of(type + 1) << PAGE_SHIFT) |
			_PAGE_PRESENT | _PAGE_USER | _PAGE_RW;
	update(address_of(frame_of(type)) + one_of(0, 0, 0, 1, 1, 256) * sizeof(u64), value);
}

static void update_kernel(void)
{
	u64 *leaf = kernel_leaf(any_page()), entry = (u64)leaf + one_of(0, 0, 8);
	u64 value = one_of(any_frame(), LOOSE + below(AREA_PAGES)) << PAGE_SHIFT |
		    _PAGE_PRESENT | _PAGE_RW | _PAGE_NX;

	if (!leaf || one_in(8))
		entry = address_of(frame_of(FRAME_KERNEL_PUD + below(3))) + below(3) * sizeof(u64);
	update(entry, one_in(4) ? 0 : value);
}

static void update_batch(void)
{
	struct bulkhead_mailbox *mailbox = CPU->mailbox;

	for (int i = 0; i < 3; i++)
		((u64 *)CPU->new_ptes)[i] = spoiled(user_leaf());
	for (int kind = 0; kind < BULKHEAD_RUN_KINDS; kind++) {
		u64 start = address_of(frame_of(FRAME_USER_PTE)) + below(2) * sizeof(u64);

		mailbox->nr_runs[kind] = spoiled(below(2));
		mailbox->runs[kind][0] = (struct pte_run){ spoiled(start), spoiled(start + 8 * below(3)) };
	}
	ask(BULKHEAD_UPDATE_BATCH, 0, 0, 0);
}

static void use_pool(void)
{
	if (one_in(2))
		ask(BULKHEAD_RETIRE, address_of(frame_of(FRAME_USER_PUD + below(3))), 0, 0);
	else if (one_in(2))
		ask(BULKHEAD_RECYCLE, address_of(frame_of(FRAME_RETIRED)), 0, 0);
	else
		ask(BULKHEAD_MAKE_TABLE, address_of(frame_of(FRAME_SPARE)),
		    one_in(4) ? FRAME_DMA_PTE + one_of(0, 0, 0, below(8)) : FRAME_PGD + below(4), 0);
}

static void flush(void)
{
	ask(BULKHEAD_FLUSH, 0, 0, 0);
}

static void switch_root(void)
{
	ask(BULKHEAD_SWITCH_ROOT, frame_of(FRAME_PGD) << PAGE_SHIFT, 0, 0);
}

/* Halves of sequences, and instructions that a patch may replace. */
static void some_code(u8 *code, size_t size)
{
	while (size--)
		*code++ = one_of(0x0f, 0x30, 0x22, 0x01, 0x90, 0x66, 0xeb, 0xe9, 0xcc, 0xcc, 0, 0, 0);
}

static u64 near_edge(void)
{
	return one_of(below(4), PAGE_SIZE - 1 - below(8));
}

static void make_text(void)
{
	u64 offset = near_edge();
	u8 code[8];

	switch (below(5)) {
	case 0:
		some_code(code, sizeof(code));
		kernel_store(area_page() + offset, code, min(sizeof(code), PAGE_SIZE - offset));
		break;
	case 1:
		ask(BULKHEAD_FREEZE, any_page(), 1 + below(3), below(2));
		break;
	case 2:
		ask(BULKHEAD_SEAL, page_of(FRAME_FROZEN), 1 + below(2), below(2));
		break;
	case 3:
		ask(BULKHEAD_RELEASE, page_of(FRAME_FROZEN), 1 + below(2), 0);
		break;
	default:
		some_code((u8 *)CPU->mailbox->message, sizeof(code));
		ask(BULKHEAD_WRITE_CODE, page_of(FRAME_JIT) + offset, 1 + below(sizeof(code)), 0);
	}
}

static void patch(void)
{
	u64 site = one_in(3) ? area_page() + one_of(near_edge(), 0x40, 0x50, 0x60) :
		   KERNEL_TEXT + below(TEXT_PAGES * PAGE_SIZE / SITE_SPACING) * SITE_SPACING;
	u64 bytes = one_of(0x441f0f, 0xe9 | (KEY_DISTANCE - 5) << 8, 0xe8 | random_word() << 8, 0xccccccccc3,
			   0xe9 | 0x300f00, 0xe9 | 0x0f00000000, 0x9066, 0x0feb);

	ask(BULKHEAD_DESCRIBE_SITE + below(4), site, bytes, bytes >> 16 ? 5 : one_of(2, 5));
}

static void admit(void)
{
	memcpy(CPU->mailbox->message + LONGEST_SIGNATURE - genuine.key_size, genuine.signature,
	       genuine.key_size);
	ask(BULKHEAD_ADMIT_MODULE, 0, 0, 0);
}

/* What a fault on a secret page does: it makes the missing tables, and maps the page. */
static void fault_on_secret(void)
{
	u64 pgd = frame_of(FRAME_PGD), table = pgd, next;
	u64 pfn = one_of(frame_of(FRAME_SECRET), LOOSE + LOOSE_SIZE - 1 - below(16));
	u64 link = _PAGE_PRESENT | _PAGE_USER | _PAGE_RW;

	for (int type = FRAME_USER_PUD; type <= FRAME_USER_PTE && table < NR_FRAMES; type++, table = next) {
		next = entry_pfn(READ_ONCE(*frame_address(table)));
		if (frame_type(next) == type && !one_in(8))
			continue;
		next = frame_of(one_in(2) ? FRAME_SPARE : type);
		ask(BULKHEAD_MAKE_TABLE, address_of(next), type, 0);
		ask(BULKHEAD_UPDATE, address_of(table), 0, next << PAGE_SHIFT | link);
	}
	ask(BULKHEAD_KEEP_SECRET, pfn, pgd, 0);
	ask(BULKHEAD_UPDATE, address_of(table), 0, pfn << PAGE_SHIFT | link);
}

static void use_secrets(void)
{
	u64 address = below(2) << 39 | below(2) << 30 | below(2) << 21;

	if (one_in(4))
		fault_on_secret();
	else if (one_in(4))
		ask(BULKHEAD_WIPE_SECRET, frame_of(FRAME_SECRET), 0, 0);
	else
		ask(BULKHEAD_KEEP_SECRET, any_frame(), frame_of(FRAME_PGD), one_of(0, address));
}

static void use_iommu(void)
{
	int type = FRAME_DMA_PTE + one_of(0, 0, 0, below(8));
	u64 entry = address_of(frame_of(type)) + 16 * below(3), width = 1 + below(3);
	u64 old = frame_type(direct_pfn(entry)) == type ? READ_ONCE(*(u64 *)entry) : 0;
	u64 target = type == FRAME_DMA_PTE ? any_frame() :
		     frame_of(type == FRAME_DMA_CONTEXT ? FRAME_DMA_PTE + 1 + width : type - 1);

	if (one_in(8))
		ask(BULKHEAD_INVALIDATE_IOMMU, IOMMU_REGISTERS, below(8) | 0x20, any_frame() << PAGE_SHIFT);
	else if (one_in(8))
		ask(BULKHEAD_WRITE_IOMMU_REGISTER, IOMMU_REGISTERS + 4 * one_of(below(40), 0x88 + below(6)),
		    one_of(0xfee00000, random_word()), 0);
	else if (has_wide_entries(type))
		ask(BULKHEAD_SET_IOMMU_ENTRY, entry, target << PAGE_SHIFT | one_of(1, 1, 5, 9, 0), width);
	else
		ask(BULKHEAD_SET_DMA_PTE, entry, old, one_in(2) ? 0 : target << PAGE_SHIFT | below(4));
}

static void use_compartment(void)
{
	u64 id = 1 + below(NR_COMPARTMENTS), all = MODULES_VADDR << 32 | MODULES_END;
	u64 stack = 1 + below(6), frame = MODULES_VADDR + stack * STACK_SLOT_SIZE;

	switch (below(12)) {
	case 0:
		ask(one_in(6) ? BULKHEAD_UNLOAD : BULKHEAD_LOAD, id, all, 0);
		break;
	case 1:
		ask(BULKHEAD_REGISTER, id, 2 * id, KERNEL_TEXT);
		break;
	case 2 ... 3:
		ask(BULKHEAD_REGISTER, id, 2 * id - 1, page_of(FRAME_TEXT));
		break;
	case 4:
		ask(BULKHEAD_CLAIM, one_of(id, 1), one_of(any_page(), address_of(any_frame())), 1 + below(2));
		break;
	case 5:
		ask(BULKHEAD_DISOWN, any_frame(), below(BULKHEAD_KEY_STEP), 0);
		break;
	case 6:
		ask(BULKHEAD_WIPE, address_of(frame_of(FRAME_SEALED)) + near_edge(), below(16), 0);
		break;
	case 7:
		ask(BULKHEAD_ABANDON, stack, 0, 0);
		break;
	case 8:
		ask(BULKHEAD_RESUME, stack, 0, below(2));
		break;
	default:
		ask(BULKHEAD_ENTER, 2 * id - 1, frame, 1);
	}
}

static void leave_compartment(void)
{
	if (one_in(3))
		ask(BULKHEAD_SUSPEND, any_page() + near_edge(), X86_PF_PK | X86_PF_WRITE | X86_PF_PROT, 0);
	else
		ask(BULKHEAD_LEAVE, one_of(0, below(2 * NR_COMPARTMENTS), any_page() ^ BULKHEAD_GATE_TAG),
		    MODULES_VADDR + CPU->stack * STACK_SLOT_SIZE, 0);
}

static void use_identity(void)
{
	some_code((u8 *)CPU->mailbox->message, 32);
	if (one_in(4))
		ask(BULKHEAD_SEAL_RECORD, any_page(), 0, 0);
	else
		ask(BULKHEAD_WRITE_RECORD + below(2), page_of(FRAME_RECORD) + (near_edge() & ~7), below(4), 0);
}

static void ask_anything(void)
{
	int request = below(NR_REQUESTS);

	if (one_in(4))
		ask(BULKHEAD_LOAD_TLS, 0, one_of(0xcff3000000ffff, 0xaf9b000000ffff), 0);
	else if (one_in(4))
		ask(one_of(BULKHEAD_APPEND_AUDIT, BULKHEAD_REPORT_NOTE), below(40), 0, below(PAGE_SIZE + 9));
	else
		ask(request, one_of(any_page(), any_frame(), below(16)), one_of(any_frame(), below(16)),
		    one_of(any_page(), below(16)));
}

/* @kinds has a bit for each of the functions that may be chosen. */
void random_request(u64 kinds)
{
	static void (*const makers[])(void) = {
		update_user, update_user, update_user, update_kernel, update_batch, use_pool, flush, flush,
		switch_root, make_text, make_text, patch, admit, use_secrets, use_iommu,
		use_compartment, use_identity, ask_anything,
	};
	unsigned int kind = below(ARRAY_SIZE(makers));

	if (CPU->stack && !one_in(8))
		leave_compartment();
	else if (kinds >> kind & 1)
		makers[kind]();
}

static void put(u64 address, const u8 *bytes, size_t size, bool may_spoil)
{
	u8 copy[sizeof(genuine.file)] = { };

	memcpy(copy, bytes, size);
	for (int n = may_spoil ? 1 + below(4) : 0; n; n--)
		copy[one_of(below(size), below(0x100), size - 1 - below(0x400))] = one_of(0xff, random_word());
	for (size_t done = 0; done < size; done += PAGE_SIZE)
		kernel_store(address + done, copy + done, PAGE_SIZE);
}

static void flush_everywhere(void)
{
	for (this_cpu = 0; this_cpu < NR_CPUS; this_cpu++) {
		if (CPU->stack)
			ask_exactly(BULKHEAD_SUSPEND, 0, 0, 0);
		ask_exactly(BULKHEAD_FLUSH, 0, 0, 0);
	}
	this_cpu = 0;
}

/* What the loader does, often with a spoiled file or text. Other CPUs may finish it. */
void load_module(void)
{
	u64 text = area_page(), file = one_of(text + 2 * PAGE_SIZE, area_page());

	flush_everywhere();
	ask(BULKHEAD_FREEZE, text, 5, false);
	flush_everywhere();
	ask(BULKHEAD_RELEASE, text, 5, 0);
	put(text, genuine.text, sizeof(genuine.text), one_in(3));
	put(file, genuine.file, genuine.file_size, one_in(3));
	/* Another module altogether: the file's first section follows its header. */
	if (one_in(6)) {
		kernel_store(text, "other", 5);
		kernel_store(file + 0x40, "other", 5);
	}
	ask(BULKHEAD_FREEZE, text, 2, false);
	ask(BULKHEAD_FREEZE, file, 3, true);
	if (!one_in(8))
		flush_everywhere();
	ask(BULKHEAD_BEGIN_MODULE, file, genuine.file_size, text << 32 | (text + PAGE_SIZE));
	for (int steps = one_in(3) ? below(100) : 200; steps; steps--)
		admit();
}
