// SPDX-License-Identifier: GPL-2.0-only
/*
 * After a machine check in a copy from user space, the kernel decodes the instruction to
 * find the address. Text cannot be read by then, so keep a copy of those instructions.
 */
#include <linux/extable.h>
#include <linux/kallsyms.h>
#include <linux/vmalloc.h>
#include <asm/extable.h>
#include <asm/insn.h>

#include "core.h"

extern struct exception_table_entry __start___ex_table[], __stop___ex_table[];

/* One for each entry of the kernel's exception table. */
static u8 (*copies)[MAX_INSN_SIZE];

bool bulkhead_copy_user_accesses(void)
{
	const struct exception_table_entry *entry;
	struct insn insn;

	copies = vcalloc(__stop___ex_table - __start___ex_table, sizeof(*copies));
	if (!copies)
		return false;

	for (entry = __start___ex_table; entry < __stop___ex_table; entry++) {
		const void *code = offset_to_ptr(&entry->insn);

		if ((entry->data & EX_DATA_TYPE_MASK) == EX_TYPE_UACCESS &&
		    is_kernel_text((unsigned long)code) && !insn_decode_kernel(&insn, code))
			memcpy(copies[entry - __start___ex_table], code, insn.length);
	}
	return true;
}

/* Returns false if there is no copy of the instruction at @ip. */
bool bulkhead_fetch_user_access(unsigned long ip, u8 *code)
{
	const struct exception_table_entry *entry;

	entry = bulkhead_active() ? search_kernel_exception_table(ip) : NULL;
	if (entry)
		memcpy(code, copies[entry - __start___ex_table], MAX_INSN_SIZE);
	return entry;
}
