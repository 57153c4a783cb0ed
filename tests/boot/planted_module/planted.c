// SPDX-License-Identifier: GPL-2.0-only
/* A module that has to be rewritten, with a hidden wrmsr and a real one. */
#include <linux/delay.h>
#include <linux/module.h>
#include <asm/msr.h>

static unsigned int value;
module_param(value, hexint, 0444);

static noinline void planted_spin(unsigned long rounds)
{
	while (rounds--)
		asm volatile("movl $0x7a300f11, %0" : "=r"(value));
}

static noinline void planted_sleep(unsigned long seconds)
{
	planted_spin(1);
	msleep(seconds * MSEC_PER_SEC);
	planted_spin(1);
}

/* Writing a number to one of these parameters calls its function with that number. */
static int planted_call(const char *text, const struct kernel_param *parameter)
{
	void (*function)(unsigned long) = parameter->arg;
	unsigned long number;
	int error = kstrtoul(text, 0, &number);

	if (!error)
		function(number);
	return error;
}

static const struct kernel_param_ops call = { .set = planted_call };
module_param_cb(spin, &call, planted_spin, 0200);
module_param_cb(sleep, &call, planted_sleep, 0200);

static int __init planted_init(void)
{
	u64 base;

	preempt_disable();
	base = __rdmsr(MSR_KERNEL_GS_BASE);
	__wrmsr(MSR_KERNEL_GS_BASE, base, base >> 32);
	preempt_enable();
#ifdef UNGATEABLE
	asm volatile("mov %rdi, %cr8");
#endif
	planted_spin(1);
	return 0;
}

static void __exit planted_exit(void)
{
}

module_init(planted_init);
module_exit(planted_exit);
MODULE_LICENSE("GPL");
