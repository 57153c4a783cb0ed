// SPDX-License-Identifier: GPL-2.0-only
/* Sealing the text of a module as it loads. */
#include <linux/kallsyms.h>
#include <linux/module.h>

#include "../compartments/compartments.h"
#include "../shared/sequences.h"

static int seal(struct module *mod, const Elf64_Ehdr *elf, enum mod_mem_type type)
{
	const struct module_memory *text = &mod->mem[type];
	char place[KSYM_NAME_LEN], bytes[3 * LONGEST_SEQUENCE];
	const u8 *sequence;
	int error;

	if (!text->size)
		return 0;

	/* The monitor decides, but by then the text can no longer be read for the message. */
	sequence = find_sequence(text->base, text->size);
	if (sequence) {
		bulkhead_name_place(elf, sequence, place, sizeof(place));
		snprintf(bytes, sizeof(bytes), "%*ph", sequence_at(sequence, LONGEST_SEQUENCE),
			 sequence);
	}

	error = bulkhead_seal_text(text->base, text->size, false);
	if (error && sequence)
		pr_err("%s: refused: %s holds the privileged sequence %s; run bulkhead-rewrite --kernel on it\n",
		       mod->name, place, bytes);
	return error;
}

/* Called once the module's text is final, except for static keys and static calls. */
int bulkhead_seal_module(struct module *mod, const void *elf, struct bulkhead_placement *placement)
{
	if (bulkhead_active())
		return bulkhead_place_module(mod, elf, placement) ?:
		       seal(mod, elf, MOD_TEXT) ?: seal(mod, elf, MOD_INIT_TEXT) ?:
		       bulkhead_confine_module(mod, elf, placement->file, placement->file_size);
	if (bulkhead_why_off)
		return bulkhead_bypass_gates(mod, elf);

	pr_err("%s: refused: no module can load before init starts; build it in\n", mod->name);
	return -EPERM;
}
