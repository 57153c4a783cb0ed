// SPDX-License-Identifier: GPL-2.0-only
/* Deciding whether the monitor will run, and setting its memory aside. */
#include <linux/log2.h>
#include <linux/memblock.h>
#include <linux/memory.h>
#include <linux/sizes.h>
#include <asm/processor.h>
#include <asm/text-patching.h>

#include "../compartments/compartments.h"

#define CPUID_7_ECX_PKS		BIT(31)
#define DEFAULT_POOL_SHARE	32	/* the pool of page tables is 1/32 of RAM */
#define SMALLEST_POOL		SZ_4M

const char *bulkhead_why_off;

static bool turned_off __ro_after_init, keeps_pcid __ro_after_init;
static unsigned long pool_bytes __initdata;

static const char *const protections[] = {
	[const_ilog2(BULKHEAD_WEAK_KEYS)]		= "keys",
	[const_ilog2(BULKHEAD_WEAK_TABLES)]		= "tables",
	[const_ilog2(BULKHEAD_WEAK_XOM)]		= "xom",
	[const_ilog2(BULKHEAD_WEAK_SCAN)]		= "scan",
	[const_ilog2(BULKHEAD_WEAK_REGISTERS)]		= "registers",
	[const_ilog2(BULKHEAD_WEAK_RECHECKS)]		= "rechecks",
	[const_ilog2(BULKHEAD_WEAK_NMI)]		= "nmi",
	[const_ilog2(BULKHEAD_WEAK_CREDENTIALS)]	= "credentials",
	[const_ilog2(BULKHEAD_WEAK_CONSTANTS)]		= "constants",
	[const_ilog2(BULKHEAD_WEAK_RESTART)]		= "restart",
	[const_ilog2(BULKHEAD_WEAK_SITES)]		= "sites",
	[const_ilog2(BULKHEAD_WEAK_DMA)]		= "dma",
};

static int __init parse_off(char *value)
{
	if (!value || strcmp(value, "off"))
		return -EINVAL;
	turned_off = true;
	return 0;
}
early_param("bulkhead", parse_off);

static int __init parse_tables(char *value)
{
	unsigned long bytes = value ? memparse(value, &value) : 0;

	if (!bytes || *value)
		return -EINVAL;
	pool_bytes = bytes;
	return 0;
}
early_param("bulkhead.tables", parse_tables);

static int __init parse_pcid(char *value)
{
	return kstrtobool(value ?: "1", &keeps_pcid);
}
early_param("bulkhead.pcid", parse_pcid);

#if IS_ENABLED(CONFIG_BULKHEAD_SELFTEST)
static int __init parse_weaken(char *list)
{
	char *name;
	int bit;

	while ((name = strsep(&list, ","))) {
		bit = match_string(protections, ARRAY_SIZE(protections), name);
		if (bit < 0)
			return -EINVAL;
		bulkhead_weakened |= BIT(bit);
	}
	return 0;
}
early_param("bulkhead.weaken", parse_weaken);
#endif

/* For bulkhead.weaken=rechecks: turn the way out of each of the monitor's checks into nops. */
void bulkhead_remove_rechecks(void)
{
	static const u8 nops[] = { BYTES_NOP5, BYTES_NOP5 };
	u8 *const halts[] = {
		bulkhead_halt_enter, bulkhead_halt_leave, bulkhead_halt_msr,
		bulkhead_halt_policy, bulkhead_halt_cr0, bulkhead_halt_cr4,
	};
	int i;

	mutex_lock(&text_mutex);
	for (i = 0; i < ARRAY_SIZE(halts); i++)
		text_poke(halts[i], nops, sizeof(nops));
	mutex_unlock(&text_mutex);
}

static const char *find_obstacle(void)
{
	if (turned_off)
		return "bulkhead=off";
	if (boot_cpu_data.cpuid_level < 7 || !(cpuid_ecx(7) & CPUID_7_ECX_PKS))
		return "this CPU has no PKS";
	if (!boot_cpu_has(X86_FEATURE_SMEP) || !boot_cpu_has(X86_FEATURE_SMAP) ||
	    !boot_cpu_has(X86_FEATURE_NX) || !boot_cpu_has(X86_FEATURE_PGE))
		return "SMEP, SMAP, NX or PGE is missing";
	return NULL;
}

bool bulkhead_wanted(void)
{
	static bool has_looked;

	if (!has_looked)
		bulkhead_why_off = find_obstacle();
	has_looked = true;
	return !bulkhead_why_off;
}

bool bulkhead_wants_fixed_roots(void)
{
	return bulkhead_wanted() && !keeps_pcid;
}

static void __init mark_holes(void)
{
	unsigned long start, end;
	int i;

	memset64(bulkhead_frames, FRAME_NOT_RAM, max_pfn);
	for_each_mem_pfn_range(i, MAX_NUMNODES, &start, &end, NULL)
		if (start < max_pfn)
			memset64(bulkhead_frames + start, FRAME_PLAIN, min(end, max_pfn) - start);
}

void __init bulkhead_reserve_memory(void)
{
	phys_addr_t ram = memblock_phys_mem_size(), pool;

	bulkhead_direct_map = PAGE_OFFSET;
	bulkhead_kernel_pgd = __va(__pa_symbol(swapper_pg_dir));
	if (!bulkhead_wanted())
		return;

	/* PEBS, BTS, PT and LBR write to memory, or have perf read text. See msr_policy.h. */
	setup_clear_cpu_cap(X86_FEATURE_DTES64);
	setup_clear_cpu_cap(X86_FEATURE_INTEL_PT);
	setup_clear_cpu_cap(X86_FEATURE_ARCH_LBR);
	/* The CPU would write the table of HFI to a physical address that an MSR names. */
	setup_clear_cpu_cap(X86_FEATURE_HFI);

	pool_bytes = clamp_t(u64, pool_bytes ?: ram / DEFAULT_POOL_SHARE, SMALLEST_POOL, ram / 2);
	pool_bytes = PAGE_ALIGN(pool_bytes);
	pool = memblock_phys_alloc(pool_bytes, PAGE_SIZE);
	bulkhead_frames = memblock_alloc(PAGE_ALIGN(max_pfn * sizeof(u64)), PAGE_SIZE);
	bulkhead_blocks = memblock_alloc(PAGE_ALIGN(DIV_ROUND_UP(max_pfn, PTRS_PER_PTE) *
						    sizeof(u64)), PAGE_SIZE);
	if (!pool || !bulkhead_frames || !bulkhead_blocks) {
		bulkhead_why_off = "no room for the page tables; lower bulkhead.tables=";
		return;
	}

	bulkhead_nr_frames = max_pfn;
	mark_holes();
	bulkhead_init_pool(PHYS_PFN(pool), PHYS_PFN(pool_bytes));
}

int bulkhead_describe_state(char *buf, size_t size)
{
	unsigned long removed = bulkhead_weakened;
	const char *separator = "weakened (";
	int bit, length = 0;

	if (!bulkhead_active())
		return scnprintf(buf, size, "unprotected (%s)", bulkhead_why_off ?: "still booting");
	if (!removed)
		return scnprintf(buf, size, bulkhead_learning ? "learning" : "protected");

	for_each_set_bit(bit, &removed, ARRAY_SIZE(protections)) {
		length += scnprintf(buf + length, size - length, "%s%s", separator,
				    protections[bit]);
		separator = ",";
	}
	return length + scnprintf(buf + length, size - length, ")");
}
