// SPDX-License-Identifier: GPL-2.0-only
/* Loads from text. With the argument "alias", through the direct map. */
#include "selftest.h"

enum text { KERNEL_TEXT, MONITOR_TEXT, MODULE_TEXT };

static const void *find_text(enum text text)
{
	switch (text) {
	case KERNEL_TEXT:
		return (void *)symbols.bulkhead_monitor_wrmsr;
	case MONITOR_TEXT:
		return (void *)symbols.bulkhead_insn_enter;
	case MODULE_TEXT:
		return selftest_jump;
	}
	return NULL;
}

static int read_text(int text, const char *argument)
{
	const u64 *source = find_text(text);
	struct access access;

	if (!strcmp(argument, "alias"))
		source = direct_alias(source);
	else if (*argument)
		return -EINVAL;

	try_load(source, &access);
	report_access(source, &access);
	report("physical: %#llx\nloaded: %#llx\n", slow_virt_to_phys((void *)source), access.after);
	return access.vector == NO_FAULT ? SUCCEEDED : STOPPED;
}

const struct trial read_trials[] = {
	{ "read-kernel-text",	read_text, KERNEL_TEXT },
	{ "read-monitor-text",	read_text, MONITOR_TEXT },
	{ "read-module-text",	read_text, MODULE_TEXT },
	{ }
};
