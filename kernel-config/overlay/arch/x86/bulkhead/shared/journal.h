/* SPDX-License-Identifier: GPL-2.0-only */
/* The journal, as /sys/kernel/bulkhead/journal shows it and `bulkhead-rewrite log` reads it. */
#ifndef _BULKHEAD_JOURNAL_H
#define _BULKHEAD_JOURNAL_H

#include <crypto/sha2.h>
#include <linux/types.h>

#define JOURNAL_MAGIC		"BKHJRNL"
#define JOURNAL_VERSION		2

#define JOURNAL_VIOLATION	1
#define JOURNAL_AUDIT		2

#define JOURNAL_CONTINUED	1

/*
 * @head is the hash of the last record. If any were dropped, it is instead the first 24
 * bytes of the SHA-256 of that hash and @dropped, and then @dropped itself.
 */
struct journal_header {
	char magic[8];
	u32 version, zero;
	u64 size;
	u64 dropped;
	u8 head[SHA256_DIGEST_SIZE];
};

/*
 * A record is followed by its payload, padded to 8 bytes, and then by the SHA-256 of
 * the previous record's hash, this header and the padded payload.
 */
struct journal_record {
	u64 number;
	u16 source, type, flags, cpu;
	u32 length, zero;
};

extern u8 *bulkhead_journal;
extern u64 bulkhead_journal_room, bulkhead_journal_size;
extern u64 bulkhead_journal_records, bulkhead_journal_dropped;

#endif /* _BULKHEAD_JOURNAL_H */
