// SPDX-License-Identifier: GPL-2.0-only
/* Sealing the text of a module as it loads. */
#include <linux/kallsyms.h>
#include <linux/module.h>

#include "../compartments/compartments.h"
#include "../shared/sequences.h"

/* The part of a module's file that its signature and its policy's hash are of. */
size_t bulkhead_signed_size(const void *file, size_t size)
{
	const struct module_signature *signature = file + size - SIGNATURE_TRAILER;

	if (size <= SIGNATURE_TRAILER ||
	    memcmp(signature + 1, MODULE_SIG_STRING, SIGNATURE_TRAILER - sizeof(*signature)))
		return size;
	return size - min(size, SIGNATURE_TRAILER + be32_to_cpu(signature->sig_len));
}

static const u8 *sequence_in(const struct module_memory *text)
{
	return find_sequence(text->base, text->size);
}

static int seal(struct module *mod, const Elf64_Ehdr *elf, struct bulkhead_placement *placement)
{
	const u8 *sequence = sequence_in(&mod->mem[MOD_TEXT]) ?: sequence_in(&mod->mem[MOD_INIT_TEXT]);
	char place[KSYM_NAME_LEN], bytes[3 * LONGEST_SEQUENCE];
	int error;

	/* The monitor decides, but by then the text can no longer be read for the message. */
	if (sequence) {
		bulkhead_name_place(elf, sequence, place, sizeof(place));
		snprintf(bytes, sizeof(bytes), "%*ph", sequence_at(sequence, LONGEST_SEQUENCE),
			 sequence);
	}

	error = bulkhead_admit_text(mod, placement->file, placement->file_size);
	if (error == -EPERM && sequence)
		pr_err("%s: refused: %s holds the privileged sequence %s; run bulkhead-rewrite --kernel on it\n",
		       mod->name, place, bytes);
	else if (error == -EPERM && !bulkhead_takes_any_module)
		pr_err("%s: refused: the monitor cannot vouch for its code; sign it with SHA-256 and an RSA key that the kernel had at boot, or put it in the policy\n",
		       mod->name);
	else if (error == -ENOSPC)
		pr_err("%s: refused: the list of patch sites is full; raise bulkhead.module_sites=\n",
		       mod->name);
	return error;
}

/* Called once the module's text is final, except for static keys and static calls. */
int bulkhead_seal_module(struct module *mod, const void *elf, struct bulkhead_placement *placement)
{
	if (bulkhead_active())
		return bulkhead_place_module(mod, elf, placement) ?: seal(mod, elf, placement) ?:
		       bulkhead_confine_module(mod, elf, placement->file, placement->file_size);
	if (bulkhead_why_off)
		return bulkhead_bypass_gates(mod, elf);

	pr_err("%s: refused: no module can load before init starts; build it in\n", mod->name);
	return -EPERM;
}
