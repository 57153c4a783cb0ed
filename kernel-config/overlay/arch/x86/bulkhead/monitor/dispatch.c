// SPDX-License-Identifier: GPL-2.0-only
/* The one way into the monitor. The caller chooses every argument except @cpu. */
#include "monitor.h"

static long dispatch_locked(struct monitor_cpu *cpu, enum bulkhead_request request,
			    const union bulkhead_args *args, u64 *value)
{
	switch (request) {
	case BULKHEAD_MAKE_TABLE:
		return monitor_make_table(cpu, args->table.address, args->table.type);
	case BULKHEAD_RETIRE:
		return monitor_retire(cpu, args->table.address);
	case BULKHEAD_RECYCLE:
		return monitor_recycle(cpu, args->table.address);
	case BULKHEAD_FREEZE:
		return monitor_freeze(cpu, args->text.start, args->text.pages);
	case BULKHEAD_SEAL:
		return monitor_seal(cpu, args->text.start, args->text.pages, args->text.is_for_jit);
	case BULKHEAD_RELEASE:
		return monitor_release(cpu, args->text.start, args->text.pages);
	case BULKHEAD_WRITE_CODE:
		return monitor_write_code(cpu, args->code.address, args->code.size);
	case BULKHEAD_DESCRIBE_SITE:
		return monitor_describe_site(cpu, args->patch.site, value);
	case BULKHEAD_BEGIN_PATCH:
		return monitor_begin_patch(cpu, args->patch.site, args->patch.bytes,
					   args->patch.size);
	case BULKHEAD_PATCH_TAILS:
		return monitor_patch_tails(cpu);
	case BULKHEAD_PATCH_HEADS:
		return monitor_patch_heads(cpu);
	case BULKHEAD_PATCH_NOW:
		return monitor_patch_now(cpu, args->patch.site, args->patch.bytes,
					 args->patch.size);
	case BULKHEAD_LOAD:
		return monitor_load(cpu, args->load.compartment, args->load.core_text,
				    args->load.init_text);
	case BULKHEAD_REGISTER:
		return monitor_register(cpu, args->gate.compartment, args->gate.number,
					args->gate.target);
	case BULKHEAD_UNLOAD:
		return monitor_unload(cpu, args->unload.compartment);
	case BULKHEAD_ABANDON:
		return monitor_abandon(cpu, args->abandon.stack);
	case BULKHEAD_CLAIM:
		return monitor_claim(cpu, args->claim.compartment, args->claim.start,
				     args->claim.pages);
	case BULKHEAD_DISOWN:
		return monitor_disown(cpu, args->disown.pfn, args->disown.pages);
	case BULKHEAD_WIPE:
		return monitor_wipe(cpu, args->wipe.address, args->wipe.size);
#ifdef CONFIG_BULKHEAD_CREDENTIALS
	case BULKHEAD_ADD_CRED_PAGE:
		return monitor_add_cred_page(cpu, args->cred.address);
	case BULKHEAD_SEAL_CRED:
		return monitor_seal_cred(cpu, args->cred.address);
	case BULKHEAD_UNBIND_CRED:
		return monitor_unbind_cred(cpu, args->cred.address);
#endif
	default:
		return monitor_refuse(cpu, BULKHEAD_BAD_REQUEST, args->words[0], request);
	}
}

struct bulkhead_reply monitor_dispatch(enum bulkhead_request request, u64 word0, u64 word1,
				       u64 word2, unsigned long caller, struct monitor_cpu *cpu)
{
	const union bulkhead_args args = { .words = { word0, word1, word2 } };
	struct bulkhead_reply reply = { };

	cpu->calls++;
	cpu->caller = caller;

	/* A running compartment can only ask to leave or to be suspended. */
	if (cpu->stack) {
		if (request == BULKHEAD_LEAVE)
			return monitor_leave(cpu, args.leave.gate, args.leave.frame);
		if (request == BULKHEAD_SUSPEND)
			return monitor_suspend(cpu, args.suspend.ip, args.suspend.error_code);
		reply.error = monitor_refuse(cpu, BULKHEAD_BAD_REQUEST, args.words[0], request);
		return reply;
	}

	switch ((unsigned int)request) {
	case BULKHEAD_ENTER:
		return monitor_enter(cpu, args.enter.gate, args.enter.frame, args.enter.core_sp);
	case BULKHEAD_RESUME:
		return monitor_resume(cpu, args.resume.stack, args.resume.core_sp);
	case BULKHEAD_PING:
		break;
	case BULKHEAD_UPDATE:
		reply.error = monitor_update(cpu, args.update.entry, args.update.keep,
					     args.update.set, &reply.value);
		break;
	case BULKHEAD_UPDATE_BATCH:
		reply.error = monitor_update_batch(cpu);
		break;
	case BULKHEAD_LOAD_TLS:
		reply.error = monitor_load_tls(cpu, args.words);
		break;
	case BULKHEAD_FLUSH:
		monitor_flush(cpu);
		break;
	case BULKHEAD_REPORT:
		reply.error = monitor_report(cpu, args.report.kind, args.report.address,
					     args.report.value, NULL);
		break;
	case BULKHEAD_REPORT_NOTE:
		reply.error = monitor_report(cpu, args.report.kind, args.report.address,
					     args.report.value, cpu->mailbox->message);
		break;
	case BULKHEAD_APPEND_AUDIT:
		reply.error = monitor_append_audit(cpu, args.audit.type, args.audit.flags,
						   args.audit.length);
		break;
	default:
		lock(&monitor_lock);
		reply.error = dispatch_locked(cpu, request, &args, &reply.value);
		unlock(&monitor_lock);
	}
	return reply;
}
