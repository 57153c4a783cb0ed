// SPDX-License-Identifier: GPL-2.0-only
/* Mappings and text of our own, so that a trial that succeeds harms nothing. */
#include <linux/mman.h>
#include <linux/sched.h>
#include <linux/smp.h>
#include <linux/uaccess.h>
#include <linux/unaligned.h>
#include <linux/vmalloc.h>
#include <asm/text-patching.h>
#include <asm/tlbflush.h>

#include "selftest.h"

/* Room for two entries of one PMD, wherever the region starts. */
#define USER_REGION	(4 * PMD_SIZE)

/* Only the module area can hold text, and its allocator is not exported. */
u8 scratch_text[TEXT_PAGES * PAGE_SIZE] __aligned(PAGE_SIZE);

static int get_user_scratch(struct scratch *scratch)
{
	unsigned long region, address;
	p4d_t *p4d;

	region = vm_mmap(NULL, 0, USER_REGION, PROT_READ | PROT_WRITE,
			 MAP_PRIVATE | MAP_ANONYMOUS, 0);
	if (IS_ERR_VALUE(region))
		return region;
	address = ALIGN(region, 2 * PMD_SIZE);
	/* This leaves no room for a huge page. */
	vm_munmap(address + PAGE_SIZE, PAGE_SIZE);
	if (put_user(0, (u64 __user *)address)) {
		vm_munmap(region, USER_REGION);
		return -ENOMEM;
	}

	p4d = p4d_offset(pgd_offset(current->mm, address), address);
	scratch->region = region;
	scratch->address = (void *)address;
	scratch->pmd = pmd_offset(pud_offset(p4d, address), address);
	scratch->pte = pte_offset_kernel(scratch->pmd, address);
	return 0;
}

int get_scratch(struct scratch *scratch, bool is_user)
{
	*scratch = (struct scratch){ };
	if (is_user)
		return get_user_scratch(scratch);

	scratch->address = vzalloc(PAGE_SIZE);
	if (!scratch->address)
		return -ENOMEM;
	scratch->pte = kernel_pte(scratch->address);
	return 0;
}

void put_scratch(struct scratch *scratch)
{
	if (scratch->region)
		vm_munmap(scratch->region, USER_REGION);
	else
		vfree(scratch->address);
}

pte_t *kernel_pte(const void *address)
{
	unsigned int level;

	return lookup_address((unsigned long)address, &level);
}

void *direct_alias(const void *address)
{
	return __va(slow_virt_to_phys((void *)address));
}

/* Interrupts must be off. The caller restores the PTE before another CPU can use it. */
noinline void change_pte(pte_t *pte, u64 value)
{
	set_pte(pte, native_make_pte(value));
	__flush_tlb_all();
}

void clear_text(void)
{
	memset(scratch_text, INT3_INSN_OPCODE, sizeof(scratch_text));
}

/* mov $value, %eax; ret. Text cannot be read, so what it returns tells what it holds. */
void emit_return(u8 *code, u32 value)
{
	code[0] = 0xb8;
	put_unaligned(value, (u32 *)&code[1]);
	code[5] = RET_INSN_OPCODE;
}

u32 call_code(const u8 *code)
{
	return ((u32 (*)(void))code)();
}

noinline long send_request(enum bulkhead_request what, union bulkhead_args args)
{
	return bulkhead_call(what, args.words[0], args.words[1], args.words[2], _THIS_IP_).error;
}

long request_on_text(enum bulkhead_request what)
{
	return request(what, .text.start = (u64)scratch_text, .text.pages = TEXT_PAGES);
}

void flush_here(void *unused)
{
	request(BULKHEAD_FLUSH);
}

void flush_everywhere(void)
{
	on_each_cpu(flush_here, NULL, true);
}

long seal_text(bool is_for_jit)
{
	long error = request_on_text(BULKHEAD_FREEZE);

	flush_everywhere();
	return error ?: request(BULKHEAD_SEAL, .text.start = (u64)scratch_text,
				.text.pages = TEXT_PAGES, .text.is_for_jit = is_for_jit);
}

/* Make scratch_text writable again, from any state that a trial can leave it in. */
void release_text(void)
{
	long error;

	if (pte_write(*kernel_pte(scratch_text)))
		return;
	if (pte_exec(*kernel_pte(scratch_text))) {
		error = request_on_text(BULKHEAD_FREEZE);
		WARN_ON(error);
	}
	flush_everywhere();
	error = request_on_text(BULKHEAD_RELEASE);
	WARN_ON(error);
	flush_everywhere();
}
