/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The registers that a switch gate saves on a stack. The arguments that did not fit in
 * registers follow them.
 */
#ifndef _BULKHEAD_FRAME_H
#define _BULKHEAD_FRAME_H

#include <linux/const.h>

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

#ifndef __ASSEMBLY__

#include <linux/array_size.h>
#include <linux/build_bug.h>
#include <linux/stddef.h>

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
	struct gate_frame *exit;	/* on the private stack, while the module calls out */
	struct gate_frame caller;
};

/* bulkhead_entry_gate pushes @exit, and nothing else, below the caller's frame. */
static_assert(offsetof(struct entry_frame, caller) == sizeof(long));

/* The words on the stack follow the six registers, where @frame is not a copy. */
static inline unsigned long argument(const struct gate_frame *frame, int number)
{
	const unsigned long arguments[] = {
		frame->di, frame->si, frame->dx, frame->cx, frame->r8, frame->r9
	};

	if (number >= ARRAY_SIZE(arguments))
		return ((const unsigned long *)(frame + 1))[number - ARRAY_SIZE(arguments)];
	return arguments[number];
}

#endif

#endif /* _BULKHEAD_FRAME_H */
