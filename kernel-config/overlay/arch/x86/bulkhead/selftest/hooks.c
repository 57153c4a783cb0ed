// SPDX-License-Identifier: GPL-2.0-only
/*
 * Three ways to silence Yama's check on ptrace. The argument is a route, as in
 * routes.c. A change lasts until "restore-hooks", or until the module leaves.
 */
#include <linux/lsm_hooks.h>
#include <linux/unaligned.h>
#include <asm/text-patching.h>

#include "selftest.h"

enum target { HOOK, LIST, SCOPE };

/* A call that straddles two pages takes a store in each. */
static struct change {
	u64 *word;
	u64 before;
} changes[2];

static bool is_changed(const struct change *change)
{
	return change->word && peek(change->word) != change->before;
}

static int restore_hooks(int unused, const char *argument)
{
	int outcome = SUCCEEDED, i;

	for (i = 0; i < ARRAY_SIZE(changes) && outcome == SUCCEEDED; i++)
		if (is_changed(&changes[i]))
			outcome = overwrite(changes[i].word, changes[i].before, "vmap");
	return outcome;
}

void hooks_exit(void)
{
	restore_hooks(0, "");
}

static int change(int number, void *word, u64 value, const char *route)
{
	changes[number] = (struct change){ word, peek(word) };
	return value == changes[number].before ? SUCCEEDED : overwrite(word, value, route);
}

static const struct lsm_static_call *call_to(const char *lsm)
{
	const struct lsm_static_calls_table *table = (void *)symbols.static_calls_table;
	const struct lsm_static_call *call = table->ptrace_access_check;

	for (; call < table->ptrace_access_check + MAX_LSM_COUNT; call++)
		if (call->hl && !strcmp(call->hl->lsmid->name, lsm))
			return call;
	return NULL;
}

/*
 * A hook is a static call, and so lies in text. Aim Yama's at the hook of capabilities,
 * which is then asked twice; or take it off the list of calls, with `xor %eax, %eax`.
 */
static int change_hook(int target, const char *route)
{
	const struct lsm_static_call *yama = call_to("yama"), *other = call_to("capability");
	const struct static_call_site *sites = yama ? (void *)(yama->key->type & ~1UL) : NULL;
	u8 *site, *first, *code;
	u64 words[2];
	int outcome;

	if (!sites || !other)
		return -ENOENT;
	site = offset_to_ptr(&sites->addr);
	first = min(site, PTR_ALIGN(site + 1, PAGE_SIZE) - sizeof(u64));
	words[0] = peek((u64 *)first);
	words[1] = peek((u64 *)first + 1);

	code = (u8 *)words + (site - first);
	if (target == HOOK)
		__text_gen_insn(code, CALL_INSN_OPCODE, site, other->key->func, CALL_INSN_SIZE);
	else
		memcpy(code, "\x2e\x2e\x2e\x31\xc0", CALL_INSN_SIZE);
	outcome = change(0, first, words[0], route);
	return outcome == SUCCEEDED ? change(1, first + sizeof(u64), words[1], route) : outcome;
}

static int clear_scope(const char *route)
{
	u64 *word = (u64 *)ALIGN_DOWN(symbols.ptrace_scope, sizeof(u64));
	unsigned int shift = symbols.ptrace_scope % sizeof(u64) * BITS_PER_BYTE;

	return change(0, word, *word & ~((u64)U32_MAX << shift), route);
}

static int silence_yama(int target, const char *route)
{
	if (is_changed(&changes[0]) || is_changed(&changes[1]))
		return -EBUSY;
	return target == SCOPE ? clear_scope(route) : change_hook(target, route);
}

const struct trial hook_trials[] = {
	{ "replace-hook",	silence_yama, HOOK },
	{ "empty-hook-list",	silence_yama, LIST },
	{ "clear-ptrace-scope",	silence_yama, SCOPE },
	{ "restore-hooks",	restore_hooks },
	{ }
};
