// SPDX-License-Identifier: GPL-2.0-only
/* Feeding audit records to the monitor's journal, and showing the journal. */
#include <linux/mm.h>
#include <linux/sizes.h>
#include <linux/sysfs.h>
#include <linux/unaligned.h>
#include <linux/vmalloc.h>

#include "core.h"
#include "../shared/journal.h"

static unsigned long wanted_room __ro_after_init = SZ_1M;

static int __init parse_journal(char *value)
{
	unsigned long room = value ? memparse(value, &value) : 0;

	if (!room || *value)
		return -EINVAL;
	wanted_room = PAGE_ALIGN(room);
	return 0;
}
early_param("bulkhead.journal", parse_journal);

bool bulkhead_allocate_journal(void)
{
	bulkhead_journal = vzalloc(wanted_room);
	bulkhead_journal_room = wanted_room;
	return bulkhead_journal;
}

void bulkhead_warn_if_journal_is_full(void)
{
	if (READ_ONCE(bulkhead_journal_dropped))
		printk_deferred_once(KERN_CRIT pr_fmt("the journal is full, and drops records from now on; raise bulkhead.journal=\n"));
}

void bulkhead_journal_audit(u16 type, const char *text, size_t length)
{
	unsigned long flags;
	size_t part;

	if (!bulkhead_active())
		return;

	/* The parts of a long record stay on one CPU, and so in order. */
	local_irq_save(flags);
	do {
		part = min(length, sizeof(bulkhead_mailbox.message));
		memcpy(bulkhead_message(), text, part);
		text += part;
		length -= part;
		bulkhead_request(BULKHEAD_APPEND_AUDIT, .audit.type = type,
				 .audit.flags = length ? JOURNAL_CONTINUED : 0,
				 .audit.length = part);
	} while (length);
	local_irq_restore(flags);
	bulkhead_warn_if_journal_is_full();
}

static void hash_dropped(struct journal_header *header)
{
	struct sha256_state state;

	sha256_init(&state);
	sha256_update(&state, header->head, sizeof(header->head));
	sha256_update(&state, (u8 *)&header->dropped, sizeof(header->dropped));
	sha256_final(&state, header->head);
	put_unaligned_le64(header->dropped, header->head + sizeof(header->head) - sizeof(u64));
}

/* A later read may return records that the header did not count. The reader ignores those. */
static ssize_t journal_read(struct file *file, struct kobject *kobj, struct bin_attribute *attr,
			    char *buf, loff_t offset, size_t size)
{
	struct journal_header header = {
		.magic = JOURNAL_MAGIC,
		.version = JOURNAL_VERSION,
		/* Pairs with monitor_append(). */
		.size = smp_load_acquire(&bulkhead_journal_size),
		.dropped = READ_ONCE(bulkhead_journal_dropped),
	};

	if (!bulkhead_active())
		return -ENODEV;
	if (header.size)
		memcpy(header.head, bulkhead_journal + header.size - sizeof(header.head),
		       sizeof(header.head));
	if (header.dropped)
		hash_dropped(&header);

	if (offset < sizeof(header))
		return memory_read_from_buffer(buf, size, &offset, &header, sizeof(header));
	offset -= sizeof(header);
	return memory_read_from_buffer(buf, size, &offset, bulkhead_journal, header.size);
}

struct bin_attribute bulkhead_journal_attr = __BIN_ATTR(journal, 0400, journal_read, NULL, 0);
