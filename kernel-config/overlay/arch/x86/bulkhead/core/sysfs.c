// SPDX-License-Identifier: GPL-2.0-only
/* /sys/kernel/bulkhead. Files that show addresses or stop the machine are for root alone. */
#include <linux/kobject.h>
#include <linux/sysfs.h>

#include "../compartments/compartments.h"
#include "../shared/journal.h"

static const char *const gate_names[BULKHEAD_NR_INSN_GATES] = {
	[BULKHEAD_INSN_WRMSR]	= "wrmsr",
	[BULKHEAD_INSN_CR0]	= "cr0",
	[BULKHEAD_INSN_CR2]	= "cr2",
	[BULKHEAD_INSN_CR3]	= "cr3",
	[BULKHEAD_INSN_CR4]	= "cr4",
	[BULKHEAD_INSN_SGDT]	= "sgdt",
	[BULKHEAD_INSN_SIDT]	= "sidt",
	[BULKHEAD_INSN_LGDT]	= "lgdt",
	[BULKHEAD_INSN_LIDT]	= "lidt",
};

#define sum_over_cpus(cpu, count) ({		\
	u64 __sum = 0;				\
						\
	for_each_online_cpu(cpu)		\
		__sum += READ_ONCE(count);	\
	__sum;					\
})

static ssize_t status_show(struct kobject *kobj, struct kobj_attribute *attr, char *buf)
{
	unsigned int cpu, gate;
	char state[80];
	int length;

	bulkhead_describe_state(state, sizeof(state));
	length = sysfs_emit(buf, "state: %s\nviolations: %llu\n", state,
			    READ_ONCE(bulkhead_violations));
	if (!bulkhead_active())
		return length;

#define emit(name, value) \
	(length += sysfs_emit_at(buf, length, "%s: %llu\n", name, (u64)(value)))

	emit("monitor-entries", sum_over_cpus(cpu, bulkhead_cpus[cpu].calls));
	emit("pkrs-writes", 2 * sum_over_cpus(cpu, bulkhead_cpus[cpu].calls));
	emit("table-updates", sum_over_cpus(cpu, bulkhead_cpus[cpu].updates));
	for (gate = 0; gate < BULKHEAD_NR_INSN_GATES; gate++) {
		length += sysfs_emit_at(buf, length, "gate-");
		emit(gate_names[gate],
		     sum_over_cpus(cpu, per_cpu(bulkhead_gate_counts, cpu)[gate]));
	}
	emit("deferred-nmis", sum_over_cpus(cpu, per_cpu(bulkhead_raised_nmis, cpu)));
	emit("pool-tables", bulkhead_pool_size);
	emit("pool-tables-used", READ_ONCE(bulkhead_pool_used));
	emit("module-text-pages", READ_ONCE(bulkhead_module_text_pages));
	emit("jit-pages", READ_ONCE(bulkhead_jit_pages));
	emit("veneers", READ_ONCE(bulkhead_veneers_used));
	emit("modules-moved", READ_ONCE(bulkhead_modules_moved));
	emit("compartments", bulkhead_count_loaded());
	emit("compartment-pages", bulkhead_count_pages());
	emit("compartment-overhead-bytes", atomic_long_read(&bulkhead_overhead));
	emit("pooled-stacks", READ_ONCE(bulkhead_pooled_stacks));
	emit("abandoned-heap-pages", READ_ONCE(bulkhead_abandoned_pages));
	emit("rebinds", READ_ONCE(bulkhead_rebinds));
	emit("journal-records", READ_ONCE(bulkhead_journal_records));
	emit("journal-dropped", READ_ONCE(bulkhead_journal_dropped));
	if (IS_ENABLED(CONFIG_BULKHEAD_CREDENTIALS))
		emit("sealed-credentials", READ_ONCE(bulkhead_sealed_creds));
	emit("patch-sites", READ_ONCE(bulkhead_sites_used));
	if (IS_ENABLED(CONFIG_SECRETMEM))
		emit("secret-pages", atomic_long_read(&bulkhead_secret_pages));

#undef emit
	length += sysfs_emit_at(buf, length, "roots: %s\nmodule-code: %s\njit: %s\ndma: %s\n",
				bulkhead_describe_roots(), bulkhead_describe_modules(),
				bulkhead_describe_jit(), bulkhead_describe_dma());
	return length;
}

static ssize_t check_show(struct kobject *kobj, struct kobj_attribute *attr, char *buf)
{
	return bulkhead_check(buf, PAGE_SIZE);
}

/* Add to a read the part of @line that it asks for. This serves files longer than a page. */
void bulkhead_emit_line(struct read_window *window, const char *line)
{
	for (; *line && window->length < window->size; line++)
		if (--window->skip < 0)
			window->buf[window->length++] = *line;
}

static ssize_t log_read(struct file *file, struct kobject *kobj, struct bin_attribute *attr,
			char *buf, loff_t skip, size_t size)
{
	u64 end = READ_ONCE(bulkhead_violations), number;
	char line[RECORD_TEXT_SIZE + 1];
	struct read_window window = { buf, skip, size };

	for (number = end - min_t(u64, end, BULKHEAD_LOG_SIZE); number < end; number++)
		if (bulkhead_read_record(number, line))
			bulkhead_emit_line(&window, strcat(line, "\n"));
	return window.length;
}

static struct kobj_attribute status_attr = __ATTR_RO(status);
static struct kobj_attribute check_attr = __ATTR_RO_MODE(check, 0400);
static struct bin_attribute log_attr = __BIN_ATTR(log, 0400, log_read, NULL, 0);

static struct attribute *attributes[] = {
	&status_attr.attr, &check_attr.attr, NULL
};

static struct bin_attribute *bin_attributes[] = {
	&log_attr, &bulkhead_compartments_attr, &bulkhead_learned_attr, &bulkhead_journal_attr, NULL
};

static const struct attribute_group group = {
	.name = "bulkhead",
	.attrs = attributes,
	.bin_attrs = bin_attributes,
};

static int __init bulkhead_sysfs_init(void)
{
	return sysfs_create_group(kernel_kobj, &group);
}
late_initcall(bulkhead_sysfs_init);
