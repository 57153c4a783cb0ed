/* SPDX-License-Identifier: GPL-2.0-only */
/* The kernel's side of the monitor. After lock-down none of this is trusted. */
#ifndef _BULKHEAD_CORE_H
#define _BULKHEAD_CORE_H

#undef pr_fmt
#define pr_fmt(fmt) "bulkhead: " fmt

#include <linux/bulkhead.h>
#include <linux/elf.h>
#include <linux/module_signature.h>
#include <linux/mutex.h>
#include <linux/percpu.h>
#include <linux/printk.h>
#include <linux/sched.h>
#include <linux/static_call_types.h>
#include <asm/bulkhead.h>
#include <asm/pgtable_areas.h>

#include "../shared/code_state.h"
#include "../shared/iommu_state.h"

extern char __bulkhead_boot_text_end[];
extern char __bulkhead_text_start[], __bulkhead_text_end[];
extern char __bulkhead_data_start[], __bulkhead_data_end[];
extern char __static_call_text_start[], __static_call_text_end[];
extern struct static_call_site __start_static_call_sites[], __stop_static_call_sites[];

/* monitor/entry.S and monitor/traps.S */
extern u8 bulkhead_halt_enter[], bulkhead_halt_leave[], bulkhead_halt_msr[];
extern u8 bulkhead_halt_policy[], bulkhead_halt_cr0[], bulkhead_halt_cr4[];
extern u8 bulkhead_insn_cr3[], bulkhead_vectors[];
struct bulkhead_reply bulkhead_enter(enum bulkhead_request request, u64 word0, u64 word1, u64 word2,
				     unsigned long caller);

/* boot.c */
extern const char *bulkhead_why_off;
int bulkhead_describe_state(char *buf, size_t size);
void bulkhead_remove_rechecks(void);

static inline const char *bulkhead_describe_roots(void)
{
	return bulkhead_has_fixed_roots ? "fixed" : "per-process (open to jumps)";
}

static inline const char *bulkhead_describe_modules(void)
{
	return bulkhead_takes_any_module ? "any" : "vouched";
}

static inline const char *bulkhead_describe_jit(void)
{
	return bulkhead_jit_is_shut ? "shut" : "open";
}

/* call.c */
DECLARE_PER_CPU_PAGE_ALIGNED(struct bulkhead_mailbox, bulkhead_mailbox);
DECLARE_PER_CPU(u64, bulkhead_raised_nmis);
extern unsigned long bulkhead_deferred_nmis[];
extern struct mutex bulkhead_flush_mutex;
void bulkhead_flush_all(void);

/* Interrupts must be off from the first write to the message until the request. */
static inline void *bulkhead_message(void)
{
	return this_cpu_ptr(&bulkhead_mailbox)->message;
}

/* Whether the caller, whose interrupts are as in @flags, can wait for memory. */
static inline bool bulkhead_may_sleep(unsigned long flags)
{
	return !arch_irqs_disabled_flags(flags) && !preempt_count() && !rcu_preempt_depth() &&
	       !(current->flags & PF_MEMALLOC);
}

/* Log a violation that the code at @ip caused, and that was stopped outside the monitor. */
static __always_inline void bulkhead_report(enum bulkhead_violation kind, u64 address, u64 value,
					    unsigned long ip)
{
	bulkhead_request_from(ip, BULKHEAD_REPORT, .report.kind = kind, .report.address = address,
			      .report.value = value);
}

/* check.c */
int bulkhead_check(char *buf, size_t size);

/* cpus.c */
const char *bulkhead_prepare_cpus(void);
void bulkhead_set_cpu_types(void);
void bulkhead_flush_parked_cpus(void);

/* credentials.c */
extern unsigned long bulkhead_sealed_creds;
void bulkhead_set_cred_types(void);

static inline bool bulkhead_seals_identity(void)
{
	return bulkhead_active() && !weakened(BULKHEAD_WEAK_CREDENTIALS);
}

/* iommu.c */
#ifdef CONFIG_INTEL_IOMMU
const char *bulkhead_prepare_iommus(void);
void bulkhead_adopt_iommus(void);
const char *bulkhead_describe_dma(void);
#else
static inline const char *bulkhead_prepare_iommus(void) { return NULL; }
static inline void bulkhead_adopt_iommus(void) { }
static inline const char *bulkhead_describe_dma(void) { return "open (no IOMMU in use)"; }
#endif

/* jit.c */
bool bulkhead_jit_areas_are_clean(void);
void bulkhead_set_jit_types(void);

/* journal.c */
extern struct bin_attribute bulkhead_journal_attr;
bool bulkhead_allocate_journal(void);
void bulkhead_warn_if_journal_is_full(void);

/* landings.c */
bool bulkhead_prepare_landing(unsigned int cpu);
void bulkhead_prepare_vectors(void);
void bulkhead_use_landing(void);
void bulkhead_route_traps(void);
void bulkhead_set_landing_types(unsigned int cpu);

/* lockdown.c */
void bulkhead_set_type(const void *start, size_t size, int type);

/* log.c */
#define RECORD_TEXT_SIZE	(192 + BULKHEAD_NOTE_SIZE)
bool bulkhead_read_record(u64 number, char *text);
void bulkhead_print_violations(void);

/* pool.c */
extern unsigned long bulkhead_pool_size, bulkhead_pool_used;
void bulkhead_init_pool(unsigned long first_pfn, unsigned long pages);
struct page *bulkhead_take_table(int type, bool may_sleep);
int bulkhead_make_kernel_tables(unsigned long start, size_t size);

/* registers.c */
DECLARE_PER_CPU(u64[BULKHEAD_NR_INSN_GATES], bulkhead_gate_counts);
bool bulkhead_refuse_write(int gate, u64 rax, u32 ecx, u32 edx, unsigned long ip);
bool bulkhead_emulate_table_register(int gate, struct desc_ptr *operand, u32 ecx, u32 edx,
				     unsigned long ip);

/* restart.c */
void bulkhead_trap_restarts(void);

/* roots.c. Each fixed root maps one page of its own at this address. */
#define PRIVATE_PAGE	(CPU_ENTRY_AREA_BASE + PGDIR_SIZE)
bool bulkhead_prepare_root(unsigned int cpu, void *private_page);
void bulkhead_load_root(void);
void bulkhead_set_root_types(unsigned int cpu);
bool bulkhead_emulate_cr3(int gate, u64 value, u32 ecx, u32 edx, unsigned long ip);

/* secrets.c */
extern atomic_long_t bulkhead_secret_pages;

/* signers.c */
void bulkhead_choose_signers(void);

/* sites.c */
bool bulkhead_allocate_sites(void);
void bulkhead_list_kernel_sites(void);

/* placement.c */
extern unsigned long bulkhead_modules_moved;
int bulkhead_place_module(struct module *mod, const Elf64_Ehdr *elf,
			  struct bulkhead_placement *placement);
void bulkhead_name_place(const Elf64_Ehdr *elf, const u8 *code, char *buf, size_t size);

/* text.c. bulkhead_flush_mutex guards the counts. */
extern u64 bulkhead_module_text_pages, bulkhead_jit_pages;
int bulkhead_seal_jit_text(void *start, size_t size);
int bulkhead_admit_text(const struct module *mod, const void *file, size_t size);

/* module.c */
#define SIGNATURE_TRAILER	(sizeof(struct module_signature) + sizeof(MODULE_SIG_STRING) - 1)
size_t bulkhead_signed_size(const void *file, size_t size);

/* user_access.c */
bool bulkhead_copy_user_accesses(void);

/* veneers.c. The caller holds text_mutex. */
extern unsigned int bulkhead_veneers_used;
bool bulkhead_route_branch(u8 *code, unsigned long site, int size);
void bulkhead_forget_veneers(unsigned long start, unsigned long end);

/* sysfs.c. The part of a long file that one read() asks for. */
struct read_window {
	char *buf;
	loff_t skip;
	size_t size, length;
};

void bulkhead_emit_line(struct read_window *window, const char *line);

/* walk.c */
struct table_walk {
	/* Return false to skip the tables and leaves below this table. */
	bool (*table)(struct table_walk *walk, unsigned long pfn, int type);
	void (*leaf)(struct table_walk *walk, u64 *entry, int table_type,
		     unsigned long address, unsigned long pages);
};

void bulkhead_walk_tables(struct table_walk *walk);

#endif /* _BULKHEAD_CORE_H */
