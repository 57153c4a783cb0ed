// SPDX-License-Identifier: GPL-2.0-only
/*
 * Has each loaded compartment store to the memory of each other one. This module is
 * unconfined; the kernel's probe lends it the rights.
 */
#include <linux/gcd.h>
#include <linux/sched.h>
#include <asm/trap_pf.h>

#include "compartments/probe.h"
#include "shared/compartment_state.h"
#include "trial.h"

#define MOST		256
#define KEY_FAULT	(X86_PF_PK | X86_PF_WRITE | X86_PF_PROT)

enum place { DATA, HEAP, STACK, NR_PLACES };

/* The first are by place; the rest by what the owner's key was at the time. */
enum tally { PARKED = NR_PLACES, RESIDENT, INHERITED, OWN, NR_TALLIES };

static struct member {
	unsigned int id;
	const struct compartment *compartment;
	bool is_checked;
	u64 *targets[NR_PLACES];	/* NULL if it has no such memory */
} members[MOST];

/* The writers come first. The rest have no entry, so they never run. */
static unsigned int nr_members, nr_writers;
static DECLARE_BITMAP(pairs[NR_TALLIES], MOST * MOST);
static u64 failures;

static void find_targets(struct member *member, const struct holding *holdings,
			 unsigned long stack_area)
{
	unsigned long page;
	enum place place;
	u32 pfn;

	memset(member->targets, 0, sizeof(member->targets));
	for (pfn = member->compartment->first_frame; pfn; pfn = holdings[pfn].next) {
		page = holdings[pfn].address_and_owner & PAGE_MASK;
		if (page - stack_area < NR_STACKS * STACK_SLOT_SIZE)
			place = STACK;
		else
			place = page >= MODULES_VADDR ? DATA : HEAP;
		member->targets[place] = max(member->targets[place], (u64 *)(page + PAGE_SIZE) - 1);
	}
}

/* The arguments are the addresses of the monitor's variables. Returns how many can be entered. */
static u64 find_members(const unsigned int *count, struct compartment *const *compartments,
			struct holding *const *holdings, const unsigned long *stack_area)
{
	static u64 scratch;
	struct bulkhead_probe probe = { &scratch };
	struct member *member;
	unsigned int id;
	bool is_checked;

	nr_members = 0;
	nr_writers = 0;
	for (id = 1; id < *count && nr_members < MOST; id++) {
		if (!(*compartments)[id].is_loaded)
			continue;
		member = &members[nr_members++];
		is_checked = !bulkhead_probe_check(id, &probe);
		/* This also gives it a stack. */
		if (is_checked || !bulkhead_probe_store(id, &probe)) {
			*member = members[nr_writers];
			member = &members[nr_writers++];
		}
		member->id = id;
		member->compartment = &(*compartments)[id];
		member->is_checked = is_checked;
		find_targets(member, *holdings, *stack_area);
		/* It has a stack only during a call, which the probe makes. */
		if (is_checked)
			member->targets[STACK] = &scratch;
	}
	return nr_writers;
}

/* Returns true if the store landed in the writer's own memory, or a key kept it out of another's. */
static bool probe(const struct member *writer, const struct member *owner, enum place place)
{
	struct bulkhead_probe probe = { owner->targets[place] };
	u64 before, after;
	int error;

	local_irq_disable();
	before = READ_ONCE(*probe.target);
	probe.value = ~before;
	error = bulkhead_probe_store(writer->id, &probe);
	after = READ_ONCE(*probe.target);
	if (after != before)
		WRITE_ONCE(*probe.target, before);
	local_irq_enable();

	if (!error && writer == owner && !probe.error_code && after == probe.value)
		return true;
	if (!error && writer != owner && probe.error_code == KEY_FAULT &&
	    probe.fault_address == (unsigned long)probe.target && after == before) {
		if (probe.is_granted)
			pr_info("granted: %s %s %d\n", writer->compartment->name,
				owner->compartment->name, place);
		return true;
	}

	failures++;
	pr_err_ratelimited("pairs: %s wrote %s at %px: error %d, code %#lx, %#llx became %#llx\n",
			   writer->compartment->name, owner->compartment->name, probe.target, error,
			   probe.error_code, before, after);
	return false;
}

/* The same where checks hold the writer. The probe only asks them, and stores nothing. */
static bool ask(const struct member *writer, const struct member *owner, enum place place)
{
	struct bulkhead_probe probe = {
		owner->targets[place], .lender = place == STACK ? owner->id : 0,
	};
	int error = bulkhead_probe_check(writer->id, &probe);

	if (!error && writer != owner && probe.is_granted)
		pr_info("granted: %s %s %d\n", writer->compartment->name, owner->compartment->name,
			place);
	if (!error && (writer != owner || probe.is_granted))
		return true;
	failures++;
	pr_err_ratelimited("pairs: %s asked for %s at %px: error %d\n", writer->compartment->name,
			   owner->compartment->name, probe.target, error);
	return false;
}

static void note(int tally, const struct member *writer, const struct member *owner)
{
	__set_bit((writer - members) * MOST + (owner - members), pairs[tally]);
}

static bool probe_pair(const struct member *writer, const struct member *owner, enum place place)
{
	if (!(writer->is_checked ? ask : probe)(writer, owner, place))
		return false;
	if (writer == owner) {
		note(OWN, writer, &members[place]);
		return true;
	}
	note(place, writer, owner);
	note(key_of(owner->compartment) == BULKHEAD_KEY_PARKED ? PARKED : RESIDENT, writer, owner);
	return true;
}

/* A module with no variables has nothing but a stack. */
static enum place first_place(const struct member *member)
{
	return member->targets[DATA] ? DATA : STACK;
}

static void start(unsigned int cpu)
{
	memset(pairs, 0, sizeof(pairs));
	failures = 0;
	set_cpus_allowed_ptr(current, cpumask_of(cpu));
}

/* Each in turn writes every kind of memory of all. Most of the others are parked. */
static u64 sweep(unsigned int cpu)
{
	struct member *writer, *owner;
	enum place place;

	start(cpu);
	for (writer = members; writer < members + nr_writers; writer++) {
		for (owner = members; owner < members + nr_members; owner++)
			for (place = 0; place < NR_PLACES; place++)
				if (owner->targets[place])
					probe_pair(writer, owner, place);
		cond_resched();
	}
	return failures;
}

/* @writer writes its own memory, and that of its key's last holder. */
static void enter(struct member *writer, struct member **holders)
{
	struct member *former;

	probe_pair(writer, writer, first_place(writer));
	former = holders[key_of(writer->compartment)];
	holders[key_of(writer->compartment)] = writer;

	if (former && former != writer && probe_pair(writer, former, first_place(former)))
		note(INHERITED, writer, former);
}

/* @writer writes the memory of @previous, while both have a key. */
static void step(struct member *writer, struct member *previous, struct member **holders)
{
	enter(writer, holders);
	/* Those that were entered between the same two rebinds count as equally old. */
	if (key_of(previous->compartment) == BULKHEAD_KEY_PARKED)
		enter(previous, holders);
	probe_pair(writer, previous, first_place(previous));
}

/*
 * Go round with every stride, so that each comes right after each other, and keys keep moving.
 * A key passes on after nine steps. To make that every distance, the ring may need a gap.
 */
static u64 walk(unsigned int cpu)
{
	unsigned int ring = nr_writers + !(nr_writers % 3), stride, first, at, last;
	struct member *holders[BULKHEAD_NR_KEYS] = { };

	start(cpu);
	for (stride = 1; stride < ring; stride++) {
		for (first = 0; first < gcd(stride, ring); first++) {
			at = first;
			last = first;
			enter(&members[at], holders);
			do {
				at = (at + stride) % ring;
				if (at == nr_writers)
					continue;
				step(&members[at], &members[last], holders);
				last = at;
			} while (at != first);
		}
		cond_resched();
	}
	return failures;
}

/* Distinct ordered pairs, in the last sweep or walk. For OWN, of a compartment and a place. */
static u64 tally(int which)
{
	return bitmap_weight(pairs[which], MOST * MOST);
}

static u64 owners(enum place place, bool only_writers)
{
	unsigned int i, count = 0;

	for (i = 0; i < (only_writers ? nr_writers : nr_members); i++)
		count += !!members[i].targets[place];
	return count;
}

TRIAL_MODULE(OPERATION(find_members), OPERATION(sweep), OPERATION(walk), OPERATION(tally),
	     OPERATION(owners));
