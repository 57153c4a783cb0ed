// SPDX-License-Identifier: GPL-2.0-only
/* With bulkhead.learn, the rules that a policy lacks are noted, once each, and not enforced. */
#include <linux/jhash.h>
#include <linux/sizes.h>
#include <linux/vmalloc.h>

#include "compartments.h"

#define TEXT_SIZE	SZ_16M
#define SLOTS		SZ_1M

bool bulkhead_learning __ro_after_init;

static char *text;
static size_t length;
static u32 *lines;	/* an open hash table of offsets in @text, plus 1 */
static unsigned int nr_lines;
static DEFINE_RAW_SPINLOCK(learn_lock);

static int __init parse_learn(char *value)
{
	return kstrtobool(value ?: "1", &bulkhead_learning);
}
early_param("bulkhead.learn", parse_learn);

static int __init allocate_notes(void)
{
	if (bulkhead_learning) {
		text = vmalloc(TEXT_SIZE);
		lines = vzalloc(SLOTS * sizeof(*lines));
	}
	return 0;
}
late_initcall(allocate_notes);

/*
 * Note a missing rule. Returns false if there is no room, and the access is then a
 * violation. Interrupts must be off.
 */
bool bulkhead_learn(struct domain *domain, const char *rule)
{
	bool is_noted = false;
	size_t room, size;
	u32 slot;

	if (!text || !lines)
		return false;

	raw_spin_lock(&learn_lock);
	room = TEXT_SIZE - length;
	size = snprintf(text + length, room, "%s %s\n", domain->compartment->name, rule);
	if (size < room && nr_lines < SLOTS / 2) {
		slot = jhash(text + length, size, 0) % SLOTS;
		while (lines[slot] && memcmp(text + lines[slot] - 1, text + length, size))
			slot = (slot + 1) % SLOTS;
		if (!lines[slot]) {
			lines[slot] = length + 1;
			nr_lines++;
			/* Pairs with learned_read(). */
			smp_store_release(&length, length + size);
		}
		is_noted = true;
	}
	raw_spin_unlock(&learn_lock);
	return is_noted;
}

static ssize_t learned_read(struct file *file, struct kobject *kobj, struct bin_attribute *attr,
			    char *buf, loff_t offset, size_t size)
{
	/* Pairs with bulkhead_learn(). */
	return memory_read_from_buffer(buf, size, &offset, text, smp_load_acquire(&length));
}

struct bin_attribute bulkhead_learned_attr = __BIN_ATTR(learned, 0400, learned_read, NULL, 0);
