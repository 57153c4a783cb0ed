// SPDX-License-Identifier: GPL-2.0-only
/* "crowd COUNT" has that many threads at once, each with a uid of its own. */
#include "guards.h"

#define TICK_MICROSECONDS	50000
#define STEADY_TICKS		6
#define MOST_TICKS		600

static pthread_barrier_t barrier;

static void *hold_uid(void *uid)
{
	/* The C library's would change every thread. */
	must(syscall(SYS_setresuid, uid, uid, uid));
	pthread_barrier_wait(&barrier);
	pthread_barrier_wait(&barrier);
	return (void *)(long)getuid();
}

/* The kernel may start workers meanwhile, and each has credentials. */
static long beyond_tasks(void)
{
	return status("\nsealed-credentials:") - number_after("/", "/proc/loadavg");
}

/* Credentials are freed after a grace period. */
static long once_steady(long most)
{
	long last = beyond_tasks(), now;

	for (int tick = 0, steady = 0; tick < MOST_TICKS && steady < STEADY_TICKS; tick++) {
		usleep(TICK_MICROSECONDS);
		now = beyond_tasks();
		steady = now == last && now <= most ? steady + 1 : 0;
		last = now;
	}
	return last;
}

void crowd(char **arguments)
{
	long count = atol(arguments[0]), before = once_steady(count), right = 0;
	pthread_t *threads = calloc(count, sizeof(*threads));
	void *uid;

	printf("beyond-tasks-before: %ld\n", before);
	pthread_barrier_init(&barrier, NULL, count + 1);
	for (long i = 0; i < count; i++)
		threads[i] = start_thread(hold_uid, (void *)(USER + i));
	pthread_barrier_wait(&barrier);
	/* Tasks first, since one that starts in between only adds credentials. */
	printf("tasks-at-peak: %ld\n", number_after("/", "/proc/loadavg"));
	printf("sealed-at-peak: %ld\n", status("\nsealed-credentials:"));
	pthread_barrier_wait(&barrier);

	for (long i = 0; i < count; i++) {
		pthread_join(threads[i], &uid);
		right += (long)uid == USER + i;
	}
	printf("kept-their-uid: %ld\n", right);
	printf("beyond-tasks-after: %ld\n", once_steady(before));
}
