// SPDX-License-Identifier: GPL-2.0-only
/* The one way into the monitor. Every argument but @cpu is the caller's to choose. */
#include "monitor.h"

static long dispatch_locked(struct monitor_cpu *cpu, enum bulkhead_request request,
			    u64 a, u64 b, u64 c, u64 *value)
{
	switch (request) {
	case BULKHEAD_MAKE_ROOT:
		return monitor_make_root(cpu, a);
	case BULKHEAD_RETIRE:
		return monitor_retire(cpu, a);
	case BULKHEAD_RECYCLE:
		return monitor_recycle(cpu, a);
	case BULKHEAD_FREEZE:
		return monitor_freeze(cpu, a, b);
	case BULKHEAD_SEAL:
		return monitor_seal(cpu, a, b);
	case BULKHEAD_RELEASE:
		return monitor_release(cpu, a, b);
	case BULKHEAD_DESCRIBE_SITE:
		return monitor_describe_site(cpu, a, value);
	case BULKHEAD_BEGIN_PATCH:
		return monitor_begin_patch(cpu, a, b, c);
	case BULKHEAD_PATCH_TAILS:
		return monitor_patch_tails(cpu);
	case BULKHEAD_PATCH_HEADS:
		return monitor_patch_heads(cpu);
	case BULKHEAD_PATCH_NOW:
		return monitor_patch_now(cpu, a, b, c);
	case BULKHEAD_LOAD:
		return monitor_load(cpu, a, b, c);
	case BULKHEAD_REGISTER:
		return monitor_register(cpu, a, b, c);
	case BULKHEAD_UNLOAD:
		return monitor_unload(cpu, a);
	case BULKHEAD_ABANDON:
		return monitor_abandon(cpu, a);
	case BULKHEAD_CLAIM:
		return monitor_claim(cpu, a, b, c);
	case BULKHEAD_DISOWN:
		return monitor_disown(cpu, a, b);
	case BULKHEAD_WIPE:
		return monitor_wipe(cpu, a, b);
#ifdef CONFIG_BULKHEAD_CREDENTIALS
	case BULKHEAD_ADD_CRED_PAGE:
		return monitor_add_cred_page(cpu, a);
	case BULKHEAD_SEAL_CRED:
		return monitor_seal_cred(cpu, a);
	case BULKHEAD_UNBIND_CRED:
		return monitor_unbind_cred(cpu, a);
#endif
	default:
		return monitor_refuse(cpu, BULKHEAD_BAD_REQUEST, a, request);
	}
}

struct bulkhead_reply monitor_dispatch(enum bulkhead_request request, u64 a, u64 b, u64 c,
				       unsigned long caller, struct monitor_cpu *cpu)
{
	struct bulkhead_reply reply = { };

	cpu->entries++;
	cpu->caller = caller;

	/* A compartment can ask for nothing but to be let out. */
	if (cpu->stack) {
		if (request == BULKHEAD_LEAVE)
			return monitor_leave(cpu, a, b);
		if (request == BULKHEAD_SUSPEND)
			return monitor_suspend(cpu, a, b);
		reply.error = monitor_refuse(cpu, BULKHEAD_BAD_REQUEST, a, request);
		return reply;
	}

	switch ((unsigned int)request) {
	case BULKHEAD_ENTER:
		return monitor_enter(cpu, a, b, c);
	case BULKHEAD_RESUME:
		return monitor_resume(cpu, a, c);
	case BULKHEAD_PING:
		break;
	case BULKHEAD_UPDATE:
		reply.error = monitor_update(cpu, a, b, c, &reply.value);
		break;
	case BULKHEAD_UPDATE_BATCH:
		reply.error = monitor_update_batch(cpu, a);
		break;
	case BULKHEAD_FLUSH:
		monitor_flush(cpu);
		break;
	case BULKHEAD_REPORT:
		reply.error = monitor_report(cpu, a, b, c, NULL);
		break;
	case BULKHEAD_REPORT_NOTE:
		reply.error = monitor_report(cpu, a, b, c, cpu->mailbox->message);
		break;
	case BULKHEAD_APPEND_AUDIT:
		reply.error = monitor_append_audit(cpu, a, b, c);
		break;
	default:
		lock(&monitor_lock);
		reply.error = dispatch_locked(cpu, request, a, b, c, &reply.value);
		unlock(&monitor_lock);
	}
	return reply;
}
