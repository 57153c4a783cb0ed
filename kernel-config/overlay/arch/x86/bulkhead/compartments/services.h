/* SPDX-License-Identifier: GPL-2.0-only */
/* Imports that need more than a clause can say, and so are replaced or wrapped by the core. */
#ifndef _BULKHEAD_SERVICES_H
#define _BULKHEAD_SERVICES_H

#include "compartments.h"

struct call {
	struct domain *domain;
	struct gate_frame *frame;
	const void *stack_arguments;
	unsigned long function;
	const struct service *service;
};

/* What replaces an import. @size, @gfp and @node are the positions of those arguments. */
struct service {
	const char *import;
	void *(*serve)(struct call *call);
	s8 size, gfp, node;
};

/* It ends with an empty service. */
extern const struct service bulkhead_bounded_services[];

static inline void *as_usual(struct call *call)
{
	bulkhead_call_out(call->frame, call->function, call->stack_arguments, STACK_ARGUMENTS);
	return (void *)call->frame->ax;
}

#endif /* _BULKHEAD_SERVICES_H */
