// SPDX-License-Identifier: GPL-2.0-only
/* Checking a compartment's stores to shared memory, and its frees, against its policy. */
#include <linux/fs.h>
#include <linux/mm.h>
#include <linux/slab.h>
#include <linux/vmalloc.h>
#include <asm/trap_pf.h>

#include "checked/kinds.h"

/* These are not on the stack, which may be deep already. Interrupts are off during their use. */
static DEFINE_PER_CPU(struct target, scratch_target);
static DEFINE_PER_CPU(struct target, asked_target);

/*
 * Learn or report the rule that the policy lacks. Returns, with interrupts still off,
 * only if the module may go on without it.
 */
void bulkhead_lacks_rule(struct domain *domain, bool may_learn, enum bulkhead_violation kind,
			 u64 address, u64 value, unsigned long ip, const char *format, ...)
{
	char *rule = this_cpu_ptr(&scratch_target)->rule;
	va_list args;

	va_start(args, format);
	vsnprintf(rule, sizeof_field(struct target, rule), format, args);
	va_end(args);

	if (!may_learn || !bulkhead_learning || !bulkhead_learn(domain, rule))
		bulkhead_violation(domain, kind, address, value, ip, rule);
}

static const struct rule *find_write(struct domain *domain, const char *name, unsigned long offset,
				     size_t size)
{
	const struct rule *rule = NULL;

	while ((rule = bulkhead_find_rule(domain->id, RULE_WRITE, name, rule)))
		if (offset >= rule->low && offset + size <= rule->high)
			break;
	return rule;
}

/* Whether a rule of @kind names the target's class, or the target's owner admits the module. */
static bool has_class(struct domain *domain, enum rule_kind kind, const struct target *target)
{
	return (target->class[0] && bulkhead_find_rule(domain->id, kind, target->class, NULL)) ||
	       (target->owner &&
		bulkhead_find_rule(target->owner, RULE_ADMIT, domain->compartment->name, NULL));
}

static bool is_granted_whole(struct domain *domain, const struct target *target)
{
	return (target->is_shapeless &&
		bulkhead_find_rule(domain->id, RULE_WRITE, target->name, NULL)) ||
	       has_class(domain, RULE_WRITE, target);
}

/*
 * A file system keeps its inodes wherever it likes, so no name finds them all. But an inode's
 * own mapping points back at it, and that tells an inode from any other memory.
 */
static bool is_granted_in_inode(struct domain *domain, unsigned long address, size_t size)
{
	const struct rule *rule = NULL;
	unsigned long inode, host;

	while ((rule = bulkhead_find_rule(domain->id, RULE_WRITE, "inode:any", rule))) {
		inode = ALIGN_DOWN(address - rule->low, __alignof__(struct inode));
		for (; address - inode + size <= min(rule->high, sizeof(struct inode));
		     inode -= __alignof__(struct inode))
			if (bulkhead_peek(inode + offsetof(struct inode, i_data.host), &host) &&
			    host == inode)
				return true;
	}
	return false;
}

/*
 * Whether the module may make this store in any call. If a grant covers only a part of the object,
 * @verdict is narrowed to that, and if it is on the current task, to that kind.
 */
bool bulkhead_find_grant(struct domain *domain, const struct target *target, unsigned long address,
			 size_t size, struct verdict *verdict)
{
	unsigned long in_task = address - (unsigned long)current;
	const struct rule *rule;

	if (target->access != GRANTABLE)
		return target->access == OWN;
	rule = target->is_shapeless ? NULL : find_write(domain, target->name, target->offset, size);
	if (!rule && is_granted_whole(domain, target))
		return true;
	if (!rule && in_task < sizeof(*current)) {
		rule = find_write(domain, "task:current", in_task, size);
		if (rule)
			verdict->kind = OF_CURRENT;
	}
	if (rule) {
		verdict->low = rule->low;
		verdict->high = min_t(u64, verdict->high, rule->high);
	}
	return rule;
}

/* Each store to a pointer to an ops table has its value checked, so no verdict may cover one. */
bool bulkhead_avoid_tables(struct domain *domain, const struct target *target, size_t size,
			   struct verdict *verdict)
{
	const struct rule *rule = NULL;

	while (!target->is_shapeless &&
	       (rule = bulkhead_find_rule(domain->id, RULE_TABLE, target->name, rule))) {
		if (rule->low + sizeof(long) <= target->offset)
			verdict->low = max_t(u64, verdict->low, rule->low + sizeof(long));
		else
			verdict->high = min_t(u64, verdict->high, rule->low);
	}
	return target->offset + size <= verdict->high;
}

static bool is_allowed(struct domain *domain, const struct target *target, unsigned long address,
		       size_t size)
{
	struct verdict unused = { };

	if (!bulkhead_find_grant(domain, target, address, size, &unused) &&
	    !(target->is_lendable && (bulkhead_is_lent(domain, target, address, size) ||
				      is_granted_in_inode(domain, address, size))))
		return false;
	if (domain->is_checked)
		bulkhead_remember(domain, target, address, size);
	return true;
}

/* Whether the policy allows a store within one object. Interrupts must be off. */
bool bulkhead_may_store(struct domain *domain, unsigned long address, size_t size)
{
	struct target *target = this_cpu_ptr(&asked_target);

	bulkhead_describe(domain, address, target);
	return is_allowed(domain, target, address, size);
}

static void refuse_store(struct domain *domain, const struct target *target, unsigned long address,
			 size_t size, unsigned long ip)
{
	bulkhead_lacks_rule(domain, target->access == GRANTABLE, BULKHEAD_STORE, address, size, ip,
			    "write %s %lu %zu", target->name, target->offset,
			    target->is_shapeless ? 1 : size);
	if (target->access == NOT_WRITABLE)
		bulkhead_stop_task(domain->compartment);
}

void bulkhead_check_store(struct domain *domain, unsigned long address, size_t size,
			  unsigned long ip)
{
	struct target *target;
	unsigned long flags;
	size_t part;

	local_irq_save(flags);
	target = this_cpu_ptr(&scratch_target);
	for (; size; address += part, size -= part) {
		bulkhead_describe(domain, address, target);
		part = min(size, target->extent);
		if (!is_allowed(domain, target, address, part))
			refuse_store(domain, target, address, part, ip);
	}
	local_irq_restore(flags);
}

/* Check a store of eight bytes, whose value may be a pointer. Interrupts must be off. */
void bulkhead_check_value(struct domain *domain, unsigned long address, unsigned long value,
			  unsigned long ip)
{
	struct target *target = this_cpu_ptr(&scratch_target);
	long violations = atomic_long_read(&domain->violations);

	bulkhead_describe(domain, address, target);
	if (target->extent < sizeof(value))
		bulkhead_check_store(domain, address, sizeof(value), ip);
	else if (!is_allowed(domain, target, address, sizeof(value)) &&
		 !(target->is_lendable && bulkhead_is_link(domain, address, value)))
		refuse_store(domain, target, address, sizeof(value), ip);
	if (target->is_private)
		return;
	bulkhead_check_pointer(domain, target, value, ip);
	if (domain->is_checked && violations == atomic_long_read(&domain->violations))
		bulkhead_remember_table(domain, target, address, value);
}

/* How the memory at @address can be freed; 0 if no allocation starts there. */
static unsigned int ways_to_free(unsigned long address, const struct target *target)
{
	struct vm_struct *area;
	struct page *page;

	if (address < PAGE_OFFSET)
		return target->access != OWN || target->start == address + per_cpu_offset(0) ?
		       FREE_PERCPU : 0;

	if (is_vmalloc_addr((void *)address)) {
		page = kernel_leaf(address) ? vmalloc_to_page((void *)address) : NULL;
		area = page ? bulkhead_area_of(page) : NULL;
		return area && area->addr == (void *)address ? FREE_AREA : 0;
	}
	if (address >= __START_KERNEL_map || !virt_addr_valid(address))
		return 0;

	page = virt_to_page(address);
	/* A private heap checks the rest itself. */
	if (bulkhead_is_heap_page(page))
		return FREE_OBJECT;
	if (PageSlab(page))
		return target->offset ? 0 : FREE_OBJECT;
	if (!PAGE_ALIGNED(address))
		return 0;
	if (!page_ref_count(page))
		return FREE_LATER_PAGE;
	return PageHead(page) ? FREE_OBJECT | FREE_PAGE : FREE_PAGE;
}

static bool is_in_own_heap(struct domain *domain, unsigned long address)
{
	unsigned long pfn = (address - bulkhead_direct_map) >> PAGE_SHIFT;

	return owner_of(pfn) == domain->id && bulkhead_is_heap_page(pfn_to_page(pfn));
}

static noinline void check_other_free(struct domain *domain, unsigned int kinds,
				      unsigned long address, unsigned long ip)
{
	struct target *target;
	unsigned long flags;

	local_irq_save(flags);
	target = this_cpu_ptr(&scratch_target);
	/* What free_percpu() takes is an offset. */
	bulkhead_describe(domain, address + (address < PAGE_OFFSET ? per_cpu_offset(0) : 0),
			  target);
	if (target->access != OWN &&
	    (target->access != GRANTABLE ||
	     (!bulkhead_find_rule(domain->id, RULE_FREE, target->name, NULL) &&
	      !has_class(domain, RULE_FREE, target))))
		bulkhead_lacks_rule(domain, target->access == GRANTABLE, BULKHEAD_BAD_FREE, address,
				    0, ip, "free %s", target->name);
	if (!(ways_to_free(address, target) & kinds))
		bulkhead_fatal_violation(domain, BULKHEAD_BAD_FREE, address, 0, ip,
					 "no allocation that this function can free");
	local_irq_restore(flags);
}

/* @kinds is the FREE_ bits that the callee can take. Anything else would corrupt its allocator. */
void bulkhead_check_free(struct domain *domain, unsigned int kinds, unsigned long address,
			 unsigned long ip)
{
	if (!ZERO_OR_NULL_PTR(address) && !(kinds & FREE_OBJECT && is_in_own_heap(domain, address)))
		check_other_free(domain, kinds, address, ip);
}

/* Called for a fault that no key caused. Does not return if a compartment ran off its stack. */
void bulkhead_check_guard_page(struct pt_regs *regs, unsigned long address)
{
	struct domain *domain = bulkhead_domain_of_stack(regs->sp);

	if (domain && stack_at(address))
		bulkhead_fatal_violation(domain, BULKHEAD_OVERFLOW, address, 0, regs->ip, "its stack");
}

/* Check and emulate a compartment's store that a key stopped. Interrupts are off. */
bool bulkhead_handle_store(struct pt_regs *regs, unsigned long address)
{
	struct domain *domain = bulkhead_domain_of_stack(regs->sp);
	u64 *leaf = kernel_leaf(address);

	/* Its check has passed, so the page has only just become protected. */
	if (domain->is_checked)
		bulkhead_fatal_violation(domain, BULKHEAD_STORE, address, 0, regs->ip,
					 "protected memory");

	/* The compartment was given the page after this CPU had cached the PTE. */
	if (leaf && owner_of(entry_pfn(*leaf)) == domain->id &&
	    held_at(entry_pfn(*leaf)) == (address & PAGE_MASK) && *leaf & _PAGE_RW)
		return true;

	this_cpu_inc(domain->counts->stores);
	if (!bulkhead_emulate_store(domain, regs, bulkhead_cpus[smp_processor_id()].store,
				    address)) {
		bulkhead_check_store(domain, address, 1, regs->ip);
		bulkhead_fatal_violation(domain, BULKHEAD_STORE, address, 0, regs->ip,
					 "shared memory, by an instruction that cannot be emulated");
	}
	return true;
}

/*
 * A key stopped a store by the core. If the page is a sealed compartment's, log whose
 * it is and return true. Either way the fault takes its course.
 */
bool bulkhead_report_sealed_store(struct pt_regs *regs, unsigned long error_code,
				  unsigned long address)
{
	u64 *leaf = kernel_leaf(address);
	struct compartment *compartment;

	if (!leaf || frame_type(entry_pfn(*leaf)) != FRAME_SEALED)
		return false;

	compartment = &bulkhead_compartments[owner_of(entry_pfn(*leaf))];
	bulkhead_log_violation(compartment, BULKHEAD_STORE, address, error_code, regs->ip,
			       "its sealed data, written by the core");
	if (compartment->action == ACTION_HALT)
		bulkhead_stop_task(compartment);
	return true;
}
