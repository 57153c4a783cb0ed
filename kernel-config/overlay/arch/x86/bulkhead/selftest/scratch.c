// SPDX-License-Identifier: GPL-2.0-only
/* Mappings and text of our own, so that a trial that succeeds harms nothing. */
#include <linux/mman.h>
#include <linux/sched.h>
#include <linux/smp.h>
#include <linux/uaccess.h>
#include <linux/vmalloc.h>
#include <asm/text-patching.h>
#include <asm/tlbflush.h>
#include <asm/unaligned.h>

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

/* With interrupts off. The caller puts the entry back before another CPU can use it. */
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

noinline long request(enum bulkhead_request what, const void *address, u64 b, u64 c)
{
	return bulkhead_call(what, (u64)address, b, c, _THIS_IP_).error;
}

long freeze_text(void)
{
	return request(BULKHEAD_FREEZE, scratch_text, TEXT_PAGES, 0);
}

void flush_here(void *unused)
{
	request(BULKHEAD_FLUSH, NULL, 0, 0);
}

void flush_everywhere(void)
{
	on_each_cpu(flush_here, NULL, true);
}

long seal_text(void)
{
	long error = freeze_text();

	flush_everywhere();
	return error ?: request(BULKHEAD_SEAL, scratch_text, TEXT_PAGES, 0);
}

/* From any state that a trial can leave it in. */
void release_text(void)
{
	if (pte_write(*kernel_pte(scratch_text)))
		return;
	if (pte_exec(*kernel_pte(scratch_text)))
		WARN_ON(freeze_text());
	flush_everywhere();
	WARN_ON(request(BULKHEAD_RELEASE, scratch_text, TEXT_PAGES, 0));
	flush_everywhere();
}
