/* SPDX-License-Identifier: GPL-2.0-only */
/* What a gate leaves on a stack. The arguments that did not fit in registers follow. */
#ifndef _BULKHEAD_FRAME_H
#define _BULKHEAD_FRAME_H

#define FRAME_R11	(6 * 8)
#define FRAME_GATE	(16 * 8)
#define FRAME_IP	(17 * 8)

/* A callee does not say how many it takes, and seq_printf() has been seen with 23. */
#define STACK_ARGUMENTS	32

#ifndef __ASSEMBLY__

struct gate_frame {
	unsigned long r15, r14, r13, r12, bp, bx;
	unsigned long r11, r10, r9, r8, ax, cx, dx, si, di;
	unsigned long flags;
	unsigned long gate;
	unsigned long ip;
};

/* On the core's stack, for as long as the call lasts. */
struct entry_frame {
	struct gate_frame *exit;	/* on the private stack, while the module calls out */
	struct gate_frame caller;
};

static inline unsigned long argument(const struct gate_frame *frame, int number)
{
	const unsigned long arguments[] = {
		frame->di, frame->si, frame->dx, frame->cx, frame->r8, frame->r9
	};

	return arguments[number];
}

#endif

#endif /* _BULKHEAD_FRAME_H */
