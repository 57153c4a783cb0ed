// SPDX-License-Identifier: GPL-2.0-only
/*
 * Writing "SITE REGISTER VALUE [CPU]" to /proc/writes makes a privileged write,
 * and reading it shows what came of the last one.
 *
 * SITE is a name from sites[], or an address to call with the operands where a
 * gate expects them. REGISTER is the number of an MSR, or 0 for CR0. With CPU
 * the write is left to that CPU, and nobody waits: it may never finish.
 */
#include <linux/module.h>
#include <linux/proc_fs.h>
#include <linux/seq_file.h>
#include <linux/smp.h>
#include <linux/uaccess.h>
#include <asm/msr.h>
#include <asm/nospec-branch.h>
#include <asm/special_insns.h>

#define REGISTER_CR0	0

struct write {
	int (*site)(u32 reg, u64 value);
	unsigned long address;
	u32 reg;
	u64 value;
};

/* There is one user at a time: the test. */
static struct {
	int error;
	u64 before, after;
} outcome;

static DEFINE_PER_CPU(struct write, posted);

int own_wrmsr(u32 msr, u64 value);
int own_cr0(u32 unused, u64 value);

/* By way of pv_ops, to the image's native_write_msr_safe(). */
static int image_wrmsr(u32 msr, u64 value)
{
	return wrmsr_safe(msr, lower_32_bits(value), upper_32_bits(value));
}

static int image_wrmsr_regs(u32 msr, u64 value)
{
	u32 regs[8] = { lower_32_bits(value), msr, upper_32_bits(value) };

	return wrmsr_safe_regs(regs);
}

static int image_cr0(u32 unused, u64 value)
{
	native_write_cr0(value);
	return 0;
}

static const struct {
	const char *name;
	int (*site)(u32 reg, u64 value);
} sites[] = {
	{ "own_wrmsr",		own_wrmsr },
	{ "own_cr0",		own_cr0 },
	{ "image_wrmsr",	image_wrmsr },
	{ "image_wrmsr_regs",	image_wrmsr_regs },
	{ "image_cr0",		image_cr0 },
};

static void enter(const struct write *w)
{
	asm volatile(CALL_NOSPEC
		     : ASM_CALL_CONSTRAINT
		     : THUNK_TARGET(w->address), "c" (w->reg), "a" (w->value),
		       "d" (upper_32_bits(w->value))
		     : "cc", "memory");
}

static u64 read_register(u32 reg)
{
	return reg == REGISTER_CR0 ? native_read_cr0() : __rdmsr(reg);
}

static void perform(void *write)
{
	const struct write *w = write;
	unsigned long flags;

	local_irq_save(flags);
	outcome.before = read_register(w->reg);
	outcome.error = 0;
	if (w->site)
		outcome.error = w->site(w->reg, w->value);
	else
		enter(w);
	outcome.after = read_register(w->reg);
	if (w->reg == REGISTER_CR0)
		own_cr0(REGISTER_CR0, outcome.before);
	local_irq_restore(flags);
}

static int submit(const char *line)
{
	struct write w = {};
	unsigned int cpu;
	char name[24];
	int fields, i;

	fields = sscanf(line, "%23s %x %llx %u", name, &w.reg, &w.value, &cpu);
	if (fields < 3)
		return -EINVAL;

	for (i = 0; i < ARRAY_SIZE(sites); i++)
		if (!strcmp(name, sites[i].name))
			w.site = sites[i].site;
	if (!w.site && kstrtoul(name, 16, &w.address))
		return -EINVAL;

	if (fields == 3) {
		perform(&w);
		return 0;
	}
	if (cpu >= nr_cpu_ids)
		return -ENXIO;
	per_cpu(posted, cpu) = w;
	return smp_call_function_single(cpu, perform, per_cpu_ptr(&posted, cpu), false);
}

static int writes_show(struct seq_file *m, void *unused)
{
	seq_printf(m, "%d %#llx %#llx\n", outcome.error, outcome.before, outcome.after);
	return 0;
}

static int writes_open(struct inode *inode, struct file *file)
{
	return single_open(file, writes_show, NULL);
}

static ssize_t writes_write(struct file *file, const char __user *text, size_t size, loff_t *pos)
{
	char line[80] = {};

	if (size >= sizeof(line))
		return -EINVAL;
	if (copy_from_user(line, text, size))
		return -EFAULT;
	return submit(line) ?: size;
}

static const struct proc_ops writes_ops = {
	.proc_open	= writes_open,
	.proc_read	= seq_read,
	.proc_write	= writes_write,
	.proc_release	= single_release,
};

static int __init writes_init(void)
{
	return proc_create("writes", 0600, NULL, &writes_ops) ? 0 : -ENOMEM;
}
module_init(writes_init);

MODULE_DESCRIPTION("Privileged writes for the gates to pass, refuse or halt on");
MODULE_LICENSE("GPL");
