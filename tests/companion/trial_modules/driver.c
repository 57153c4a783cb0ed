// SPDX-License-Identifier: GPL-2.0-only
/*
 * Calls the operations that modules offer. In debugfs:
 *
 *	trial/run	write "MODULE:OPERATION ARGUMENT...", each a number or another operation
 *	trial/result	what the last one returned, or "unfinished"
 *
 * The writer may be killed at any point, so nothing here holds a lock.
 */
#include <linux/debugfs.h>
#include <linux/uaccess.h>

#include "trial.h"

static struct offer {
	const char *module;
	const struct operation *operations;
} offers[16] = { { "core", scene_operations }, { "core", disturb_operations } };

static char result[24];

int trial_offer(const char *module, const struct operation *operations)
{
	struct offer *offer;

	for (offer = offers; offer < offers + ARRAY_SIZE(offers); offer++) {
		if (!offer->module) {
			*offer = (struct offer){ module, operations };
			return 0;
		}
	}
	return -ENOSPC;
}
EXPORT_SYMBOL_GPL(trial_offer);

static int evaluate(char *word, u64 *value)
{
	const char *module = strsep(&word, ":");
	const struct operation *operation;
	struct offer *offer;

	if (!word)
		return kstrtou64(module, 0, value);

	for (offer = offers; offer < offers + ARRAY_SIZE(offers) && offer->module; offer++) {
		for (operation = offer->operations; operation->name; operation++) {
			if (!strcmp(offer->module, module) && !strcmp(operation->name, word)) {
				*value = (u64)operation->function;
				return 0;
			}
		}
	}
	return -ENOENT;
}

static ssize_t run_write(struct file *file, const char __user *text, size_t size, loff_t *offset)
{
	u64 (*function)(u64, ...), w[1 + MAX_ARGUMENTS] = { };
	char line[320] = "", *rest;
	int count, error;

	if (size >= sizeof(line))
		return -EINVAL;
	if (copy_from_user(line, text, size))
		return -EFAULT;

	for (rest = strim(line), count = 0; rest; count++) {
		error = count < ARRAY_SIZE(w) ? evaluate(strsep(&rest, " "), &w[count]) : -E2BIG;
		if (error)
			return error;
	}

	strscpy(result, "unfinished\n", sizeof(result));
	function = (void *)w[0];
	snprintf(result, sizeof(result), "%#llx\n",
		 function(w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9], w[10], w[11], w[12]));
	return size;
}

static ssize_t result_read(struct file *file, char __user *text, size_t size, loff_t *offset)
{
	return simple_read_from_buffer(text, size, offset, result, strlen(result));
}

static const struct file_operations run_fops = { .write = run_write };
static const struct file_operations result_fops = { .read = result_read };

static int __init driver_init(void)
{
	struct dentry *directory = debugfs_create_dir("trial", NULL);

	debugfs_create_file_unsafe("run", 0200, directory, NULL, &run_fops);
	debugfs_create_file_unsafe("result", 0400, directory, NULL, &result_fops);
	return 0;
}
module_init(driver_init);

MODULE_LICENSE("GPL");
