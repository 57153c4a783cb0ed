// SPDX-License-Identifier: GPL-2.0-only
/*
 * Threads change their mappings at random, and hold each page to a model. They
 * share one address space, so a fork in one write-protects the pages of the others.
 */
#include "stress.h"

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>

#define THREADS	3
#define PAGES	640	/* more than one table */
#define STEPS	24
#define MARK	64	/* the bytes of a page that are used */
#define RW	(PROT_READ | PROT_WRITE)

struct area {
	char *base;
	unsigned int tags[PAGES];
	unsigned int seed;
};

static __thread sigjmp_buf *recovery;

static void recover(int number)
{
	if (recovery)
		siglongjmp(*recovery, 1);
	signal(number, SIG_DFL);
}

static bool faults(volatile char *byte, bool is_store)
{
	sigjmp_buf here;

	if (sigsetjmp(here, true)) {
		recovery = NULL;
		return true;
	}
	*(sigjmp_buf *volatile *)&recovery = &here;
	if (is_store)
		*byte = *byte;
	else
		(void)*byte;
	*(sigjmp_buf *volatile *)&recovery = NULL;
	return false;
}

static void verify(struct area *area, int first, int count)
{
	for (int i = first; i < first + count; i++)
		expect(holds(area->base + i * PAGE, MARK, area->tags[i]));
}

static void store(struct area *area, int first, int count)
{
	for (int i = first; i < first + count; i++)
		fill(area->base + i * PAGE, MARK, area->tags[i] = rand_r(&area->seed));
}

static void protect(struct area *area, int first, int count)
{
	char *start = area->base + first * PAGE, *last = start + (count - 1) * PAGE;

	must(mprotect(start, count * PAGE, PROT_READ));
	expect(faults(start, true) && faults(last, true) && !faults(last, false));
	must(mprotect(start, count * PAGE, PROT_NONE));
	expect(faults(start, false) && faults(last, false));
	must(mprotect(start, count * PAGE, RW));
	expect(!faults(last, true));
}

static void discard(struct area *area, int first, int count)
{
	must(madvise(area->base + first * PAGE, count * PAGE, MADV_DONTNEED));
	memset(area->tags + first, 0, count * sizeof(*area->tags));
}

/* A store takes the advice back, whatever the kernel has done by then. */
static void free_lazily(struct area *area, int first, int count)
{
	must(madvise(area->base + first * PAGE, count * PAGE, MADV_FREE));
	store(area, first, count);
	must(madvise(area->base + first * PAGE, count * PAGE, MADV_PAGEOUT));
}

static void move(struct area *area, int first, int count)
{
	char *place = map(PAGES * PAGE, MAP_PRIVATE);

	area->base = must(mremap(area->base, PAGES * PAGE, PAGES * PAGE,
				 MREMAP_MAYMOVE | MREMAP_FIXED, place));
}

static void replace(struct area *area, int first, int count)
{
	must(munmap(area->base, PAGES * PAGE));
	area->base = map(PAGES * PAGE, MAP_PRIVATE | (first % 2 ? MAP_POPULATE : 0));
	memset(area->tags, 0, sizeof(area->tags));
	store(area, first, count);
}

static void copy_on_write(struct area *area, int first, int count)
{
	pid_t child = must(fork());

	if (!child) {
		verify(area, 0, PAGES);
		store(area, first / 2, count);
		verify(area, first / 2, count);
		_exit(0);
	}
	store(area, first, count);
	expect_success(child);
}

static void (*const steps[])(struct area *area, int first, int count) = {
	store, protect, discard, free_lazily, move, replace, copy_on_write,
};

static void *work(void *seed)
{
	struct area area = { .base = map(PAGES * PAGE, MAP_PRIVATE), .seed = (uintptr_t)seed };

	store(&area, 0, PAGES);
	for (int i = 0; i < STEPS; i++) {
		int first = rand_r(&area.seed) % PAGES;
		int count = 1 + rand_r(&area.seed) % (PAGES - first);

		steps[rand_r(&area.seed) % (sizeof(steps) / sizeof(*steps))](&area, first, count);
		verify(&area, first, count);
	}
	verify(&area, 0, PAGES);
	return NULL;
}

void memory(unsigned int seed, const char *unused)
{
	pthread_t threads[THREADS];

	signal(SIGSEGV, recover);
	for (uintptr_t i = 0; i < THREADS; i++)
		expect(!pthread_create(&threads[i], NULL, work, (void *)(seed * THREADS + i)));
	for (int i = 0; i < THREADS; i++)
		expect(!pthread_join(threads[i], NULL));
}
