/* SPDX-License-Identifier: GPL-2.0-only */
/* Where the rest of arch/x86 calls into arch/x86/bulkhead. */
#ifndef _ASM_X86_BULKHEAD_H
#define _ASM_X86_BULKHEAD_H

#include <linux/bug.h>
#include <linux/types.h>
#include <asm/trap_pf.h>

struct pt_regs;
struct stack_info;
struct task_struct;
struct thread_struct;
struct unwind_state;

#ifdef CONFIG_BULKHEAD

extern bool bulkhead_locked;

/* Whether the monitor is on. It is never turned off again. */
static __always_inline bool bulkhead_active(void)
{
	return READ_ONCE(bulkhead_locked);
}

/* Whether the monitor is on, or will be when the kernel has booted. */
bool bulkhead_wanted(void);
bool bulkhead_wants_fixed_roots(void);
void bulkhead_reserve_memory(void);
bool bulkhead_kernel_fault(struct pt_regs *regs, unsigned long error_code,
			   unsigned long address);

bool bulkhead_is_sealed(const void *text);
int bulkhead_site_size(const void *site);
u8 bulkhead_site_jcc(const void *site);
const void *bulkhead_clean_branch(const void *site, const void *code, int size);
void bulkhead_begin_patch(void *site, const u8 *text, int size);
void bulkhead_finish_patches(void);

int bulkhead_clean_code(void *image, u8 *code, size_t size);
int bulkhead_write_code(void *image, u8 *code, size_t size);
int bulkhead_wipe_code(void *image, size_t size);

bool bulkhead_fetch_user_access(unsigned long ip, u8 *code);
void bulkhead_load_tls(struct thread_struct *thread, unsigned int cpu);
void bulkhead_parked_nmi(void);

void bulkhead_double_fault(struct pt_regs *regs);
bool bulkhead_in_private_stack(unsigned long *stack, struct task_struct *task,
			       struct stack_info *info);
bool bulkhead_unwind_gate(struct unwind_state *state);
void bulkhead_follow_unwinder(struct unwind_state *state, unsigned long **stack,
			      struct stack_info *info);

#else

#define bulkhead_load_tls load_TLS

static inline bool bulkhead_active(void) { return false; }
static inline bool bulkhead_wanted(void) { return false; }
static inline bool bulkhead_wants_fixed_roots(void) { return false; }
static inline void bulkhead_reserve_memory(void) { }

static inline bool bulkhead_kernel_fault(struct pt_regs *regs, unsigned long error_code,
					 unsigned long address)
{
	/* Only the monitor puts keys on kernel pages. */
	WARN_ON_ONCE(error_code & X86_PF_PK);
	return false;
}

static inline bool bulkhead_is_sealed(const void *text) { return false; }
static inline int bulkhead_site_size(const void *site) { return 0; }
static inline u8 bulkhead_site_jcc(const void *site) { return 0; }

static inline const void *bulkhead_clean_branch(const void *site, const void *code, int size)
{
	return code;
}

static inline void bulkhead_begin_patch(void *site, const u8 *text, int size) { }
static inline void bulkhead_finish_patches(void) { }
static inline int bulkhead_clean_code(void *image, u8 *code, size_t size) { return 0; }
static inline int bulkhead_write_code(void *image, u8 *code, size_t size) { return 0; }
static inline int bulkhead_wipe_code(void *image, size_t size) { return 0; }
static inline bool bulkhead_fetch_user_access(unsigned long ip, u8 *code) { return false; }
static inline void bulkhead_parked_nmi(void) { }
static inline void bulkhead_double_fault(struct pt_regs *regs) { }

static inline bool bulkhead_in_private_stack(unsigned long *stack, struct task_struct *task,
					     struct stack_info *info)
{
	return false;
}

static inline bool bulkhead_unwind_gate(struct unwind_state *state) { return false; }

static inline void bulkhead_follow_unwinder(struct unwind_state *state, unsigned long **stack,
					    struct stack_info *info)
{
}

#endif

#endif /* _ASM_X86_BULKHEAD_H */
