/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * For bpf_jit_comp.c: emitting a program's constants so that they spell no privileged
 * sequence. The choice depends on the BPF instruction alone, so the JIT's passes converge
 * as before. Programs use neither R9 nor, in a store, AUX_REG.
 *
 * Every sequence has one of these pairs of bytes: 0f 01, 0f 22, 0f 30, or f6 after 08, 7a
 * or fa. Flipping bit 6 of each 0f and f6 leaves none of them.
 */
#ifndef _BPF_JIT_BULKHEAD_H
#define _BPF_JIT_BULKHEAD_H

#include <linux/execmem.h>
#include <asm/bulkhead.h>

#define DISGUISE_BIT	6
#define BASE_SHIFT	0x10	/* takes an offset from any of those pairs to none */

static bool needs_disguise(u64 value)
{
	for (; value && bulkhead_wanted(); value >>= BITS_PER_BYTE) {
		switch ((u16)value) {
		case 0x010f:
		case 0x220f:
		case 0x300f:
		case 0xf608:
		case 0xf67a:
		case 0xf6fa:
			return true;
		}
	}
	return false;
}

/* Load @value with some bits flipped, and flip them back. */
static void emit_disguised(u8 **pprog, u32 reg, u64 value)
{
	u8 *prog = *pprog;
	unsigned int shift;
	u64 flips = 0;

	for (shift = 0; shift < 64; shift += BITS_PER_BYTE)
		if ((u8)(value >> shift) == 0x0f || (u8)(value >> shift) == 0xf6)
			flips |= BIT_ULL(shift + DISGUISE_BIT);

	/* movabs reg, imm64 */
	EMIT2(add_1mod(0x48, reg), add_1reg(0xB8, reg));
	EMIT((u32)(value ^ flips), 4);
	EMIT((value ^ flips) >> 32, 4);
	/* xor reg, imm32 */
	EMIT3_off32(add_1mod(0x48, reg), 0x81, add_1reg(0xF0, reg), (u32)flips);

	for (shift = 32 + DISGUISE_BIT; shift < 64; shift += BITS_PER_BYTE) {
		if (flips & BIT_ULL(shift)) {
			/* btc reg, imm8 */
			EMIT4(add_1mod(0x48, reg), 0x0F, 0xBA, add_1reg(0xF8, reg));
			EMIT1(shift);
		}
	}
	*pprog = prog;
}

/* A subprogram's address is known only in the last pass, which must not change a size. */
static bool emit_imm64_if_disguised(u8 **pprog, u32 reg, u64 value)
{
	if (!needs_disguise(value) &&
	    !(bulkhead_wanted() && value >= MODULES_VADDR && value < MODULES_END))
		return false;
	emit_disguised(pprog, reg, value);
	return true;
}

static u32 emit_shifted_base(u8 **pprog, u32 base)
{
	u8 *prog = *pprog;

	EMIT_mov(X86_REG_R9, base);
	/* add r9, imm8 */
	EMIT4(add_1mod(0x48, X86_REG_R9), 0x83, add_1reg(0xC0, X86_REG_R9), BASE_SHIFT);
	*pprog = prog;
	return X86_REG_R9;
}

static void disguise_memory_access(u8 **pprog, struct bpf_insn *insn)
{
	/* An offset of one byte would lie just before the constant. */
	if (BPF_CLASS(insn->code) == BPF_ST &&
	    (needs_disguise((u32)insn->imm) || needs_disguise((u32)insn->imm << 8 | (u8)insn->off))) {
		emit_disguised(pprog, AUX_REG, insn->imm);
		insn->code ^= BPF_ST ^ BPF_STX;
		insn->src_reg = AUX_REG;
	}

	if (!needs_disguise((u16)insn->off))
		return;
	if (BPF_CLASS(insn->code) == BPF_LDX)
		insn->src_reg = emit_shifted_base(pprog, insn->src_reg);
	else
		insn->dst_reg = emit_shifted_base(pprog, insn->dst_reg);
	insn->off -= BASE_SHIFT;
}

static void disguise_operand(u8 **pprog, struct bpf_insn *insn)
{
	if (BPF_SRC(insn->code) != BPF_K || !needs_disguise((u32)insn->imm))
		return;
	emit_disguised(pprog, X86_REG_R9, insn->imm);
	insn->code |= BPF_X;
	insn->src_reg = X86_REG_R9;
	insn->imm = 0;
}

/* Emit what has to precede @insn, and return the instruction to translate in its place. */
static struct bpf_insn *disguise(u8 **pprog, struct bpf_insn *insn, struct bpf_insn *copy)
{
	if (!bulkhead_wanted() || BPF_CLASS(insn->code) == BPF_LD)
		return insn;
	*copy = *insn;

	switch (BPF_CLASS(insn->code)) {
	case BPF_LDX:
	case BPF_ST:
	case BPF_STX:
		disguise_memory_access(pprog, copy);
		break;
	case BPF_JMP:
	case BPF_JMP32:
		if (BPF_OP(insn->code) != BPF_JA && BPF_OP(insn->code) != BPF_CALL &&
		    insn->code != (BPF_JMP | BPF_TAIL_CALL))
			disguise_operand(pprog, copy);
		break;
	default:
		disguise_operand(pprog, copy);
	}

	/* `add esi, eax` is 01 c6, and the instruction before it may end in 0f. */
	if (insn->code == (BPF_ALU | BPF_ADD | BPF_X) && insn->dst_reg == BPF_REG_2 &&
	    insn->src_reg == BPF_REG_0)
		*pprog = emit_code(*pprog, x86_nops[1][0], 1);
	return copy;
}

/* Text cannot be read, so the exception table gets memory of its own, within reach of the code. */
static bool allocate_extable(struct bpf_prog *prog)
{
	size_t size = prog->aux->num_exentries * sizeof(*prog->aux->extable);

	prog->aux->extable = size ? execmem_alloc(EXECMEM_MODULE_DATA, size) : NULL;
	return !size || prog->aux->extable;
}

static void free_extable(struct bpf_prog *prog)
{
	execmem_free(prog->aux->extable);
	prog->aux->extable = NULL;
}

#endif /* _BPF_JIT_BULKHEAD_H */
