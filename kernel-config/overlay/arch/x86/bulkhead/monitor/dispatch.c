// SPDX-License-Identifier: GPL-2.0-only
/* The one way into the monitor. The caller chooses every argument except @cpu. */
#include "monitor.h"

static long dispatch_locked(struct monitor_cpu *cpu, enum bulkhead_request request,
			    const union bulkhead_args *arg, u64 *value)
{
	if (request == BULKHEAD_FREEZE || request == BULKHEAD_SEAL || request == BULKHEAD_RELEASE)
		monitor_abandon_module();

	switch (request) {
	case BULKHEAD_MAKE_TABLE:
		return monitor_make_table(cpu, arg->table.address, arg->table.type);
	case BULKHEAD_RETIRE:
		return monitor_retire(cpu, arg->table.address);
	case BULKHEAD_RECYCLE:
		return monitor_recycle(cpu, arg->table.address);
	case BULKHEAD_FREEZE:
		return monitor_freeze(cpu, arg->freeze.start, arg->freeze.pages, arg->freeze.is_file);
	case BULKHEAD_SEAL:
		return monitor_seal_any(cpu, arg->text.start, arg->text.pages, arg->text.is_for_jit);
	case BULKHEAD_RELEASE:
		return monitor_release(cpu, arg->text.start, arg->text.pages);
	case BULKHEAD_BEGIN_MODULE:
		return monitor_begin_module(cpu, arg->module.file, arg->module.size, arg->module.texts);
	case BULKHEAD_ADMIT_MODULE:
		return monitor_admit_module(cpu);
	case BULKHEAD_KEEP_SECRET:
		return monitor_keep_secret(cpu, arg->secret.pfn, arg->secret.pgd, arg->secret.address);
	case BULKHEAD_WIPE_SECRET:
		return monitor_wipe_secret(cpu, arg->secret.pfn);
	case BULKHEAD_WRITE_CODE:
		return monitor_write_code(cpu, arg->code.address, arg->code.size);
	case BULKHEAD_DESCRIBE_SITE:
		return monitor_describe_site(cpu, arg->patch.site, value);
	case BULKHEAD_BEGIN_PATCH:
		return monitor_begin_patch(cpu, arg->patch.site, arg->patch.bytes, arg->patch.size);
	case BULKHEAD_PATCH_TAILS:
	case BULKHEAD_PATCH_HEADS:
		return monitor_continue_patches(cpu, request == BULKHEAD_PATCH_HEADS);
	case BULKHEAD_LOAD:
		return monitor_load(cpu, arg->load.compartment, arg->load.core_text, arg->load.init_text);
	case BULKHEAD_REGISTER:
		return monitor_register(cpu, arg->gate.compartment, arg->gate.number, arg->gate.target);
	case BULKHEAD_UNLOAD:
		return monitor_unload(cpu, arg->unload.compartment);
	case BULKHEAD_ABANDON:
		return monitor_abandon(cpu, arg->abandon.stack);
	case BULKHEAD_CLAIM:
		return monitor_claim(cpu, arg->claim.compartment, arg->claim.start, arg->claim.pages);
	case BULKHEAD_DISOWN:
		return monitor_disown(cpu, arg->disown.pfn, arg->disown.pages);
	case BULKHEAD_WIPE:
		return monitor_wipe(cpu, arg->wipe.address, arg->wipe.size);
	case BULKHEAD_SEAL_RECORD:
		return monitor_seal_record(cpu, arg->record.address);
	case BULKHEAD_WRITE_RECORD:
		return monitor_write_record(cpu, arg->record.address, arg->record.words);
	case BULKHEAD_UNSEAL_RECORD:
		return monitor_unseal_record(cpu, arg->record.address);
	default:
		return monitor_refuse(cpu, BULKHEAD_BAD_REQUEST, arg->words[0], request);
	}
}

static __always_inline long dispatch(struct monitor_cpu *cpu, enum bulkhead_request request,
				     const union bulkhead_args *arg, u64 *value)
{
	const typeof(arg->update) *update = &arg->update;
	const typeof(arg->report) *report = &arg->report;
	const typeof(arg->wide) *wide = &arg->wide;
	long error;

	switch (request) {
	case BULKHEAD_PING:
		return 0;
	case BULKHEAD_UPDATE:
		return monitor_update(cpu, update->entry, update->keep, update->set, value);
	case BULKHEAD_UPDATE_BATCH:
		return monitor_update_batch(cpu);
	case BULKHEAD_SWITCH_ROOT:
		return monitor_switch_root(cpu, arg->table.address);
	case BULKHEAD_SET_DMA_PTE:
		return monitor_set_dma_pte(cpu, update->entry, update->keep, update->set, value);
	case BULKHEAD_SET_IOMMU_ENTRY:
		return monitor_set_iommu_entry(cpu, wide->address, wide->low, wide->high);
	case BULKHEAD_INVALIDATE_IOMMU:
		return monitor_invalidate_iommu(cpu, wide->address, wide->low, wide->high);
	case BULKHEAD_WRITE_IOMMU_REGISTER:
		return monitor_write_iommu_register(cpu, wide->address, wide->low);
	case BULKHEAD_LOAD_TLS:
		return monitor_load_tls(cpu, arg->words);
	case BULKHEAD_FLUSH:
		monitor_flush(cpu);
		return 0;
	case BULKHEAD_REPORT:
	case BULKHEAD_REPORT_NOTE:
		return monitor_report(cpu, report->kind, report->address, report->value,
				      request == BULKHEAD_REPORT ? NULL : cpu->mailbox->message);
	case BULKHEAD_APPEND_AUDIT:
		return monitor_append_audit(cpu, arg->audit.type, arg->audit.flags, arg->audit.length);
	default:
		lock(&monitor_lock);
		error = dispatch_locked(cpu, request, arg, value);
		unlock(&monitor_lock);
		return error;
	}
}

struct bulkhead_reply monitor_dispatch(enum bulkhead_request request, u64 word0, u64 word1,
				       u64 word2, unsigned long caller, struct monitor_cpu *cpu)
{
	const union bulkhead_args args = { .words = { word0, word1, word2 } };
	struct bulkhead_reply reply = { };

	if (unlikely(request == BULKHEAD_STOP || READ_ONCE(bulkhead_stopped)))
		monitor_stop(cpu, args.stop.reason, args.stop.values[0], args.stop.values[1]);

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

	if (request == BULKHEAD_ENTER)
		return monitor_enter(cpu, args.enter.gate, args.enter.frame, args.enter.core_sp);
	if (request == BULKHEAD_RESUME)
		return monitor_resume(cpu, args.resume.stack, args.resume.core_sp);
	reply.error = dispatch(cpu, request, &args, &reply.value);
	return reply;
}
