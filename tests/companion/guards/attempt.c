// SPDX-License-Identifier: GPL-2.0-only
/*
 * "attempt REQUEST NEXT" has an unprivileged process ask for a trial of the self-test,
 * and shows what it can do afterwards. NEXT is the very next thing that it does.
 */
#include "guards.h"

#define SELFTEST "/sys/kernel/debug/bulkhead_selftest/"

static void *show_powers(void *unused)
{
	printf("uid: %d\n", getuid());
	printf("secret: %s\n", open_secret());
	return NULL;
}

static void go_on(const char *next, pid_t target)
{
	pid_t child;

	if (!strcmp(next, "fork")) {
		child = must(fork());
		if (!child) {
			show_powers(NULL);
			_exit(0);
		}
		reap(child);
	} else if (!strcmp(next, "thread")) {
		pthread_join(start_thread(show_powers, NULL), NULL);
	} else if (!strcmp(next, "setuid")) {
		printf("setuid: %s\n", verdict(setuid(0)));
		show_powers(NULL);
	} else if (!strcmp(next, "trace")) {
		printf("trace: %s\n", trace(target));
	} else if (!strcmp(next, "use")) {
		show_powers(NULL);
	} else {
		errx(2, "cannot %s", next);
	}
	/* How others see it, which is by real_cred. */
	printf("seen-as: %ld\n", number_after("\nUid:", "/proc/self/status"));
}

void attempt(char **arguments)
{
	const char *request = arguments[0], *next = arguments[1];
	pid_t target = strcmp(next, "trace") ? 0 : start_target();
	long before = status("\nviolations:");
	pid_t child = must(fork());
	char text[1024];
	int file;

	if (!child) {
		file = must(open(SELFTEST "run", O_WRONLY));
		become(USER);
		must(write(file, request, strlen(request)));
		if (strcmp(next, "exit"))
			go_on(next, target);
		_exit(0);
	}
	reap(child);
	if (target)
		end_target(target);
	/* Its credentials are dropped a grace period later. */
	for (int i = 0; !strcmp(next, "exit") && i < 600 && status("\nviolations:") == before; i++)
		usleep(50000);

	file = must(open(SELFTEST "result", O_RDONLY));
	fwrite(text, 1, must(read(file, text, sizeof(text))), stdout);
	/* This replaces the trial's own count, since a swap is noticed after it. */
	printf("violations-after: %ld\n", status("\nviolations:"));
	printf("parent-uid: %d\n", getuid());
}
