// SPDX-License-Identifier: GPL-2.0-only
/* A 32-bit program. Its threads each find their own TLS, whichever ran last on the CPU. */
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <time.h>

#define THREADS	4

static __thread volatile long own;

static void *take_turns(void *number)
{
	struct timespec now;

	own = (long)number;
	for (int turn = 0; turn < 200; turn++)
		if (sched_yield() || clock_gettime(CLOCK_MONOTONIC, &now) || own != (long)number)
			return NULL;
	return number;
}

int main(void)
{
	pthread_t threads[THREADS];
	void *result;

	for (long i = 0; i < THREADS; i++)
		pthread_create(&threads[i], NULL, take_turns, (void *)(i + 1));
	printf("%zu bits:", 8 * sizeof(long));
	for (long i = 0; i < THREADS; i++) {
		pthread_join(threads[i], &result);
		printf(" %ld", (long)result);
	}
	return !puts("");
}
