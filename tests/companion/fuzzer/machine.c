/*
 * Memory, the MMU and the IOMMU. The direct map is always there. Any other address is mapped
 * when the monitor touches it, by the machine's page tables, and stays until a flush.
 */
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include "fuzzer.h"

struct tlb tlbs[NR_CPUS], iotlb;

static int ram;
static bool has_mappings;
static u32 queue_tail;

static void *map(unsigned long address, size_t size, int rights, int file, off_t offset)
{
	void *at = mmap((void *)address, size, rights,
			MAP_FIXED | (file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED), file, offset);

	require(at != MAP_FAILED, "cannot map %#lx", address);
	return at;
}

static void on_fault(int signal, siginfo_t *info, void *context)
{
	unsigned long address = (unsigned long)info->si_addr;
	bool is_store = ((ucontext_t *)context)->uc_mcontext.gregs[REG_ERR] & 2;
	u64 *leaf = kernel_leaf(address), entry = leaf ? READ_ONCE(*leaf) : 0;

	require(entry & _PAGE_PRESENT && (!is_store || entry & _PAGE_RW),
		"the monitor faults at %#lx", address);
	require(!is_counted(frame_type(entry_pfn(entry))),
		"the monitor uses %#lx, which the kernel can remap", address);
	map(address & PAGE_MASK, PAGE_SIZE, PROT_READ | (entry & _PAGE_RW ? PROT_WRITE : 0), ram,
	    entry_pfn(entry) * PAGE_SIZE);
	WRITE_ONCE(has_mappings, true);
}

void invalidate_page(unsigned long address)
{
	if (__atomic_exchange_n(&has_mappings, false, __ATOMIC_SEQ_CST))
		mprotect((void *)KERNEL_TEXT, MODULES_END - KERNEL_TEXT, PROT_NONE);
}

void start_machine(void)
{
	struct sigaction action = { .sa_sigaction = on_fault, .sa_flags = SA_SIGINFO };

	ram = memfd_create("ram", 0);
	require(!ftruncate(ram, NR_FRAMES * PAGE_SIZE), "no memory");
	map(DIRECT_MAP, NR_FRAMES * PAGE_SIZE, PROT_READ | PROT_WRITE, ram, 0);
	map(KERNEL_TEXT, MODULES_END - KERNEL_TEXT, PROT_NONE, -1, 0);
	sigaction(SIGSEGV, &action, NULL);
}

/* Within one page, and only if the PTE lets the kernel. */
void kernel_store(unsigned long address, const void *bytes, size_t size)
{
	u64 *leaf = kernel_leaf(address), entry = leaf ? READ_ONCE(*leaf) : 0;

	if (entry & _PAGE_PRESENT && entry & _PAGE_RW && !entry_key(entry) && entry_pfn(entry) < NR_FRAMES)
		copy_bytes((u8 *)frame_address(entry_pfn(entry)) + address % PAGE_SIZE, bytes, size);
}

void monitor_write_cr4(unsigned long value)
{
	memset(&tlbs[this_cpu], 0, sizeof(*tlbs));
	invalidate_page(0);
}

/* The kernel's own mappings are global, so the model forgets nothing. */
void invpcid_flush_all_nonglobals(void)
{
}

void halt_for_good(void)
{
	finding("the monitor stopped the machine");
}

void fill_bytes(void *to, u8 byte, size_t size)
{
	while (size--)
		__atomic_store_n((u8 *)to++, byte, __ATOMIC_RELAXED);
}

void copy_bytes(void *to, const void *from, size_t size)
{
	while (size--)
		__atomic_store_n((u8 *)to++, __atomic_load_n((u8 *)from++, __ATOMIC_RELAXED),
				 __ATOMIC_RELAXED);
}

void copy_words(void *to, const void *from, size_t count)
{
	for (size_t i = 0; i < count; i++) {
		u64 word = READ_ONCE(((u64 *)from)[i]);

		if (word)
			interleave();
		WRITE_ONCE(((u64 *)to)[i], word);
	}
}

/* The monitor may have pointed a page of its own data at another frame. */
void zero_words(void *to, size_t count)
{
	u64 *leaf = (unsigned long)to < DIRECT_MAP ? kernel_leaf((unsigned long)to) : NULL;

	if (leaf && entry_pfn(*leaf) != data_frame)
		to = frame_address(entry_pfn(*leaf));
	for (size_t i = 0; i < count; i++)
		__atomic_store_n((u64 *)to + i, 0, __ATOMIC_RELAXED);
}

static void run_descriptor(struct iommu *iommu, const u64 *descriptor)
{
	int kind = descriptor[0] & 0xe0f;

	if (kind == 5) {
		require(descriptor[1] == iommu->is_done_at, "the IOMMU writes to %#llx", descriptor[1]);
		WRITE_ONCE(iommu->is_done, descriptor[0] >> 32);
	} else if (kind == 2 && (descriptor[0] >> 4 & 3) == 1) {
		memset(&iotlb, 0, sizeof(iotlb));
	} else {
		require(kind == 1 || kind == 2 || kind == 4, "the IOMMU is given %#llx", descriptor[0]);
	}
}

u32 readl(void *address)
{
	return (unsigned long)address == IOMMU_REGISTERS + 0x88 ? queue_tail : 0;
}

void writel(u32 value, void *address)
{
	unsigned long offset = (unsigned long)address - IOMMU_REGISTERS;
	struct iommu *iommu = bulkhead_iommus;

	if (offset != 0x88) {
		require((offset >= 0x34 && offset < 0x48) || (offset >= 0x220 && offset < 0x230),
			"a write to the IOMMU's register %#lx", offset);
		require(offset != 0x40 || !value || value >> 20 == 0xfee, "faults go to %#x", value);
		return;
	}
	for (; queue_tail != value; queue_tail = (queue_tail + 16) % PAGE_SIZE)
		run_descriptor(iommu, iommu->queue + queue_tail / sizeof(u64));
}

void monitor_sha256_update(struct sha256_state *state, const u8 *data, unsigned int size)
{
	SHA256_Update(&state->context, data, size);
}

void monitor_sha256_final(struct sha256_state *state, u8 *hash)
{
	SHA256_Final(hash, &state->context);
}
