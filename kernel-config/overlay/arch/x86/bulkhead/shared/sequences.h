/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The privileged sequences of bulkhead-rewrite's default profile. This file needs only
 * u8 and size_t, so that a test can compile it and compare it with the rewriter.
 *
 * None of them can contain 0xcc, so writing int3 never makes one.
 */
#ifndef _BULKHEAD_SEQUENCES_H
#define _BULKHEAD_SEQUENCES_H

#define LONGEST_SEQUENCE	6
#define SEQUENCE_MARGIN		(LONGEST_SEQUENCE - 1)	/* how far one can reach past an edge */

static inline int modrm_reg(u8 modrm)
{
	return modrm >> 3 & 7;
}

/* The size of the sequence at @code, or 0. */
static inline int sequence_at(const u8 *code, size_t left)
{
	switch (code[0]) {
	case 0x0f:
		if (left >= 2 && code[1] == 0x30)		/* wrmsr */
			return 2;
		if (left < 3)
			return 0;
		if (code[1] == 0x22)				/* mov to CR0, 2, 3, 4 */
			return 0x1d >> modrm_reg(code[2]) & 1 ? 3 : 0;
		if (code[1] != 0x01)
			return 0;
		if (code[2] == 0xc6)				/* wrmsrns, wrmsrlist */
			return 3;
		/* sgdt, sidt, lgdt, lidt */
		return code[2] < 0xc0 && modrm_reg(code[2]) < 4 ? 3 : 0;
	case 0xc4:						/* wrmsrns with an immediate */
		return left >= 5 && (code[1] & 0x1f) == 0x07 && (code[2] & 0x7f) == 0x7a &&
		       code[3] == 0xf6 && !modrm_reg(code[4]) ? 5 : 0;
	case 0x62:						/* the same under APX */
		return left >= 6 && (code[1] & 0x07) == 0x07 && (code[2] & 0x7b) == 0x7a &&
		       code[3] == 0x08 && code[4] == 0xf6 && !modrm_reg(code[5]) ? 6 : 0;
	}
	return 0;
}

/* The first sequence that lies wholly in the @size bytes at @code, or NULL. */
static inline const u8 *find_sequence(const u8 *code, size_t size)
{
	for (; size; code++, size--)
		if (sequence_at(code, size))
			return code;
	return NULL;
}

#endif /* _BULKHEAD_SEQUENCES_H */
