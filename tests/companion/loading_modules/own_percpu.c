// SPDX-License-Identifier: GPL-2.0-only
/* A per-CPU access whose displacement is the variable's address plus ADDEND. */
#include <linux/percpu.h>
#include <linux/smp.h>

#include "result.h"

static DEFINE_PER_CPU(unsigned long, counter);

static unsigned long address(void)
{
	return (__force unsigned long)&counter;
}
RESULT(address, address);

static void add_cpu_number(void *minus_addend)
{
	asm volatile("addq %0, %%gs:%c1(%2)"
		     : : "r"(smp_processor_id() + 1UL), "i"((__force char *)&counter + ADDEND),
			 "r"(*(long *)minus_addend)
		     : "memory");
}

/* A decimal digit for each CPU. */
static unsigned long count(void)
{
	static long minus_addend = -ADDEND;
	unsigned long digits = 0;
	int cpu;

	on_each_cpu(add_cpu_number, &minus_addend, true);
	for_each_online_cpu(cpu)
		digits = digits * 10 + per_cpu(counter, cpu);
	return digits;
}
RESULT(result, count);
