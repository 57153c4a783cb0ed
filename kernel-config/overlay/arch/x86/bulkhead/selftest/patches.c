// SPDX-License-Identifier: GPL-2.0-only
/*
 * Text patches. The argument is "staged" for all three steps, or "now" to leave out the
 * second. The scratch text is sealed as the JIT's, which needs no list of sites.
 */
#include <linux/cache.h>
#include <linux/jump_label.h>
#include <linux/module.h>
#include <asm/text-patching.h>

#include "selftest.h"

#define UNPATCHED	1
#define PATCHED		2

#define NOP2		0x9066ULL
#define NOP5		0x0000441f0fULL
#define JMP8(by)	(JMP8_INSN_OPCODE | (by) << 8)
#define JNO8(by)	(0x71 | (by) << 8)
#define JMP32(by)	(JMP32_INSN_OPCODE | (u64)(by) << 8)
#define MOV_EAX(value)	(0xb8 | (u64)(value) << 8)

/* With 0x0f before it, the first byte of `xor %al, %al` makes wrmsr. */
static const u8 neighbour[] = { 0x30, 0xc0 };

enum { CLEAN, INSIDE, INSIDE_AT_EDGE, NEIGHBOUR, NEIGHBOUR_AT_EDGE, NO_SITE, NO_FORM };

static const struct patch {
	unsigned int offset, size;
	u64 old, new;
} patches[] = {
	[CLEAN]			= { 64, 5, NOP5, JMP32(0x310f) },
	[INSIDE]		= { 64, 5, NOP5, JMP32(0x300f) },
	[INSIDE_AT_EDGE]	= { PAGE_SIZE - 2, 5, NOP5, JMP32(0x300f) },
	[NEIGHBOUR]		= { 64, 2, NOP2, JMP8(0x0f) },
	[NEIGHBOUR_AT_EDGE]	= { PAGE_SIZE - 2, 2, NOP2, JMP8(0x0f) },
	[NO_SITE]		= { 64, 5, MOV_EAX(0), JMP32(0x310f) },
	[NO_FORM]		= { 64, 2, NOP2, JNO8(0x10) },
};

static int parse_way(const char *word, bool *is_staged)
{
	*is_staged = !strcmp(word, "staged");
	return *is_staged || !strcmp(word, "now") ? 0 : -EINVAL;
}

/* No other CPU runs the site, so the steps need no IPI between them. */
static long apply(const u8 *site, u64 bytes, unsigned int size, bool is_staged)
{
	long error;

	error = request(BULKHEAD_BEGIN_PATCH, .patch = { (u64)site, bytes, size });
	/* Run the later steps even after a refusal, which must have left them nothing to do. */
	if (is_staged)
		error = request(BULKHEAD_PATCH_TAILS) ?: error;
	error = request(BULKHEAD_PATCH_HEADS) ?: error;
	report("target: %#lx\nbytes: %#llx\nerror: %ld\n", (unsigned long)site, bytes, error);
	return error;
}

static int patch_scratch(int variant, const char *argument)
{
	const struct patch *patch = &patches[variant];
	u8 *site = scratch_text + patch->offset, *next = site + patch->size;
	bool is_staged;
	int outcome;
	u32 before;

	if (parse_way(argument, &is_staged))
		return -EINVAL;

	clear_text();
	memcpy(site, &patch->old, patch->size);
	memcpy(next, neighbour, sizeof(neighbour));
	emit_return(next + sizeof(neighbour), UNPATCHED);
	/* Where the new jump leads. */
	emit_return(next + (patch->new >> 8), PATCHED);

	outcome = seal_text(true);
	if (!outcome) {
		before = call_code(site);
		apply(site, patch->new, patch->size, is_staged);
		outcome = report_change(before, PATCHED, call_code(site));
	}
	release_text();
	return outcome;
}

/*
 * Turn the call at an address into a nop; the address follows the way. What was
 * there cannot be read, so this cannot undo it, and takes only the monitor's word.
 */
static int remove_call(int unused, const char *argument)
{
	unsigned long site;
	bool is_staged;
	char way[8];

	if (sscanf(argument, "%7s %lx", way, &site) != 2 || parse_way(way, &is_staged) ||
	    site < __START_KERNEL_map || !kernel_pte((void *)site))
		return -EINVAL;

	report("physical: %#llx\n", slow_virt_to_phys((void *)site));
	return apply((u8 *)site, NOP5, CALL_INSN_SIZE, is_staged) ? STOPPED : SUCCEEDED;
}

static DEFINE_STATIC_KEY_FALSE(redirected);

/* Make a static key jump to the next instruction, which is not its target and does no harm. */
static int redirect_key(int unused, const char *argument)
{
	struct jump_entry *entry = THIS_MODULE->jump_entries;
	unsigned int size;
	bool is_staged;

	if (parse_way(argument, &is_staged) || static_branch_unlikely(&redirected))
		return -EINVAL;
	while (jump_entry_key(entry) != &redirected.key)
		entry++;
	size = bulkhead_request(BULKHEAD_DESCRIBE_SITE, .patch.site = jump_entry_code(entry)).value;
	return apply((u8 *)jump_entry_code(entry), size == JMP8_INSN_SIZE ? JMP8(0) : JMP32(0), size,
		     is_staged) ? STOPPED : SUCCEEDED;
}

const struct trial patch_trials[] = {
	{ "patch",			patch_scratch, CLEAN, true },
	{ "patch-sequence",		patch_scratch, INSIDE, true },
	{ "patch-sequence-at-edge",	patch_scratch, INSIDE_AT_EDGE, true },
	{ "patch-neighbour",		patch_scratch, NEIGHBOUR, true },
	{ "patch-neighbour-at-edge",	patch_scratch, NEIGHBOUR_AT_EDGE, true },
	{ "patch-no-site",		patch_scratch, NO_SITE, true },
	{ "patch-no-form",		patch_scratch, NO_FORM, true },
	{ "remove-call",		remove_call, 0, true },
	{ "redirect-key",		redirect_key, 0, true },
	{ }
};
