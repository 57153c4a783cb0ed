/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The registers that a switch gate saves on a stack. The arguments that did not fit in
 * registers follow them.
 */
#ifndef _BULKHEAD_FRAME_H
#define _BULKHEAD_FRAME_H

#include <linux/const.h>

#include "../shared/stack_area.h"

#define GATE_FRAME_R11		(6 * 8)
#define GATE_FRAME_FLAGS	(15 * 8)
#define GATE_FRAME_GATE		(16 * 8)
#define GATE_FRAME_IP		(17 * 8)

/* bulkhead_run() sets this bit in the frame's address if the monitor refused the exit. */
#define LEAVE_REFUSED	_UL(1)

/*
 * How many words of stack arguments an exit copies. A callee does not say how many it
 * takes, and seq_printf() has been seen with 23.
 */
#define STACK_ARGUMENTS	32

#define NR_ARGUMENTS	6

/* The sizes of the tables in struct shortcuts. */
#define NR_SHAPES		128
#define NR_RIGHTS		512
#define NR_PERCPU_SHORTCUTS	128
#define NR_LENT_FRAMES		128

#ifdef __ASSEMBLY__

#define CALLEE_SAVED		rbx, rbp, r12, r13, r14, r15
#define CALLEE_SAVED_BACKWARDS	r15, r14, r13, r12, rbp, rbx
#define SCRATCH			rdi, rsi, rdx, rcx, rax, r8, r9, r10, r11
#define SCRATCH_BACKWARDS	r11, r10, r9, r8, rax, rcx, rdx, rsi, rdi

.macro push_all registers:vararg
.irp register, \registers
	pushq	%\register
.endr
.endm

.macro pop_all registers:vararg
.irp register, \registers
	popq	%\register
.endr
.endm

#else

#include <linux/build_bug.h>
#include <linux/stddef.h>
#include <linux/types.h>

struct gate_frame {
	unsigned long r15, r14, r13, r12, bp, bx;
	struct_group(scratch,
		unsigned long r11, r10, r9, r8, ax, cx, dx, si, di;
	);
	unsigned long flags;
	unsigned long gate;
	unsigned long ip;
};

static_assert(offsetof(struct gate_frame, r11) == GATE_FRAME_R11);
static_assert(offsetof(struct gate_frame, flags) == GATE_FRAME_FLAGS);
static_assert(offsetof(struct gate_frame, gate) == GATE_FRAME_GATE);
static_assert(offsetof(struct gate_frame, ip) == GATE_FRAME_IP);
static_assert(sizeof(struct gate_frame) == GATE_FRAME_IP + sizeof(long));

/* This lies on the core's stack for as long as a call into a compartment lasts. */
struct entry_frame {
	void *exit;		/* a frame on the private stack, while the module calls out */
	struct gate_frame caller;
};

/* An entry gate pushes @exit, and nothing else, below the caller's frame. */
static_assert(offsetof(struct entry_frame, caller) == sizeof(long));

static __always_inline unsigned long register_argument(const struct gate_frame *frame,
						       unsigned int number)
{
	static const u8 offsets[NR_ARGUMENTS] = {
		offsetof(struct gate_frame, di), offsetof(struct gate_frame, si),
		offsetof(struct gate_frame, dx), offsetof(struct gate_frame, cx),
		offsetof(struct gate_frame, r8), offsetof(struct gate_frame, r9),
	};

	return *(const unsigned long *)((const void *)frame + offsets[number]);
}

/* The words on the stack follow the six registers, where @frame is not a copy. */
static __always_inline unsigned long argument(const struct gate_frame *frame, int number)
{
	if (number >= NR_ARGUMENTS)
		return ((const unsigned long *)(frame + 1))[number - NR_ARGUMENTS];
	return register_argument(frame, number);
}

#endif

#endif /* _BULKHEAD_FRAME_H */
