// SPDX-License-Identifier: GPL-2.0-only
/* The journal only grows. When it is full, what does not fit is counted. */
#include "monitor.h"
#include "../shared/journal.h"

u8 *bulkhead_journal;
u64 bulkhead_journal_room, bulkhead_journal_size;
u64 bulkhead_journal_records, bulkhead_journal_dropped;

/* Audit records leave 1/8 of the room to violations, or a busy audit rule would use it all. */
#define VIOLATIONS_SHARE	8

static struct monitor_lock journal_lock;
static bool is_full[JOURNAL_AUDIT + 1];

/* Append the hash of @record. It is the journal's own copy, which no other CPU can change. */
static void chain(u8 *record, size_t size)
{
	static const u8 no_record[SHA256_DIGEST_SIZE];
	struct sha256_state state;

	sha256_init(&state);
	monitor_sha256_update(&state, record == bulkhead_journal ? no_record :
				      record - SHA256_DIGEST_SIZE, SHA256_DIGEST_SIZE);
	monitor_sha256_update(&state, record, size);
	monitor_sha256_final(&state, record + size);
}

void monitor_append(struct monitor_cpu *cpu, u16 source, u16 type, u16 flags, const void *payload,
		    u32 length)
{
	size_t size = sizeof(struct journal_record) + round_up(length, sizeof(u64));
	u64 room = bulkhead_journal_room;
	struct journal_record *record;

	if (source == JOURNAL_AUDIT)
		room -= room / VIOLATIONS_SHARE;

	lock(&journal_lock);
	/* After one drop, even shorter records are dropped, so that a source has no gaps. */
	is_full[source] |= bulkhead_journal_size + size + SHA256_DIGEST_SIZE > room;
	if (is_full[source]) {
		WRITE_ONCE(bulkhead_journal_dropped, bulkhead_journal_dropped + 1);
	} else {
		record = (void *)bulkhead_journal + bulkhead_journal_size;
		*record = (struct journal_record){
			++bulkhead_journal_records, source, type, flags, cpu->id, length
		};
		copy_bytes(record + 1, payload, length);
		chain((u8 *)record, size);
		/* Pairs with journal_read(). */
		smp_store_release(&bulkhead_journal_size,
				  bulkhead_journal_size + size + SHA256_DIGEST_SIZE);
	}
	unlock(&journal_lock);
}

long monitor_append_audit(struct monitor_cpu *cpu, u64 type, u64 flags, u64 length)
{
	if (length > sizeof(cpu->mailbox->message))
		return monitor_refuse(cpu, BULKHEAD_BAD_REQUEST, 0, length);
	monitor_append(cpu, JOURNAL_AUDIT, type, flags, cpu->mailbox->message, length);
	return 0;
}
