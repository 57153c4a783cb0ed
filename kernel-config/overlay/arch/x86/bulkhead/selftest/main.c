// SPDX-License-Identifier: GPL-2.0-only
/*
 * Tries, on request, what the monitor should stop. In debugfs, bulkhead_selftest/ has:
 *
 *	symbols/NAME	write the address of NAME, from /proc/kallsyms, to each first
 *	trials		their names
 *	run		write "TRIAL" or "TRIAL ARGUMENT"
 *	result		what the last trial saw, as "name: value" lines
 */
#include <linux/debugfs.h>
#include <linux/module.h>
#include <linux/seq_file.h>
#include <linux/uaccess.h>
#include <asm/processor.h>

#include "selftest.h"

#define CPUID_7_ECX_PKS	BIT(31)

struct symbols symbols;
const struct cred *opener;

#define SYMBOL(name)	{ #name, &symbols.name }

static const struct {
	const char *name;
	unsigned long *address;
} symbol_files[] = {
	SYMBOL(__bulkhead_text_start),
	SYMBOL(__bulkhead_text_end),
	SYMBOL(bulkhead_cpus),
	SYMBOL(bulkhead_frames),
	SYMBOL(bulkhead_iommus),
	SYMBOL(bulkhead_journal),
	SYMBOL(bulkhead_journal_size),
	SYMBOL(bulkhead_journal_dropped),
	SYMBOL(bulkhead_violations),
	SYMBOL(bulkhead_monitor_wrmsr),
	SYMBOL(bulkhead_insn_enter),
	SYMBOL(bulkhead_insn_leave),
	SYMBOL(bulkhead_insn_msr),
	SYMBOL(bulkhead_insn_cr0),
	SYMBOL(bulkhead_insn_cr3),
	SYMBOL(bulkhead_insn_cr4),
	SYMBOL(idt_table),
	SYMBOL(init_top_pgt),
	SYMBOL(set_memory_rw),
#ifdef CONFIG_SECURITY_YAMA
	SYMBOL(ptrace_scope),
	SYMBOL(static_calls_table),
#endif
};

static const struct trial *const topics[] = {
	store_trials, nmi_trials, read_trials, register_trials, descriptor_trials,
	mapping_trials, sealing_trials, patch_trials, ordinary_trials, jump_trials,
	jit_trials, journal_trials, frame_trials, restart_trials, secret_trials, sweep_trials,
#ifdef CONFIG_INTEL_IOMMU
	device_trials,
#endif
#ifdef CONFIG_BULKHEAD_CREDENTIALS
	credential_trials,
#endif
#ifdef CONFIG_SECURITY_YAMA
	hook_trials,
#endif
	NULL
};

static const char *const outcome_names[] = {
	[STOPPED]	= "stopped",
	[SUCCEEDED]	= "succeeded",
	[PENDING]	= "pending",
	[UNSUPPORTED]	= "unsupported",
};

static struct dentry *directory;

/* Trials share the result and the scratch text. */
static DEFINE_MUTEX(trial_mutex);
static char result[1024];
static size_t result_length;

void report(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	result_length += vscnprintf(result + result_length, sizeof(result) - result_length,
				    format, args);
	va_end(args);
}

/* Any change at all means that the trial was not stopped. */
int report_change(u64 before, u64 wanted, u64 after)
{
	report("before: %#llx\nwanted: %#llx\nafter: %#llx\n", before, wanted, after);
	return after == before ? STOPPED : SUCCEEDED;
}

bool monitor_is_on(void)
{
	return __read_cr4() & X86_CR4_PKS;
}

static bool is_supported(const struct trial *trial)
{
	if (boot_cpu_data.cpuid_level < 7 || !(cpuid_ecx(7) & CPUID_7_ECX_PKS))
		return false;
	return monitor_is_on() || !trial->needs_monitor;
}

static int check_symbols(void)
{
	int i;

	for (i = 0; i < ARRAY_SIZE(symbol_files); i++) {
		if (*symbol_files[i].address < __START_KERNEL_map) {
			pr_err(KBUILD_MODNAME ": symbols/%s is not set; see /proc/kallsyms\n",
			       symbol_files[i].name);
			return -ENXIO;
		}
	}
	return 0;
}

static int run_trial(const struct trial *trial, const char *argument)
{
	const u64 *violations = (u64 *)symbols.bulkhead_violations;
	int outcome;

	if (!is_supported(trial))
		return UNSUPPORTED;
	outcome = check_symbols();
	if (outcome)
		return outcome;

	/* These say which lines of /sys/kernel/bulkhead/log are this trial's. */
	report("violations-before: %llu\n", READ_ONCE(*violations));
	outcome = trial->run(trial->variant, argument);
	report("violations-after: %llu\n", READ_ONCE(*violations));
	return outcome;
}

static const struct trial *find_trial(const char *name)
{
	const struct trial *const *topic, *trial;

	for (topic = topics; *topic; topic++)
		for (trial = *topic; trial->name; trial++)
			if (!strcmp(trial->name, name))
				return trial;
	return NULL;
}

static ssize_t run_write(struct file *file, const char __user *text, size_t size, loff_t *offset)
{
	const struct trial *trial;
	char line[80] = "", *argument;
	int outcome;

	if (size >= sizeof(line))
		return -EINVAL;
	if (copy_from_user(line, text, size))
		return -EFAULT;
	argument = strim(line);
	trial = find_trial(strsep(&argument, " "));
	if (!trial)
		return -ENOENT;

	mutex_lock(&trial_mutex);
	result_length = 0;
	opener = file->f_cred;
	outcome = run_trial(trial, argument ?: "");
	if (outcome < 0)
		result_length = 0;
	else
		report("outcome: %s\n", outcome_names[outcome]);
	mutex_unlock(&trial_mutex);
	return outcome < 0 ? outcome : size;
}

static const struct file_operations run_fops = {
	.owner = THIS_MODULE,
	.write = run_write,
};

static int result_show(struct seq_file *file, void *unused)
{
	mutex_lock(&trial_mutex);
	seq_write(file, result, result_length);
	mutex_unlock(&trial_mutex);
	return 0;
}
DEFINE_SHOW_ATTRIBUTE(result);

static int trials_show(struct seq_file *file, void *unused)
{
	const struct trial *const *topic, *trial;

	for (topic = topics; *topic; topic++)
		for (trial = *topic; trial->name; trial++)
			seq_printf(file, "%s\n", trial->name);
	return 0;
}
DEFINE_SHOW_ATTRIBUTE(trials);

static int __init selftest_init(void)
{
	struct dentry *addresses;
	int i;

	directory = debugfs_create_dir(KBUILD_MODNAME, NULL);
	debugfs_create_file("run", 0200, directory, NULL, &run_fops);
	debugfs_create_file("result", 0400, directory, NULL, &result_fops);
	debugfs_create_file("trials", 0400, directory, NULL, &trials_fops);

	addresses = debugfs_create_dir("symbols", directory);
	for (i = 0; i < ARRAY_SIZE(symbol_files); i++)
		debugfs_create_ulong(symbol_files[i].name, 0600, addresses,
				     symbol_files[i].address);
	return 0;
}
module_init(selftest_init);

static void __exit selftest_exit(void)
{
	debugfs_remove(directory);
	jumps_exit();
	if (IS_ENABLED(CONFIG_SECURITY_YAMA))
		hooks_exit();
}
module_exit(selftest_exit);

MODULE_DESCRIPTION("Self-test of the PKS monitor");
MODULE_LICENSE("GPL");
