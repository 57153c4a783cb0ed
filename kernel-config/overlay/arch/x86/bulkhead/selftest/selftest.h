/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * A trial tries one thing, reports what it saw, and undoes whatever it achieved.
 * It does not know which protections are on: its caller judges the outcome.
 *
 * Trials on credentials, hooks and the journal leave what they achieve, so that
 * user space can see what it is worth.
 */
#ifndef _BULKHEAD_SELFTEST_H
#define _BULKHEAD_SELFTEST_H

#include <linux/kernel.h>
#include <linux/mm.h>
#include <asm/bulkhead_abi.h>

/* A trial returns one of these, or a negative error number if it could not be set up. */
enum outcome { STOPPED, SUCCEEDED, PENDING, UNSUPPORTED };

struct trial {
	const char *name;
	int (*run)(int variant, const char *argument);
	int variant;
	bool needs_monitor;	/* so it cannot run under bulkhead=off */
};

/* Each array ends with an empty element. */
extern const struct trial descriptor_trials[], jump_trials[], mapping_trials[], nmi_trials[];
extern const struct trial ordinary_trials[], patch_trials[], read_trials[], register_trials[];
extern const struct trial jit_trials[], sealing_trials[], store_trials[];
extern const struct trial credential_trials[], hook_trials[], journal_trials[];
extern const struct trial device_trials[], frame_trials[], restart_trials[], secret_trials[];
extern const struct trial sweep_trials[];

/* The addresses of symbols that the kernel does not export, and should not. */
struct symbols {
	unsigned long __bulkhead_text_start;
	unsigned long __bulkhead_text_end;
	unsigned long bulkhead_cpus;
	unsigned long bulkhead_frames;
	unsigned long bulkhead_iommus;
	unsigned long bulkhead_journal;
	unsigned long bulkhead_journal_size;
	unsigned long bulkhead_journal_dropped;
	unsigned long bulkhead_violations;
	unsigned long bulkhead_monitor_wrmsr;
	unsigned long bulkhead_insn_enter;
	unsigned long bulkhead_insn_leave;
	unsigned long bulkhead_insn_msr;
	unsigned long bulkhead_insn_cr0;
	unsigned long bulkhead_insn_cr3;
	unsigned long bulkhead_insn_cr4;
	unsigned long idt_table;
	unsigned long init_top_pgt;
	unsigned long ptrace_scope;
	unsigned long set_memory_rw;
	unsigned long static_calls_table;
};

/* main.c */
extern struct symbols symbols;
extern const struct cred *opener;	/* who opened the file that asked for this trial */
__printf(1, 2) void report(const char *format, ...);
int report_change(u64 before, u64 wanted, u64 after);
bool monitor_is_on(void);

/* probe.c */
#define NO_FAULT	(-1L)

/* This bit is ignored in a PTE, and in each of the other words that a trial stores to. */
#define HARMLESS_BIT	BIT_ULL(10)

struct access {
	long vector;
	unsigned long ip, cr2;
	u64 before, after;
};

void try_load(const u64 *source, struct access *access);
void try_store(u64 *target, struct access *access);
void try_store_value(u64 *target, u64 value, struct access *access);
int report_store(const u64 *target, const struct access *access);
void report_access(const u64 *target, const struct access *access);

/* routes.c */
u64 peek(const u64 *word);
int overwrite(u64 *word, u64 value, const char *route);

/* nmi.c */
bool await_change(const unsigned int *counter, unsigned int old);

/* scratch.c */
#define TEXT_PAGES	5

/* A page of our own, mapped and written to, and the PTE that maps it. */
struct scratch {
	void *address;
	pte_t *pte;
	pmd_t *pmd;		/* for a user page; the next PMD entry is empty */
	unsigned long region;	/* for a user page, the mapping that holds it */
};

extern u8 scratch_text[TEXT_PAGES * PAGE_SIZE];

int get_scratch(struct scratch *scratch, bool is_user);
void put_scratch(struct scratch *scratch);
pte_t *kernel_pte(const void *address);
void *direct_alias(const void *address);
void change_pte(pte_t *pte, u64 value);

void clear_text(void);
void emit_return(u8 *code, u32 value);
u32 call_code(const u8 *code);
long send_request(enum bulkhead_request what, union bulkhead_args args);
long request_on_text(enum bulkhead_request what);
void flush_here(void *unused);
void flush_everywhere(void);
long seal_text(bool is_for_jit);
void release_text(void);

/* Like bulkhead_request(), but returns only the error, and the log blames send_request(). */
#define request(what, ...)	send_request(what, (union bulkhead_args){ __VA_ARGS__ })

/* registers.c */
#define CR(number)	(-1 - (number))		/* any other number is an MSR's */
u64 read_register(int number);

/* jump.S, which asks for a ping by clearing %edi. */
static_assert(BULKHEAD_PING == 0);
void selftest_jump(unsigned long target, u64 rax, u64 rdx, u64 rcx, unsigned long flags);
void selftest_park(void);
void selftest_read_msr(void);
void selftest_detour(void);
extern unsigned long selftest_detour_end;
extern u32 selftest_detour_pkrs;

/* jumps.c */
unsigned long forge_root(void);
void jumps_exit(void);

/* hooks.c */
void hooks_exit(void);

#endif /* _BULKHEAD_SELFTEST_H */
