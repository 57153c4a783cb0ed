// SPDX-License-Identifier: GPL-2.0-only
/*
 * Reading /proc/faults/<site> runs that site of sites.S twice, on a mapped
 * operand and then on an unmapped one, and shows the state after each.
 */
#include <linux/module.h>
#include <linux/proc_fs.h>
#include <linux/seq_file.h>
#include <linux/vmalloc.h>

#define MAGIC		0x300f

static const char * const register_names[] = {
	"rax", "rbx", "rcx", "rdx", "rsi", "rbp", "r8", "r9", "r10", "r11",
	"r12", "r13", "r14", "r15", "rdi", "flags",
};

/* Written by the sites. There is one reader at a time: the test. */
unsigned long snapshot[ARRAY_SIZE(register_names)];

bool site_displacement(const void *operand);
bool site_immediate(const void *operand);

static u32 *mapped;

/* The guard page that follows @mapped. The test filters page faults by it. */
static unsigned long unmapped;
module_param(unmapped, ulong, 0444);

static void show_run(struct seq_file *m, const void *argument, bool faulted)
{
	int i;

	seq_printf(m, "faulted=%d argument=%lx", faulted, (unsigned long)argument);
	for (i = 0; i < ARRAY_SIZE(snapshot); i++)
		seq_printf(m, " %s=%lx", register_names[i], snapshot[i]);
	seq_putc(m, '\n');
}

static int displacement_show(struct seq_file *m, void *unused)
{
	const void *good = (void *)mapped - MAGIC, *bad = (void *)unmapped - MAGIC;

	show_run(m, good, site_displacement(good));
	show_run(m, bad, site_displacement(bad));
	return 0;
}

static int immediate_show(struct seq_file *m, void *unused)
{
	const void *good = mapped, *bad = (void *)unmapped;

	show_run(m, good, site_immediate(good));
	show_run(m, bad, site_immediate(bad));
	return 0;
}

static int __init faults_init(void)
{
	struct proc_dir_entry *dir;

	mapped = vmalloc(PAGE_SIZE);
	if (!mapped)
		return -ENOMEM;
	*mapped = MAGIC;
	unmapped = (unsigned long)mapped + PAGE_SIZE;

	dir = proc_mkdir("faults", NULL);
	if (!dir) {
		vfree(mapped);
		return -ENOMEM;
	}
	proc_create_single("displacement", 0400, dir, displacement_show);
	proc_create_single("immediate", 0400, dir, immediate_show);
	return 0;
}
module_init(faults_init);

static void __exit faults_exit(void)
{
	remove_proc_subtree("faults", NULL);
	vfree(mapped);
}
module_exit(faults_exit);

MODULE_DESCRIPTION("Faulting instructions that the rewriter must move");
MODULE_LICENSE("GPL");
