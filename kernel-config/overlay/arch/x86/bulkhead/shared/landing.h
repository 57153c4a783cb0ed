/* SPDX-License-Identifier: GPL-2.0-only */
/* Where the CPU pushes the frame of every trap, for monitor/traps.S to check and to move. */
#ifndef _BULKHEAD_LANDING_H
#define _BULKHEAD_LANDING_H

/* A landing is an IST stack of this size and alignment. The offsets are from its start. */
#define LANDING_SIZE		256
#define LANDING_IP		152
#define LANDING_CS		160
#define LANDING_FLAGS		168
#define LANDING_SP		176
#define LANDING_SS		184
#define LANDING_TOP		192
#define LANDING_LAST_IP		192

/* The stacks that the CPU would have chosen, with the kernel's own IDT. */
#define LANDING_ENTRY_STACK	200
#define LANDING_DF_STACK	208
#define LANDING_NMI_STACK	216
#define LANDING_DB_STACK	224
#define LANDING_MCE_STACK	232

/* The code for a vector is a call, and then a jump that lock-down aims at its handler. */
#define VECTOR_SIZE		10
#define VECTOR_JUMP		5

#endif /* _BULKHEAD_LANDING_H */
