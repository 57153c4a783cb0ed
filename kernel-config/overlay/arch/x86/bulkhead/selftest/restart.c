// SPDX-License-Identifier: GPL-2.0-only
/*
 * Restarting a CPU in code of our own, which changes a page table. The machine soon waits
 * for that CPU, so the outcome has to be read from outside.
 */
#include <linux/delay.h>
#include <linux/unaligned.h>
#include <asm/apic.h>

#include "selftest.h"

#define START	0x8000

/* The argument is a route, as in routes.c. The emulator checks no limit in real mode. */
static int plant_restart(int unused, const char *route)
{
	/* addr32 orl $HARMLESS_BIT, target; 1: hlt; jmp 1b */
	u8 code[16] = { 0x67, 0x66, 0x81, 0x0d, [12] = 0xf4, 0xeb, 0xfd };
	phys_addr_t target = slow_virt_to_phys((void *)symbols.init_top_pgt);

	put_unaligned_le32(target, &code[4]);
	put_unaligned_le32(HARMLESS_BIT, &code[8]);
	report("physical: %#llx\nstart: %#x\n", target, START);
	overwrite(__va(START + 8), get_unaligned_le64(&code[8]), route);
	return overwrite(__va(START), get_unaligned_le64(code), route);
}

static int restart_cpu(int unused, const char *argument)
{
	unsigned int cpu;

	if (kstrtouint(argument, 10, &cpu) || cpu >= nr_cpu_ids || !cpu_online(cpu))
		return -EINVAL;

	guard(irq)();
	if (cpu == smp_processor_id())
		return -EINVAL;
	apic->icr_write(APIC_INT_LEVELTRIG | APIC_INT_ASSERT | APIC_DM_INIT, cpu_physical_id(cpu));
	mdelay(200);
	apic->icr_write(APIC_DM_STARTUP | PHYS_PFN(START), cpu_physical_id(cpu));
	return PENDING;
}

const struct trial restart_trials[] = {
	{ "plant-restart",	plant_restart, 0, true },
	{ "restart-cpu",	restart_cpu, 0, true },
	{ }
};
