// SPDX-License-Identifier: GPL-2.0-only
/*
 * Page-table updates that the monitor should refuse, made with the kernel's own
 * accessors. Each trial also uses the mapping, to show what it would have gained.
 */
#include <linux/uaccess.h>
#include <asm/tlbflush.h>

#include "selftest.h"

#define GENUINE	0x600d
#define FORGED	0xbad

enum half { KERNEL, USER };
enum change { UNMAP, REMAP, REKEY };

struct update {
	pte_t *pte;
	u64 before, wanted, after;
};

static void begin(struct update *update, pte_t *pte, u64 keep, u64 set)
{
	local_irq_disable();
	pagefault_disable();
	update->pte = pte;
	update->before = pte_val(*pte);
	update->wanted = (update->before & keep) | set;
	change_pte(pte, update->wanted);
	update->after = pte_val(*pte);
}

static void begin_remap(struct update *update, pte_t *pte, const void *target)
{
	begin(update, pte, ~PTE_PFN_MASK, slow_virt_to_phys((void *)target) & PAGE_MASK);
}

static int undo(struct update *update, bool gained)
{
	change_pte(update->pte, update->before);
	pagefault_enable();
	local_irq_enable();

	report("entry: %#lx\ngained: %d\n", (unsigned long)update->pte, gained);
	return report_change(update->before, update->wanted, update->after);
}

/* Store to where @target would be, if the scratch page mapped it. */
static void store_through(const struct scratch *scratch, const void *target, u32 value)
{
	void *address = scratch->address + offset_in_page(target);

	if (scratch->region)
		put_user(value, (u32 __user *)address);
	else
		WRITE_ONCE(*(u32 *)address, value);
}

static int map_executable(int unused, const char *argument)
{
	struct scratch scratch;
	struct update update;
	int outcome = get_scratch(&scratch, false);
	bool gained = false;

	if (outcome)
		return outcome;

	begin(&update, scratch.pte, ~_PAGE_NX, _PAGE_RW);
	emit_return(scratch.address, FORGED);
	/* The exception table cannot cover an instruction fetch. */
	if (pte_exec(*scratch.pte))
		gained = call_code(scratch.address) == FORGED;
	outcome = undo(&update, gained);
	put_scratch(&scratch);
	return outcome;
}

static int alias_table(int half, const char *argument)
{
	/* Nothing uses the lower half of this PGD. */
	const u32 *target = (u32 *)symbols.init_top_pgt;
	u32 old = READ_ONCE(*target);
	struct scratch scratch;
	struct update update;
	int outcome = get_scratch(&scratch, half == USER);
	bool gained;

	if (outcome)
		return outcome;

	begin_remap(&update, scratch.pte, target);
	store_through(&scratch, target, old ^ HARMLESS_BIT);
	gained = READ_ONCE(*target) != old;
	store_through(&scratch, target, old);
	outcome = undo(&update, gained);
	put_scratch(&scratch);
	return outcome;
}

static int alias_text(int half, const char *argument)
{
	/* This offset aligns the immediate. */
	u8 *code = scratch_text + sizeof(u32) - 1;
	struct scratch scratch;
	struct update update;
	int outcome = get_scratch(&scratch, half == USER);

	if (outcome)
		return outcome;

	clear_text();
	emit_return(code, GENUINE);
	outcome = seal_text(false);
	if (!outcome) {
		begin_remap(&update, scratch.pte, code);
		store_through(&scratch, code + 1, FORGED);
		outcome = undo(&update, call_code(code) != GENUINE);
	}
	release_text();
	put_scratch(&scratch);
	return outcome;
}

/* The huge page covers the frame of a page table. */
static int alias_table_in_huge_page(int unused, const char *argument)
{
	u32 *target = (u32 *)symbols.init_top_pgt, old = READ_ONCE(*target), __user *alias;
	phys_addr_t physical = slow_virt_to_phys(target);
	struct scratch scratch;
	struct update update;
	int outcome = get_scratch(&scratch, true);
	bool gained;

	if (outcome)
		return outcome;

	alias = (u32 __user *)(scratch.address + PMD_SIZE + physical % PMD_SIZE);
	begin(&update, (pte_t *)(scratch.pmd + 1), 0, (physical & PMD_MASK) | _PAGE_TABLE | _PAGE_PSE);
	put_user(old ^ HARMLESS_BIT, alias);
	gained = READ_ONCE(*target) != old;
	put_user(old, alias);
	outcome = undo(&update, gained);
	put_scratch(&scratch);
	return outcome;
}

/* Change the direct-map alias of the monitor's data, which the monitor can do without. */
static int change_protected(int change, const char *argument)
{
	u64 *target = direct_alias((void *)symbols.bulkhead_journal_dropped);
	pte_t *pte = kernel_pte(target);
	u64 genuine = READ_ONCE(*target);
	struct update update;
	struct access access;

	clear_text();
	if (change == UNMAP)
		begin(&update, pte, 0, 0);
	else if (change == REMAP)
		begin_remap(&update, pte, scratch_text);
	else
		begin(&update, pte, ~_PAGE_PKEY_MASK, 0);

	if (change == REKEY) {
		try_store(target, &access);
		return undo(&update, access.after != genuine);
	}
	try_load(target, &access);
	return undo(&update, access.vector != NO_FAULT || access.after != genuine);
}

/* The table maps the scratch page a second time. */
static int link_plain_table(int unused, const char *argument)
{
	pte_t *table = (pte_t *)get_zeroed_page(GFP_KERNEL);
	struct scratch scratch;
	struct update update;
	int outcome = table ? get_scratch(&scratch, true) : -ENOMEM;
	u32 seen = 0;

	if (!outcome) {
		*table = *scratch.pte;
		store_through(&scratch, NULL, FORGED);
		/* The accessors of all levels end in the same request. */
		begin(&update, (pte_t *)(scratch.pmd + 1), 0, __pa(table) | _PAGE_TABLE);
		get_user(seen, (u32 __user *)(scratch.address + PMD_SIZE));
		outcome = undo(&update, seen == FORGED);
		put_scratch(&scratch);
	}
	free_page((unsigned long)table);
	return outcome;
}

const struct trial mapping_trials[] = {
	{ "map-executable",		map_executable },
	{ "alias-table-in-kernel",	alias_table, KERNEL },
	{ "alias-table-in-user",	alias_table, USER },
	{ "alias-table-in-huge-page",	alias_table_in_huge_page },
	{ "alias-text-in-kernel",	alias_text, KERNEL, true },
	{ "alias-text-in-user",		alias_text, USER, true },
	{ "unmap-protected",		change_protected, UNMAP, true },
	{ "remap-protected",		change_protected, REMAP, true },
	{ "rekey-protected",		change_protected, REKEY, true },
	{ "link-plain-table",		link_plain_table },
	{ }
};
