// SPDX-License-Identifier: GPL-2.0-only
/*
 * Handing out page tables. The pool has its key from the start, so a new table
 * costs no TLB shootdown. The monitor gives a user table its type when it is first
 * taken, and it is reused as that until tables of another type run short. A kernel
 * table gets its type when it is linked.
 */
#include <linux/memcontrol.h>
#include <linux/mm.h>
#include <linux/oom.h>
#include <linux/sched/signal.h>
#include <asm/bulkhead_iommu.h>
#include <asm/pgalloc.h>

#include "../compartments/compartments.h"

/* Spare tables that only the kernel may take. */
#define KERNEL_RESERVE	64
/* How long a killed process may take to free its tables, and an allocation waits for them. */
#define PATIENCE	(10 * HZ)

unsigned long bulkhead_pool_size, bulkhead_pool_used;

static unsigned long pool_start __ro_after_init;
static unsigned long never_used, nr_spares;	/* nr_spares includes never_used */
static unsigned long nr_freed;
static struct list_head free_tables[FRAME_DMA_ROOT + 1];
static DEFINE_RAW_SPINLOCK(pool_lock);

void __init bulkhead_init_pool(unsigned long first_pfn, unsigned long pages)
{
	unsigned long i;

	pool_start = first_pfn;
	bulkhead_pool_size = pages;
	never_used = pages;
	nr_spares = pages;
	for (i = 0; i < pages; i++)
		bulkhead_frames[first_pfn + i] = FRAME_SPARE;
	for (i = 0; i < ARRAY_SIZE(free_tables); i++)
		INIT_LIST_HEAD(&free_tables[i]);
}

static struct page *take_free(int type)
{
	struct page *page = list_first_entry_or_null(&free_tables[type], struct page, lru);

	if (page)
		list_del(&page->lru);
	return page;
}

static struct task_struct *largest_user(unsigned long *most)
{
	struct task_struct *process, *thread, *largest = NULL;
	unsigned long tables;

	for_each_process(process) {
		if (process->flags & PF_KTHREAD || is_global_init(process) ||
		    process->signal->oom_score_adj == OOM_SCORE_ADJ_MIN)
			continue;
		thread = find_lock_task_mm(process);
		if (!thread)
			continue;
		tables = mm_pgtables_bytes(thread->mm) / PAGE_SIZE;
		task_unlock(thread);
		if (tables > *most) {
			*most = tables;
			largest = process;
		}
	}
	return largest;
}

/* The OOM killer cannot see this shortage, and a page fault would retry for ever. */
static void kill_largest_user(void)
{
	static unsigned long deadline, awaited;
	static DEFINE_MUTEX(lock);
	struct task_struct *victim;
	unsigned long tables = 0;

	guard(mutex)(&lock);
	/* The last victim may still be freeing its tables, with no mm left to tell by. */
	if (READ_ONCE(nr_freed) < awaited && time_before(jiffies, deadline))
		return;

	guard(rcu)();
	victim = largest_user(&tables);
	if (!victim || fatal_signal_pending(victim))
		return;
	awaited = READ_ONCE(nr_freed) + tables;
	deadline = jiffies + PATIENCE;
	pr_err("%s[%d]: killed: all %lu page tables are in use; raise bulkhead.tables=\n",
	       victim->comm, task_pid_nr(victim), bulkhead_pool_size);
	do_send_sig_info(SIGKILL, SEND_SIG_PRIV, victim, PIDTYPE_TGID);
}

/* Turn every free user table below the PGD into a spare one, which can take any level. */
static void recycle(void)
{
	unsigned long count = 0;
	LIST_HEAD(tables);
	struct page *page;
	int type;

	mutex_lock(&bulkhead_flush_mutex);
	raw_spin_lock_irq(&pool_lock);
	for (type = FRAME_USER_PUD; type <= FRAME_USER_PTE; type++)
		list_splice_init(&free_tables[type], &tables);
	raw_spin_unlock_irq(&pool_lock);

	list_for_each_entry(page, &tables, lru) {
		bulkhead_request(BULKHEAD_RETIRE, .table.address = (u64)page_address(page));
		cond_resched();
	}
	bulkhead_flush_all();
	list_for_each_entry(page, &tables, lru) {
		bulkhead_request(BULKHEAD_RECYCLE, .table.address = (u64)page_address(page));
		count++;
		cond_resched();
	}

	raw_spin_lock_irq(&pool_lock);
	list_splice(&tables, &free_tables[FRAME_SPARE]);
	nr_spares += count;
	raw_spin_unlock_irq(&pool_lock);
	mutex_unlock(&bulkhead_flush_mutex);
}

/* Interrupts are off, which keeps lock-down out. */
static void prepare(struct page *page, int type)
{
	if (!bulkhead_active()) {
		clear_page(page_address(page));
		if (is_lower_user_table(type) || is_dma_table(type))
			bulkhead_frames[page_to_pfn(page)] = type;
	} else if (!is_kernel_table(type) && frame_type(page_to_pfn(page)) != type) {
		bulkhead_request(BULKHEAD_MAKE_TABLE, .table.address = (u64)page_address(page),
				 .table.type = type);
	}
}

static struct page *take_table(int type)
{
	unsigned long flags;
	struct page *page;

	raw_spin_lock_irqsave(&pool_lock, flags);
	page = take_free(type);
	if (!page && nr_spares > (is_kernel_table(type) || is_dma_table(type) ? 0 : KERNEL_RESERVE)) {
		page = take_free(FRAME_SPARE) ?: pfn_to_page(pool_start + --never_used);
		nr_spares--;
	}
	if (page) {
		bulkhead_pool_used++;
		init_page_count(page);
		/* The last user may have left a pointer to its lock. */
		set_page_private(page, 0);
		prepare(page, type);
	}
	raw_spin_unlock_irqrestore(&pool_lock, flags);
	return page;
}

/* Like the page allocator, wait for a victim to die rather than fail a bystander. */
static struct page *wait_for_table(int type)
{
	unsigned long deadline = jiffies + PATIENCE;
	struct page *page;

	do {
		if (bulkhead_active())
			recycle();
		page = take_table(type);
		if (page)
			return page;
		kill_largest_user();
		schedule_timeout_killable(HZ / 50);
	} while (!fatal_signal_pending(current) && time_before(jiffies, deadline));
	return NULL;
}

static void recycle_later(struct work_struct *work)
{
	recycle();
}

static DECLARE_WORK(recycle_work, recycle_later);

struct page *bulkhead_take_table(int type, bool may_sleep)
{
	if (!may_sleep && bulkhead_active() && READ_ONCE(nr_spares) < KERNEL_RESERVE)
		schedule_work(&recycle_work);
	return take_table(type) ?: may_sleep ? wait_for_table(type) : NULL;
}

/* This may sleep, as the stock allocators do. */
static struct page *alloc_table(int type)
{
	struct page *page;

	if (!bulkhead_pool_size)
		return alloc_page(is_kernel_table(type) ? GFP_PGTABLE_KERNEL : GFP_PGTABLE_USER);

	page = bulkhead_take_table(type, true);
	if (page && !is_kernel_table(type) && memcg_kmem_charge_page(page, GFP_PGTABLE_USER, 0)) {
		__free_page(page);
		return NULL;
	}
	return page;
}

static bool is_in_pool(struct page *page)
{
	return page_to_pfn(page) - pool_start < bulkhead_pool_size;
}

/* This is four times as quick as memchr_inv(), and a small process has a dozen tables. */
static bool is_empty(const u64 *table, unsigned int count)
{
	const u64 *word;
	u64 bits = 0;

	for (word = table; word < table + count; word += 16)
		bits |= word[0] | word[1] | word[2] | word[3] | word[4] | word[5] | word[6] |
			word[7] | word[8] | word[9] | word[10] | word[11] | word[12] | word[13] |
			word[14] | word[15];
	return !bits;
}

/* The driver frees a page table with its entries still in it. */
static void empty_dma_table(u64 *table, int type)
{
	unsigned int i;

	if (!bulkhead_active())
		clear_page(table);
	else if (!has_wide_entries(type))
		for (i = 0; i < PTRS_PER_PTE; i++)
			bulkhead_clear_dma_pte(&table[i]);
}

/* The next user gets the table as it is, so it has to be empty. */
static void free_table(struct page *page)
{
	int type = frame_type(page_to_pfn(page));
	unsigned int i, count = type == FRAME_PGD ? PTRS_PER_PGD / 2 : PTRS_PER_PTE;
	u64 *table = page_address(page);
	bool has_entries = is_table(type) && !is_empty(table, count);
	unsigned long flags;

	if (WARN_ON_ONCE(has_entries))
		for (i = 0; i < count; i++)
			bulkhead_write_entry(&table[i], 0);
	if (IS_ENABLED(CONFIG_INTEL_IOMMU) && is_dma_table(type))
		empty_dma_table(table, type);
	memcg_kmem_uncharge_page(page, 0);

	raw_spin_lock_irqsave(&pool_lock, flags);
	list_add(&page->lru, &free_tables[type]);
	if (type == FRAME_SPARE)
		nr_spares++;
	bulkhead_pool_used--;
	nr_freed++;
	raw_spin_unlock_irqrestore(&pool_lock, flags);
}

/* Whether any of these pages has a key, and so cannot go straight to the page allocator. */
bool bulkhead_keeps_page(struct page *page, unsigned int order)
{
	unsigned long i;

	for (i = 0; bulkhead_holdings && i < 1UL << order; i++)
		if (owner_of(page_to_pfn(page) + i))
			return true;
	return is_in_pool(page);
}

void bulkhead_take_back(struct page *page, unsigned int order)
{
	if (is_in_pool(page))
		free_table(page);
	else
		bulkhead_quarantine(page, order);
}

static void *table_address(struct page *page)
{
	return page ? page_address(page) : NULL;
}

pte_t *pte_alloc_one_kernel(struct mm_struct *mm)
{
	return table_address(alloc_table(FRAME_KERNEL_PTE));
}

static int leave_empty(pte_t *ptep, unsigned long address, void *unused)
{
	return 0;
}

/* Make the kernel's tables for a range, so that any context can map pages there later. */
int bulkhead_make_kernel_tables(unsigned long start, size_t size)
{
	return apply_to_page_range(&init_mm, start, size, leave_empty, NULL);
}

pgtable_t bulkhead_alloc_user_ptes(void)
{
	struct page *page = alloc_table(FRAME_USER_PTE);

	if (page && !pagetable_pte_ctor(page_ptdesc(page))) {
		__free_page(page);
		return NULL;
	}
	return page;
}

pmd_t *pmd_alloc_one(struct mm_struct *mm, unsigned long addr)
{
	struct page *page = alloc_table(mm == &init_mm ? FRAME_KERNEL_PMD : FRAME_USER_PMD);

	if (page && !pagetable_pmd_ctor(page_ptdesc(page))) {
		__free_page(page);
		return NULL;
	}
	return table_address(page);
}

pud_t *pud_alloc_one(struct mm_struct *mm, unsigned long addr)
{
	struct page *page = alloc_table(mm == &init_mm ? FRAME_KERNEL_PUD : FRAME_USER_PUD);

	if (page)
		pagetable_pud_ctor(page_ptdesc(page));
	return table_address(page);
}

pgd_t *bulkhead_alloc_pgd(void)
{
	return table_address(alloc_table(FRAME_PGD));
}

/* Give @pgd its kernel half. The caller holds pgd_lock, which keeps lock-down out. */
void bulkhead_init_pgd(pgd_t *pgd)
{
	if (!bulkhead_active())
		clone_pgd_range(pgd + KERNEL_PGD_BOUNDARY, swapper_pg_dir + KERNEL_PGD_BOUNDARY,
				KERNEL_PGD_PTRS);
	else if (frame_type(PHYS_PFN(__pa(pgd))) != FRAME_PGD)
		bulkhead_request(BULKHEAD_MAKE_TABLE, .table.address = (u64)pgd,
				 .table.type = FRAME_PGD);
}
