// SPDX-License-Identifier: GPL-2.0-only
/* The latest violations, where the kernel can read them and cannot change them. */
#include "monitor.h"

u64 bulkhead_violations;
struct bulkhead_record bulkhead_log[BULKHEAD_LOG_SIZE];

static atomic_t log_lock;

long monitor_refuse(struct monitor_cpu *cpu, enum bulkhead_violation kind, u64 address, u64 value)
{
	struct bulkhead_record *record;

	lock(&log_lock);
	record = &bulkhead_log[bulkhead_violations % BULKHEAD_LOG_SIZE];
	record->kind = kind;
	record->cpu = cpu->id;
	record->ip = cpu->caller;
	record->address = address;
	record->value = value;
	/* Pairs with bulkhead_read_record(). */
	smp_store_release(&bulkhead_violations, bulkhead_violations + 1);
	unlock(&log_lock);
	return -EPERM;
}
