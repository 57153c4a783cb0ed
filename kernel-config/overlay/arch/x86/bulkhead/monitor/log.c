// SPDX-License-Identifier: GPL-2.0-only
/* The latest violations, where the kernel can read them and cannot change them. */
#include "monitor.h"
#include "../shared/journal.h"

u64 bulkhead_violations;
struct bulkhead_record bulkhead_log[BULKHEAD_LOG_SIZE];

static struct monitor_lock log_lock;

long monitor_report(struct monitor_cpu *cpu, u64 kind, u64 address, u64 value, const char *note)
{
	struct bulkhead_record *record;
	int i;

	lock(&log_lock);
	record = &bulkhead_log[bulkhead_violations % BULKHEAD_LOG_SIZE];
	record->kind = kind < BULKHEAD_NR_VIOLATIONS ? kind : BULKHEAD_BAD_REQUEST;
	record->cpu = cpu->id;
	record->ip = cpu->caller;
	record->address = address;
	record->value = value;
	for (i = 0; note && i < BULKHEAD_NOTE_SIZE - 1; i++) {
		record->note[i] = READ_ONCE(note[i]);
		if (!record->note[i])
			break;
	}
	record->note[i] = '\0';
	monitor_append(cpu, JOURNAL_VIOLATION, record->kind, 0, &record->ip,
		       record->note + i - (char *)&record->ip);
	/* Pairs with bulkhead_read_record(). */
	smp_store_release(&bulkhead_violations, bulkhead_violations + 1);
	unlock(&log_lock);
	return -EPERM;
}

long monitor_refuse(struct monitor_cpu *cpu, enum bulkhead_violation kind, u64 address, u64 value)
{
	return monitor_report(cpu, kind, address, value, NULL);
}
