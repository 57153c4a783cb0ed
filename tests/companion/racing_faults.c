// SPDX-License-Identifier: GPL-2.0-only
/*
 * "racing_faults ROUNDS": threads touch neighbouring pages where there are no page tables,
 * and so race to link them.
 */
#define _GNU_SOURCE
#include <err.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>

#define PAGE	4096L
#define THREADS	4
#define PLACES	300
#define START	(1L << 40)
#define SIZE	(PLACES / 3 * (1L << 39))

static pthread_barrier_t barrier;
static long wanted, rounds;

/* In turn, a place lacks three levels of tables, two, and one. */
static volatile long *word(int place, long thread)
{
	static const long offsets[] = { 0, 1L << 30, 1L << 21 };

	return (long *)(START + place / 3 * (1L << 39) + offsets[place % 3] + thread * PAGE);
}

/* The rest only read, and so get the zero page. */
static long value(int place, long thread)
{
	return (place + thread) % 4 ? rounds << 32 | place << 8 | thread : 0;
}

static void start_round(void)
{
	if (munmap((void *)START, SIZE) ||
	    mmap((void *)START, SIZE, PROT_READ | PROT_WRITE,
		 MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0) == MAP_FAILED)
		err(1, "mmap");
	rounds++;
}

static void *race(void *argument)
{
	long thread = (long)argument;

	do {
		if (pthread_barrier_wait(&barrier))
			start_round();
		pthread_barrier_wait(&barrier);

		for (int place = 0; place < PLACES; place++) {
			if (value(place, thread))
				*word(place, thread) = value(place, thread);
			else
				*word(place, thread);
		}
		pthread_barrier_wait(&barrier);

		for (int place = 0; place < PLACES; place++)
			if (*word(place, thread) != value(place, thread))
				errx(1, "round %ld lost a store", rounds);
	} while (rounds < wanted);
	return NULL;
}

int main(int argc, char **argv)
{
	pthread_t threads[THREADS];

	wanted = atol(argv[1]);
	pthread_barrier_init(&barrier, NULL, THREADS);
	for (long i = 0; i < THREADS; i++)
		if (pthread_create(&threads[i], NULL, race, (void *)i))
			errx(1, "no thread");
	for (int i = 0; i < THREADS; i++)
		pthread_join(threads[i], NULL);
	return 0;
}
