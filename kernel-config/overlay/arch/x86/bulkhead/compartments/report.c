// SPDX-License-Identifier: GPL-2.0-only
/* Violations by compartments, what is done about them, and the list of compartments. */
#include <linux/sched/signal.h>
#include <linux/sched/task.h>

#include "compartments.h"

#define COMPARTMENT_LINE	223

void bulkhead_log_violation(const struct compartment *compartment, enum bulkhead_violation kind,
			    u64 address, u64 value, unsigned long ip, const char *target)
{
	unsigned long flags;

	local_irq_save(flags);
	snprintf(bulkhead_message(), BULKHEAD_NOTE_SIZE,
		 " compartment=%s target=%s", compartment->name, target);
	bulkhead_request_from(ip, BULKHEAD_REPORT_NOTE, .report.kind = kind,
			      .report.address = address, .report.value = value);
	local_irq_restore(flags);
}

/* As after an oops, the locks that the task holds stay held. */
void bulkhead_stop_task(const struct compartment *compartment)
{
	if (compartment->action == ACTION_HALT)
		panic(pr_fmt("violation in %s"), compartment->name);
	if (in_interrupt())
		panic(pr_fmt("violation in %s, in an interrupt, where no task can be killed"),
		      compartment->name);

	local_irq_enable();
	pr_err("killing %s[%d] for a violation in %s\n", current->comm, task_pid_nr(current),
	       compartment->name);
	dump_stack();
	bulkhead_abandon_stacks();
	make_task_dead(SIGKILL);
}

/* Returns only if the policy asks for no more than a log. */
void bulkhead_violation(struct domain *domain, enum bulkhead_violation kind, u64 address,
			u64 value, unsigned long ip, const char *target)
{
	atomic_long_inc(&domain->violations);
	bulkhead_log_violation(domain->compartment, kind, address, value, ip, target);
	if (domain->compartment->action != ACTION_LOG)
		bulkhead_stop_task(domain->compartment);
}

/* Stop the task whatever the policy's action is, because it cannot safely go on. */
void bulkhead_fatal_violation(struct domain *domain, enum bulkhead_violation kind,
			      u64 address, u64 value, unsigned long ip, const char *target)
{
	bulkhead_violation(domain, kind, address, value, ip, target);
	bulkhead_stop_task(domain->compartment);
}

unsigned int bulkhead_count_loaded(void)
{
	unsigned int id, count = 0;

	for (id = 1; id < bulkhead_nr_compartments; id++)
		count += READ_ONCE(bulkhead_compartments[id].is_loaded);
	return count;
}

unsigned long bulkhead_count_pages(void)
{
	unsigned long count = 0;
	unsigned int id;

	for (id = 1; id < bulkhead_nr_compartments; id++)
		count += READ_ONCE(bulkhead_compartments[id].pages);
	return count;
}

static struct counts sum_counts(const struct domain *domain)
{
	struct counts sum = { }, *each;
	unsigned int cpu;

	for_each_possible_cpu(cpu) {
		each = per_cpu_ptr(domain->counts, cpu);
		sum.entries += READ_ONCE(each->entries);
		sum.exits += READ_ONCE(each->exits);
		sum.stores += READ_ONCE(each->stores);
		sum.lookups += READ_ONCE(each->lookups);
	}
	return sum;
}

static void describe(const struct domain *domain, char *line, size_t size)
{
	static const char *const actions[] = { "log", "kill", "halt" };
	const struct compartment *compartment = domain->compartment;
	struct counts counts = sum_counts(domain);
	int number = key_of(compartment);
	char key[8] = "parked";

	if (number != BULKHEAD_KEY_PARKED)
		snprintf(key, sizeof(key), "%d", number);
	snprintf(line, size,
		 "%s key=%s group=%u action=%s sealed=%d entries=%lu exits=%lu stores=%lu pages=%u stacks=%u violations=%ld checked=%d lookups=%lu",
		 compartment->name, key, compartment->group, actions[compartment->action],
		 compartment->is_sealed, counts.entries, counts.exits, counts.stores,
		 compartment->pages, domain->stacks, atomic_long_read(&domain->violations),
		 domain->is_checked, counts.lookups);
}

/* The file takes several reads. Lines are padded, so that growing counts do not shift them. */
static ssize_t compartments_read(struct file *file, struct kobject *kobj,
				 struct bin_attribute *attr, char *buf, loff_t skip, size_t size)
{
	struct read_window window = { buf, skip, size };
	char line[COMPARTMENT_LINE + 2], text[COMPARTMENT_LINE + 1];
	unsigned int id;

	if (!bulkhead_active())
		return 0;
	bulkhead_emit_line(&window, "core key=0\nmonitor key=2\n");

	rcu_read_lock();
	for (id = 1; id < bulkhead_nr_compartments; id++) {
		struct domain *domain = READ_ONCE(bulkhead_domains[id]);

		if (!domain)
			continue;
		describe(domain, text, sizeof(text));
		snprintf(line, sizeof(line), "%-*s\n", COMPARTMENT_LINE, text);
		bulkhead_emit_line(&window, line);
	}
	rcu_read_unlock();
	return window.length;
}

struct bin_attribute bulkhead_compartments_attr =
	__BIN_ATTR(compartments, 0444, compartments_read, NULL, 0);
