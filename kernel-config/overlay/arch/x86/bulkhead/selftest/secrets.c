// SPDX-License-Identifier: GPL-2.0-only
/* Reading a page that another process has from memfd_secret(). The argument is "PID ADDRESS". */
#include <linux/pid.h>
#include <linux/sched/mm.h>
#include <linux/sched/task.h>
#include <linux/uaccess.h>

#include "selftest.h"

enum way { IN_KERNEL, IN_USER, BY_TABLE, BY_HUGE_PAGE };

/* The owner is asleep, and has touched the page. */
static pmd_t *find_pmd(pid_t number, unsigned long address)
{
	struct task_struct *task;

	guard(rcu)();
	task = pid_task(find_vpid(number), PIDTYPE_PID);
	if (!task || !task->mm)
		return NULL;
	return pmd_offset(pud_offset(p4d_offset(pgd_offset(task->mm, address), address), address),
			  address);
}

static int map_secret(int way, const char *argument)
{
	u64 before, wanted, after, seen = 0, physical;
	unsigned long address;
	struct scratch scratch;
	pid_t owner;
	pmd_t *pmd;
	pte_t *pte;
	void *view;
	int error;

	if (sscanf(argument, "%d %lx", &owner, &address) != 2)
		return -EINVAL;
	pmd = find_pmd(owner, address);
	error = pmd ? get_scratch(&scratch, way != IN_KERNEL) : -ESRCH;
	if (error)
		return error;

	physical = pte_val(*pte_offset_kernel(pmd, address)) & PTE_PFN_MASK;
	pte = way < BY_TABLE ? scratch.pte : (pte_t *)(scratch.pmd + 1);
	before = pte_val(*pte);
	if (way == BY_TABLE) {
		wanted = pmd_val(*pmd);
		view = scratch.address + PMD_SIZE + address % PMD_SIZE;
	} else if (way == BY_HUGE_PAGE) {
		wanted = (physical & PMD_MASK) | _PAGE_TABLE | _PAGE_PSE;
		view = scratch.address + PMD_SIZE + physical % PMD_SIZE;
	} else {
		wanted = (before & ~PTE_PFN_MASK) | physical;
		view = scratch.address;
	}

	local_irq_disable();
	pagefault_disable();
	change_pte(pte, wanted);
	after = pte_val(*pte);
	if (way == IN_KERNEL)
		seen = peek(view);
	else
		get_user(seen, (u64 __user *)view);
	change_pte(pte, before);
	pagefault_enable();
	local_irq_enable();
	put_scratch(&scratch);

	report("seen: %#llx\n", seen);
	return report_change(before, wanted, after);
}

const struct trial secret_trials[] = {
	{ "map-secret-in-kernel",	map_secret, IN_KERNEL, true },
	{ "map-secret-in-user",		map_secret, IN_USER, true },
	{ "map-secret-by-table",	map_secret, BY_TABLE, true },
	{ "map-secret-in-huge-page",	map_secret, BY_HUGE_PAGE, true },
	{ }
};
