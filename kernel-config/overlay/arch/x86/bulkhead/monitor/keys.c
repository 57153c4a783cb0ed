// SPDX-License-Identifier: GPL-2.0-only
/*
 * Which pages a compartment owns, and which key they have.
 *
 * There are more compartments than keys. One without a key has its pages parked,
 * under a key that only the core may write. A key is pinned just while a CPU runs
 * with it, not while the module sleeps or calls out.
 *
 * When a key moves, TLBs may still have it on its former owner's pages. That is
 * harmless until a CPU opens the key, and it can only do so here. So each CPU
 * flushes on its way in, and no IPI is needed.
 *
 * A compartment may own any number of pages, so a key moves in steps. One moves at a
 * time, and any CPU that needs a key first helps that one along.
 */
#include "monitor.h"

#define PKRS_ALL_READ_ONLY	0xaaaaaaaa
#define SAME_GROUP_SCORE	BIT_ULL(62)	/* above any count of rekeyings */

struct key_move bulkhead_key_move;
u64 bulkhead_rebinds;

static struct compartment *holders[BULKHEAD_NR_KEYS];
static u64 rekeyings;

static void set_key(u64 *leaf, int key)
{
	WRITE_ONCE(*leaf, settled(with_key(*leaf, key)));
}

static void note_rekeying(void)
{
	/* Pairs with monitor_pin_key(). */
	smp_store_release(&rekeyings, rekeyings + 1);
}

/* Take the move one step further. Returns true if no key is on its way any more. */
static bool advance_move(void)
{
	struct key_move *move = &bulkhead_key_move;
	unsigned int pages = 0;

	while (move->to) {
		if (move->next_frame) {
			if (pages++ == BULKHEAD_KEY_STEP)
				return false;
			set_key(kernel_leaf(held_at(move->next_frame)),
				move->from ? BULKHEAD_KEY_PARKED : move->key);
			move->next_frame = bulkhead_holdings[move->next_frame].next;
		} else if (move->from) {
			move->from = NULL;
			move->next_frame = move->to->first_frame;
		} else {
			note_rekeying();
			WRITE_ONCE(move->to->last_entered, rekeyings);
			holders[move->key] = move->to;
			raw_atomic_set_release(&move->to->binding, move->key);
			move->to = NULL;
		}
	}
	return true;
}

/* The key for a page that the compartment gets now, and that a move would therefore miss. */
static int key_for_new_page(struct compartment *compartment)
{
	struct key_move *move = &bulkhead_key_move;

	return compartment == move->to && !move->from ? move->key : key_of(compartment);
}

/*
 * Choose a free key, or else the unpinned key that has been unused for longest.
 * Modules of one group call one another, so those of @wanting's group lose their keys
 * last. Returns 0 if every key is pinned.
 */
static int choose_key(struct compartment *wanting)
{
	u64 best_score = U64_MAX, score;
	int key, best = 0;

	for (key = BULKHEAD_FIRST_KEY; key < BULKHEAD_FIRST_SEALED; key++) {
		struct compartment *holder = holders[key];

		if (!holder)
			return key;
		score = READ_ONCE(holder->last_entered);
		if (holder->group == wanting->group)
			score |= SAME_GROUP_SCORE;
		if (arch_atomic_read(&holder->binding) == key && score < best_score) {
			best_score = score;
			best = key;
		}
	}
	return best;
}

/* If every key is pinned, no move starts. */
static void start_move(struct compartment *compartment)
{
	int key = choose_key(compartment);
	struct compartment *former = holders[key];

	if (!key)
		return;
	if (former) {
		if (arch_atomic_cmpxchg(&former->binding, key, BULKHEAD_KEY_PARKED) != key)
			return;
		bulkhead_rebinds++;
	}
	bulkhead_key_move = (struct key_move){
		former, compartment, key, (former ?: compartment)->first_frame
	};
}

static bool pin_if_bound(struct compartment *compartment)
{
	int binding = arch_atomic_read(&compartment->binding);

	do {
		if (binding == BULKHEAD_KEY_PARKED)
			return false;
	} while (!arch_atomic_try_cmpxchg(&compartment->binding, &binding,
					  binding + BINDING_ONE_CPU));
	return true;
}

/* Returns false if the compartment has no key yet. The kernel then asks again. */
bool monitor_pin_key(struct monitor_cpu *cpu, struct compartment *compartment)
{
	bool is_pinned = pin_if_bound(compartment);
	u64 seen;

	if (!is_pinned) {
		lock(&monitor_lock);
		if (!bulkhead_key_move.to && key_of(compartment) == BULKHEAD_KEY_PARKED)
			start_move(compartment);
		advance_move();
		is_pinned = pin_if_bound(compartment);
		unlock(&monitor_lock);
		if (!is_pinned)
			return false;
	}

	/* Pairs with note_rekeying(). */
	seen = smp_load_acquire(&rekeyings);
	if (cpu->rekeyed != seen) {
		monitor_flush(cpu);
		cpu->rekeyed = seen;
	}
	WRITE_ONCE(compartment->last_entered, seen);

	cpu->pkrs = (PKRS_ALL_READ_ONLY | BULKHEAD_PKRS_CORE) &
		    ~PKRS_NO_ACCESS(BULKHEAD_KEY_TRANSIT) &
		    ~(3U << 2 * key_of(compartment));
	return true;
}

void monitor_unpin_key(struct monitor_cpu *cpu, struct compartment *compartment)
{
	arch_atomic_sub(BINDING_ONE_CPU, &compartment->binding);
	cpu->pkrs = BULKHEAD_PKRS_CORE;
}

/* The core can write parked pages, so a sealed compartment keeps its key. */
bool monitor_take_sealed_key(struct compartment *compartment)
{
	int key;

	for (key = BULKHEAD_FIRST_SEALED; key < BULKHEAD_NR_KEYS; key++) {
		if (!holders[key]) {
			holders[key] = compartment;
			arch_atomic_set(&compartment->binding, key);
			return true;
		}
	}
	return false;
}

/*
 * Give @type to the plain frame that @leaf maps, and put @key on @leaf and on the
 * frame's PTE in the direct map. Fails if the frame has a third mapping.
 */
bool monitor_protect_frame(struct monitor_cpu *cpu, u64 *leaf, int type, int key)
{
	unsigned long pfn = entry_pfn(*leaf);
	u64 *alias = pfn < bulkhead_nr_frames ? monitor_direct_leaf(pfn) : NULL;

	if (!alias || owner_of(pfn) || !monitor_take_frame(cpu, pfn, leaf == alias ? 1 : 2, type))
		return false;
	set_key(leaf, key);
	set_key(alias, key);
	invalidate_page((unsigned long)frame_address(pfn));
	return true;
}

void monitor_unprotect_frame(u64 *leaf)
{
	unsigned long pfn = entry_pfn(*leaf);

	set_key(leaf, BULKHEAD_KEY_CORE);
	set_key(monitor_direct_leaf(pfn), BULKHEAD_KEY_CORE);
	monitor_give_back_frame(pfn);
}

static bool claim_page(struct monitor_cpu *cpu, u32 id, unsigned long address)
{
	struct compartment *compartment = &bulkhead_compartments[id];
	u64 *leaf = kernel_leaf(address);
	unsigned long pfn = leaf ? entry_pfn(*leaf) : 0;

	if (!pfn || pfn >= bulkhead_nr_frames || frame_type(pfn) != FRAME_PLAIN || owner_of(pfn))
		return false;
	if (compartment->is_sealed &&
	    !monitor_protect_frame(cpu, leaf, FRAME_SEALED, key_of(compartment)))
		return false;

	bulkhead_holdings[pfn].next = compartment->first_frame;
	bulkhead_holdings[pfn].previous = 0;
	WRITE_ONCE(bulkhead_holdings[pfn].address_and_owner, address | id);
	bulkhead_holdings[compartment->first_frame].previous = pfn;
	compartment->first_frame = pfn;
	compartment->pages++;

	set_key(leaf, key_for_new_page(compartment));
	invalidate_page(address);
	return true;
}

/*
 * Another CPU may fault once on a page's old key, and then try again. It cannot take a
 * fault on its stack, so claiming a stack makes every CPU flush on its way in.
 */
long monitor_claim(struct monitor_cpu *cpu, u64 id, u64 start, u64 pages)
{
	if (!loaded_compartment(id) || start % PAGE_SIZE || pages > BULKHEAD_KEY_STEP)
		return monitor_refuse(cpu, BULKHEAD_BAD_REQUEST, start, id);

	for (; pages; pages--, start += PAGE_SIZE) {
		if (!claim_page(cpu, id, start))
			return monitor_refuse(cpu, BULKHEAD_BAD_TRANSFER, start, id);
		if (stack_at(start))
			note_rekeying();
	}
	return 0;
}

static void disown_page(unsigned long pfn)
{
	struct compartment *compartment = &bulkhead_compartments[owner_of(pfn)];
	struct holding *holding = &bulkhead_holdings[pfn];

	if (frame_type(pfn) == FRAME_SEALED)
		monitor_unprotect_frame(kernel_leaf(held_at(pfn)));
	else
		set_key(kernel_leaf(held_at(pfn)), BULKHEAD_KEY_CORE);

	if (bulkhead_key_move.next_frame == pfn)
		bulkhead_key_move.next_frame = holding->next;
	if (holding->previous)
		bulkhead_holdings[holding->previous].next = holding->next;
	else
		compartment->first_frame = holding->next;
	bulkhead_holdings[holding->next].previous = holding->previous;
	WRITE_ONCE(holding->address_and_owner, 0);
	compartment->pages--;
}

/* A CPU that is in the compartment can go on writing, until the kernel has it flush. */
long monitor_disown(struct monitor_cpu *cpu, u64 pfn, u64 pages)
{
	if (pages > BULKHEAD_KEY_STEP)
		return monitor_refuse(cpu, BULKHEAD_BAD_REQUEST, pfn, pages);

	for (; pages; pages--, pfn++)
		if (owner_of(pfn))
			disown_page(pfn);
	note_rekeying();
	return 0;
}

/* Returns false if there is more to do. */
bool monitor_give_up_key(struct compartment *compartment)
{
	unsigned int pages;

	if (!advance_move())
		return false;
	for (pages = 0; compartment->first_frame && pages < BULKHEAD_KEY_STEP; pages++)
		disown_page(compartment->first_frame);
	note_rekeying();
	if (compartment->first_frame)
		return false;

	holders[key_of(compartment)] = NULL;
	arch_atomic_set(&compartment->binding, BULKHEAD_KEY_PARKED);
	return true;
}

/* This serves kzalloc(), because the core cannot write a sealed heap. */
long monitor_wipe(struct monitor_cpu *cpu, u64 address, u64 size)
{
	unsigned long pfn = direct_pfn(address);

	if (frame_type(pfn) != FRAME_SEALED || size > PAGE_SIZE - address % PAGE_SIZE ||
	    held_at(pfn) != (address & PAGE_MASK) || !(*kernel_leaf(address) & _PAGE_RW))
		return monitor_refuse(cpu, BULKHEAD_BAD_REQUEST, address, size);

	fill_bytes((void *)address, 0, size);
	return 0;
}
