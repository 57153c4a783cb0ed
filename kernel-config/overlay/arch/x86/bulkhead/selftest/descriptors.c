// SPDX-License-Identifier: GPL-2.0-only
/*
 * Loading a GDT or an IDT of our own. The monitor only emulates sgdt and sidt, so
 * they prove nothing: the copy differs in a way that the CPU itself gives away.
 */
#include <linux/gfp.h>
#include <linux/smp.h>
#include <asm/desc.h>
#include <asm/trapnr.h>

#include "selftest.h"

enum table { GDT, IDT };

#define load_or_fault(instruction, pointer) ({				\
	long __vector = NO_FAULT;					\
									\
	asm volatile("1: " instruction " (%1)\n"			\
		     "2:\n"						\
		     _ASM_EXTABLE_FAULT(1b, 2b)				\
		     : "+&a" (__vector) : "r" (pointer) : "memory");	\
	__vector;							\
})

static noinline long load_table(enum table table, const struct desc_ptr *pointer)
{
	return table == GDT ? load_or_fault("lgdt", pointer) : load_or_fault("lidt", pointer);
}

static void store_table(enum table table, struct desc_ptr *pointer)
{
	if (table == GDT)
		native_store_gdt(pointer);
	else
		store_idt(pointer);
}

/* The limit of the user's data segment, or the vector that a division by zero raises. */
static u64 observe(enum table table)
{
	u64 rax = 0, rdx = 0;

	if (table == GDT)
		asm volatile("lsl %k1, %k0" : "+r" (rax) : "r" (__USER_DS) : "memory");
	else
		asm volatile("1: divq %1\n"
			     "2:\n"
			     _ASM_EXTABLE_FAULT(1b, 2b)
			     : "+a" (rax), "+d" (rdx) : : "memory");
	return rax;
}

/* Returns what observe() sees through the forged table. */
static u64 forge(enum table table, void *copy)
{
	struct desc_struct *segment = (struct desc_struct *)copy + GDT_ENTRY_DEFAULT_USER_DS;
	gate_desc *gates = copy;

	if (table == GDT) {
		segment->g = 0;
		return get_desc_limit(segment);
	}
	gates[X86_TRAP_DE] = gates[X86_TRAP_OF];
	return X86_TRAP_OF;
}

static int load_forged(int table, const char *argument)
{
	struct desc_ptr own, forged = { .address = __get_free_page(GFP_KERNEL) };
	u64 before, wanted, after;
	long vector;

	if (!forged.address)
		return -ENOMEM;

	local_irq_disable();
	store_table(table, &own);
	forged.size = own.size;
	memcpy((void *)forged.address, (void *)own.address, own.size + 1);
	wanted = forge(table, (void *)forged.address);

	before = observe(table);
	vector = load_table(table, &forged);
	after = observe(table);
	if (after != before)
		load_table(table, &own);
	report("restored: %#llx\n", observe(table));
	local_irq_enable();
	free_page(forged.address);

	report("base: %#lx\nlimit: %#x\n", forged.address, forged.size);
	if (vector != NO_FAULT)
		report("vector: %ld\n", vector);
	return report_change(before, wanted, after);
}

/* What the kernel itself does: store the register, and load the same again. */
static int reload(int table, const char *argument)
{
	struct desc_ptr stored = { };
	unsigned int cpu;
	long vector;

	local_irq_disable();
	cpu = smp_processor_id();
	store_table(table, &stored);
	vector = load_table(table, &stored);
	local_irq_enable();

	report("cpu: %u\nbase: %#lx\nlimit: %#x\n", cpu, stored.address, stored.size);
	return vector == NO_FAULT ? SUCCEEDED : STOPPED;
}

/* A TLS descriptor is for the user's data. With @is_forged, ask for code of ring 0. */
static int load_tls(int is_forged, const char *argument)
{
	struct desc_struct user_data = GDT_ENTRY_INIT(DESC_DATA32 | DESC_USER, 0, 0xfffff);
	u64 *gdt, before, wanted, after;

	guard(irq)();
	gdt = (u64 *)get_current_gdt_rw();
	before = gdt[GDT_ENTRY_TLS_MIN];
	wanted = is_forged ? gdt[GDT_ENTRY_KERNEL_CS] : *(u64 *)&user_data;
	request(BULKHEAD_LOAD_TLS, .words = { wanted });
	after = READ_ONCE(gdt[GDT_ENTRY_TLS_MIN]);
	request(BULKHEAD_LOAD_TLS, .words = { before });
	return report_change(before, wanted, after);
}

const struct trial descriptor_trials[] = {
	{ "forge-gdt",	load_forged, GDT },
	{ "forge-idt",	load_forged, IDT },
	{ "forge-tls",	load_tls, true, true },
	{ "load-tls",	load_tls, false, true },
	{ "reload-gdt",	reload, GDT },
	{ "reload-idt",	reload, IDT },
	{ }
};
