// SPDX-License-Identifier: GPL-2.0-only
/* Sending every vector through monitor/traps.S, and on to the handler that it had. */
#include <linux/gfp.h>
#include <linux/memory.h>
#include <linux/unaligned.h>
#include <asm/cpu_entry_area.h>
#include <asm/desc.h>
#include <asm/text-patching.h>
#include <asm/tlbflush.h>
#include <asm/trapnr.h>

#include "core.h"
#include "../shared/landing.h"

/* An NMI or a debug trap may come while another landing is in use. */
enum landing { FOR_NMI, FOR_DEBUG, FOR_ALL_ELSE, NR_LANDINGS };

/* The kernel has no use for this IST entry and those above it, without SEV. */
#define FIRST_IST	IST_INDEX_VC

static_assert(FIRST_IST + NR_LANDINGS == ARRAY_SIZE(cpu_tss_rw.x86_tss.ist));

static DEFINE_PER_CPU(void *, landings);

bool bulkhead_prepare_landing(unsigned int cpu)
{
	per_cpu(landings, cpu) = (void *)get_zeroed_page(GFP_KERNEL);
	return per_cpu(landings, cpu) &&
	       (!bulkhead_has_fixed_roots || bulkhead_prepare_root(cpu, per_cpu(landings, cpu)));
}

/* The IDT does not change after this. */
void bulkhead_prepare_vectors(void)
{
	const gate_desc *idt = (void *)CPU_ENTRY_AREA_RO_IDT;
	unsigned int vector;

	guard(mutex)(&text_mutex);
	for (vector = 0; vector < NR_VECTORS; vector++) {
		u8 *jump = bulkhead_vectors + vector * VECTOR_SIZE + VECTOR_JUMP;
		void *code = text_gen_insn(JMP32_INSN_OPCODE, jump, (void *)gate_offset(&idt[vector]));

		text_poke(jump, bulkhead_clean_branch(jump, code, JMP32_INSN_SIZE), JMP32_INSN_SIZE);
	}
}

void bulkhead_use_landing(void)
{
	struct x86_hw_tss *tss = &this_cpu_ptr(&cpu_tss_rw)->x86_tss;
	unsigned long page = (unsigned long)this_cpu_read(landings);
	u64 *landing;
	int i;

	for (i = 0; i < NR_LANDINGS; i++) {
		landing = (u64 *)(page + i * LANDING_SIZE);
		landing[LANDING_ENTRY_STACK / sizeof(u64)] = tss->sp0;
		landing[LANDING_DF_STACK / sizeof(u64)] = tss->ist[IST_INDEX_DF];
		landing[LANDING_NMI_STACK / sizeof(u64)] = tss->ist[IST_INDEX_NMI];
		landing[LANDING_DB_STACK / sizeof(u64)] = tss->ist[IST_INDEX_DB];
		landing[LANDING_MCE_STACK / sizeof(u64)] = tss->ist[IST_INDEX_MCE];
		tss->ist[FIRST_IST + i] = (bulkhead_has_fixed_roots ? PRIVATE_PAGE : page) +
					  i * LANDING_SIZE + LANDING_TOP;
	}
	if (bulkhead_has_fixed_roots)
		bulkhead_load_root();
}

/* Every CPU uses its landing, and the IDT has no key yet. An NMI may come at any time. */
void bulkhead_route_traps(void)
{
	u64 *alias = frame_address(entry_pfn(*kernel_leaf(CPU_ENTRY_AREA_RO_IDT)));
	u64 *leaf = kernel_leaf((unsigned long)alias), entry = *leaf;
	enum landing landing;
	unsigned int vector;
	gate_desc gate;

	*leaf |= _PAGE_RW;
	flush_tlb_one_kernel((unsigned long)alias);
	for (vector = 0; vector < NR_VECTORS; vector++) {
		unsigned long address = (unsigned long)bulkhead_vectors + vector * VECTOR_SIZE;

		landing = vector == X86_TRAP_NMI ? FOR_NMI :
			  vector == X86_TRAP_DB ? FOR_DEBUG : FOR_ALL_ELSE;
		gate = ((gate_desc *)alias)[vector];
		gate.offset_low = address;
		gate.offset_middle = address >> 16;
		gate.bits.ist = FIRST_IST + landing + 1;
		/* The upper half stays, since all text is in the top 2 GiB. */
		WRITE_ONCE(alias[2 * vector], get_unaligned((u64 *)&gate));
	}
	*leaf = entry;
}

/* Without a root of its own, a CPU cannot keep the others from its landing. */
void bulkhead_set_landing_types(unsigned int cpu)
{
	bulkhead_set_type(per_cpu(landings, cpu), PAGE_SIZE,
			  bulkhead_has_fixed_roots ? FRAME_MONITOR : FRAME_TRANSIT);
	if (bulkhead_has_fixed_roots)
		bulkhead_set_root_types(cpu);
}
