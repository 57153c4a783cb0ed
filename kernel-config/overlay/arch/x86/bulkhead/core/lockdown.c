// SPDX-License-Identifier: GPL-2.0-only
/*
 * Turning the monitor on, just before init runs. The kernel is trusted up to here.
 *
 * Give every protected frame its type; then walk all page tables, and give every
 * mapping of such a frame its key. So no alias is missed, whoever made it.
 */
#include <linux/cpu.h>
#include <linux/efi.h>
#include <linux/memory.h>
#include <linux/mm.h>
#include <linux/set_memory.h>
#include <linux/stop_machine.h>
#include <asm/desc.h>
#include <asm/realmode.h>
#include <asm/sections.h>
#include <asm/setup.h>
#include <asm/text-patching.h>
#include <asm/tlbflush.h>
#include <asm/vdso.h>

#include "../compartments/compartments.h"
#include "../shared/journal.h"
#include "../shared/sequences.h"

#define pages_in(start, end)	PFN_UP((unsigned long)(end) - (unsigned long)(start))

static bool image_is_clean(void)
{
	const u8 *sequence = find_sequence(__bulkhead_text_end,
					   PFN_ALIGN(_etext) - (unsigned long)__bulkhead_text_end);

	if (sequence)
		pr_err("%pS holds %3ph; build with bulkhead-rewrite\n", sequence, sequence);
	return !sequence;
}

/*
 * Firmware code runs in ring 0, on page tables of its own, and has never been scanned. The
 * kernel has read its keys and Secure Boot's state by now.
 */
static void shut_firmware_out(void)
{
#ifdef CONFIG_EFI
	if (!efi_enabled(EFI_RUNTIME_SERVICES))
		return;
	efivars_generic_ops_unregister();
	clear_bit(EFI_RUNTIME_SERVICES, &efi.flags);
	efi.runtime_supported_mask = 0;
	if (efi_rts_wq)
		flush_workqueue(efi_rts_wq);
	pr_info("EFI runtime services are off from here on\n");
#endif
}

static unsigned long image_end(void)
{
	return roundup(_brk_end, PMD_SIZE);
}

/*
 * Pages that the image has freed are still mapped in it. With that third mapping, they
 * could never become module text.
 */
static void unmap_freed_image(void)
{
	unsigned long address;
	u64 *leaf;

	for (address = (unsigned long)_text; address < image_end(); address += PAGE_SIZE) {
		leaf = kernel_leaf(address);
		if (leaf && (address >= PAGE_ALIGN(_brk_end) ||
			     !PageReserved(pfn_to_page(entry_pfn(*leaf)))))
			*leaf = 0;
	}
}

/* Give @type to the frames that are mapped in a range. Guard pages are skipped. */
void bulkhead_set_type(const void *start, size_t size, int type)
{
	unsigned long address = (unsigned long)start;

	for (; address < (unsigned long)start + size; address += PAGE_SIZE)
		if (kernel_leaf(address))
			bulkhead_frames[entry_pfn(*kernel_leaf(address))] = type;
}

/*
 * Protect read-only data, including __ro_after_init: the lists of security hooks and
 * the table of system calls, for example. A stock kernel lets a second mapping write
 * them.
 */
static void set_constant_types(void)
{
	bulkhead_set_type(__start_rodata, __end_rodata - __start_rodata, FRAME_MONITOR);
	/* User space maps these. */
	bulkhead_set_type(vdso_image_64.data, vdso_image_64.size, FRAME_PLAIN);
#ifdef CONFIG_IA32_EMULATION
	bulkhead_set_type(vdso_image_32.data, vdso_image_32.size, FRAME_PLAIN);
#endif
#ifdef CONFIG_X86_X32_ABI
	bulkhead_set_type(vdso_image_x32.data, vdso_image_x32.size, FRAME_PLAIN);
#endif
}

static void set_types(void)
{
	bulkhead_set_type(_text, _etext - _text, FRAME_TEXT);
	bulkhead_set_type(_text, __bulkhead_text_end - _text, FRAME_FIXED_TEXT);
	bulkhead_set_type(__entry_text_start, __entry_text_end - __entry_text_start,
			  FRAME_FIXED_TEXT);

	bulkhead_set_type(__bulkhead_data_start, __bulkhead_data_end - __bulkhead_data_start,
			  FRAME_MONITOR);
	bulkhead_set_type(bulkhead_frames, bulkhead_nr_frames * sizeof(u64), FRAME_MONITOR);
	bulkhead_set_type(bulkhead_blocks, nr_blocks() * sizeof(u64), FRAME_MONITOR);
	bulkhead_set_type(bulkhead_journal, bulkhead_journal_room, FRAME_MONITOR);
	if (!weakened(BULKHEAD_WEAK_CONSTANTS))
		set_constant_types();
	if (IS_ENABLED(CONFIG_BULKHEAD_CREDENTIALS))
		bulkhead_set_cred_types();
	if (IS_ENABLED(CONFIG_BPF_JIT))
		bulkhead_set_jit_types();
	bulkhead_set_cpu_types();
	bulkhead_list_kernel_sites();
}

/* A table from the pool may have its type already. */
static bool adopt_table(struct table_walk *walk, unsigned long pfn, int type)
{
	if (pfn >= bulkhead_nr_frames || (frame_type(pfn) > FRAME_SPARE &&
					  (!is_lower_user_table(type) || bulkhead_frames[pfn] != type)))
		panic(pr_fmt("the page table in frame %#lx is not in RAM, or is shared"), pfn);
	bulkhead_frames[pfn] = is_lower_user_table(type) ? type + FRAME_ONE_MAPPING : type;
	return true;
}

static void count_protected_frames(void)
{
	unsigned long pfn;

	for (pfn = 0; pfn < bulkhead_nr_frames; pfn++)
		if (frame_type(pfn) != FRAME_PLAIN)
			bulkhead_blocks[pfn / PTRS_PER_PTE] += BLOCK_ONE_PROTECTED;
}

static void skip_leaf(struct table_walk *walk, u64 *entry, int table_type,
		      unsigned long address, unsigned long pages)
{
}

static bool enter_table(struct table_walk *walk, unsigned long pfn, int type)
{
	return true;
}

static void adopt_leaf(struct table_walk *walk, u64 *entry, int table_type,
		       unsigned long address, unsigned long pages)
{
	unsigned long first = entry_pfn(*entry) & -pages, pfn;
	bool is_kernel = is_kernel_table(table_type);
	int type = has_iommu_registers(first, pages) ? FRAME_MONITOR : frame_type(first);

	for (pfn = first; pfn < min(first + pages, bulkhead_nr_frames); pfn++) {
		if (frame_type(pfn) != FRAME_PLAIN && (pages > 1 || !is_kernel))
			panic(pr_fmt("%#lx maps the protected frame %#lx, and cannot have its key"),
			      address, pfn);
		if (pages > 1 && !is_kernel)
			bulkhead_blocks[pfn / PTRS_PER_PTE] += pfn % PTRS_PER_PTE ? 0 : BLOCK_ONE_MAPPING;
		else if (is_counted(frame_type(pfn)))
			bulkhead_frames[pfn] += FRAME_ONE_MAPPING;
	}
	if (!is_kernel)
		return;

	*entry = with_key(*entry, key_for(type)) | _PAGE_ACCESSED;
	if (is_text(type) || type == FRAME_LOW)
		*entry &= ~(_PAGE_RW | _PAGE_DIRTY);
	/* The boot text is still in use. */
	if (!is_text(type) || address < (unsigned long)_text)
		*entry |= _PAGE_NX;
}

static void protect(void)
{
	struct table_walk tables = { adopt_table, skip_leaf };
	struct table_walk leaves = { enter_table, adopt_leaf };
	const char *page;

	/* The first call to the monitor will close the keys again. */
	wrmsrl(MSR_IA32_PKRS, BULKHEAD_PKRS_MONITOR);

	bulkhead_frame_limit = 1UL << (boot_cpu_data.x86_phys_bits - PAGE_SHIFT);
	bulkhead_route_traps();
	unmap_freed_image();
	set_types();
	bulkhead_set_compartment_types();
	bulkhead_walk_tables(&tables);
	bulkhead_adopt_iommus();
	count_protected_frames();
	bulkhead_walk_tables(&leaves);

	/* From here on the instruction gates call the monitor's writes, not the boot text. */
	WRITE_ONCE(bulkhead_locked, true);
	for (page = _text; page < __bulkhead_boot_text_end; page += PAGE_SIZE)
		*kernel_leaf((unsigned long)page) = 0;
}

struct progress {
	atomic_t landed;
	bool is_done;
};

static int lock_down_cpu(void *data)
{
	struct progress *progress = data;

	bulkhead_use_landing();
	atomic_inc(&progress->landed);
	if (smp_processor_id() == cpumask_first(cpu_online_mask)) {
		atomic_cond_read_acquire(&progress->landed, VAL == num_online_cpus());
		protect();
		/* The other CPUs flush only after the last PTE has changed. */
		smp_store_release(&progress->is_done, true);
	}
	/* Pairs with the store above. */
	smp_cond_load_acquire(&progress->is_done, VAL);
	bulkhead_request(BULKHEAD_FLUSH);
	return 0;
}

/* Until lock-down the instruction gate uses the boot text's write. */
static void erase_cr3_write(void)
{
	static const u8 traps[] = { INT3_INSN_OPCODE, INT3_INSN_OPCODE, INT3_INSN_OPCODE };

	guard(mutex)(&text_mutex);
	text_poke(bulkhead_insn_cr3, traps, sizeof(traps));
}

static const char *lock_down(void)
{
	struct progress progress = { };
	const char *obstacle;

	if (!rodata_enabled)
		return "rodata=off";
	if (cpu_feature_enabled(X86_FEATURE_CALL_DEPTH))
		return "retbleed=stuff";
	if (!image_is_clean())
		return "the image has not been rewritten";
	if (IS_ENABLED(CONFIG_BPF_JIT) && !bulkhead_jit_areas_are_clean())
		return "a BPF program holds a privileged sequence";
	if (!bulkhead_allocate_journal())
		return "no room for the journal; lower bulkhead.journal=";
	if (!bulkhead_allocate_sites() ||
	    (IS_ENABLED(CONFIG_X86_MCE) && !bulkhead_copy_user_accesses()) ||
	    set_memory_4k((unsigned long)_text, pages_in(_text, image_end())))
		return "out of memory";

	/* Starting a CPU needs the boot text, which is about to be unmapped. */
	cpu_hotplug_disable();
	obstacle = bulkhead_prepare_iommus() ?: bulkhead_prepare_cpus();
	if (obstacle) {
		cpu_hotplug_enable();
		return obstacle;
	}

	shut_firmware_out();
	bulkhead_load_policy();
	bulkhead_choose_signers();
	bulkhead_trap_restarts();
	bulkhead_prepare_vectors();
	if (bulkhead_has_fixed_roots)
		erase_cr3_write();
	if (weakened(BULKHEAD_WEAK_RECHECKS))
		bulkhead_remove_rechecks();

	/* text_mutex keeps lock-down from coming in the middle of a text patch. */
	cpus_read_lock();
	mutex_lock(&text_mutex);
	stop_machine_cpuslocked(lock_down_cpu, &progress, cpu_online_mask);
	mutex_unlock(&text_mutex);
	cpus_read_unlock();
	bulkhead_flush_parked_cpus();
	return NULL;
}

void bulkhead_lock_down(void)
{
	char state[80];

	if (!bulkhead_why_off)
		bulkhead_why_off = lock_down();

	bulkhead_describe_state(state, sizeof(state));
	if (bulkhead_active() && !bulkhead_weakened)
		pr_info("the kernel is %s\n", state);
	else
		pr_warn("the kernel is %s\n", state);
	if (bulkhead_active())
		pr_info("roots: %s; module code: %s; JIT: %s; DMA: %s\n", bulkhead_describe_roots(),
			bulkhead_describe_modules(), bulkhead_describe_jit(), bulkhead_describe_dma());
}
