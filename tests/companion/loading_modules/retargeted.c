// SPDX-License-Identifier: GPL-2.0-only
/* A static call that can be given any low half for its displacement. */
#include <linux/linkage.h>
#include <linux/static_call.h>
#include <asm/text-patching.h>

#include "result.h"

#define SLED_SIZE	0x10000

/* It may be entered at any byte. Each advances the pointer, so the result tells which. */
char *sled(char *pointer);

asm(".pushsection .text\n"
    ".type sled, @function\n"
    "sled:\n"
    ".rept " __stringify(SLED_SIZE) "\n"
    "	scasb\n"
    ".endr\n"
    "	movq %rdi, %rax\n"
    ASM_RET
    ".size sled, . - sled\n"
    ".popsection");

DEFINE_STATIC_CALL(slide, sled);

static char track[SLED_SIZE];

static unsigned long target;
module_param(target, ulong, 0400);

static unsigned long by_site(void)
{
	return static_call(slide)(track) - track;
}
RESULT(by_site, by_site);

static unsigned long by_trampoline(void)
{
	char *(*trampoline)(char *) = STATIC_CALL_TRAMP(slide);

	OPTIMIZER_HIDE_VAR(trampoline);
	return trampoline(track) - track;
}
RESULT(by_trampoline, by_trampoline);

static unsigned long sled_end(void)
{
	return (unsigned long)sled + SLED_SIZE;
}
RESULT(sled_end, sled_end);

static int aim(const void *branch, const char *text)
{
	unsigned long start = (unsigned long)sled;
	u16 low_half;
	int error = kstrtou16(text, 0, &low_half);

	if (error)
		return error;
	target = start + ((unsigned long)branch + CALL_INSN_SIZE + low_half - start) % SLED_SIZE;
	static_call_update(slide, (void *)target);
	return 0;
}

static int aim_site(const char *text, const struct kernel_param *parameter)
{
	return aim(offset_to_ptr(&THIS_MODULE->static_call_sites->addr), text);
}
module_param_call(aim_site, aim_site, NULL, NULL, 0200);

static int aim_trampoline(const char *text, const struct kernel_param *parameter)
{
	return aim(STATIC_CALL_TRAMP(slide), text);
}
module_param_call(aim_trampoline, aim_trampoline, NULL, NULL, 0200);
