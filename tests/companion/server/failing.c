// SPDX-License-Identifier: GPL-2.0-only
/* Makes each allocation of a few system calls fail in turn, and prints how many there were. */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

/* With a real uid of its own, this overrides the task's credentials. It must not be root's. */
static void ask_access(void)
{
	if (!access("/tmp/secret", R_OK))
		errx(1, "access() had root's rights");
}

static void change_ids(void)
{
	if (!setresgid(5, 6, 7) && getegid() != 6)
		errx(1, "setresgid() changed nothing");
}

static void make_process(void)
{
	pid_t child = fork();

	if (!child)
		_exit(0);
	waitpid(child, NULL, 0);
}

static void *nothing(void *unused)
{
	return NULL;
}

static void make_thread(void)
{
	pthread_t thread;

	if (!pthread_create(&thread, NULL, nothing, NULL))
		pthread_join(thread, NULL);
}

static void sweep(const char *name, void (*operation)(void), int setting)
{
	char text[16] = "0";
	int nth;

	for (nth = 1; text[0] == '0'; nth++) {
		if (pwrite(setting, text, sprintf(text, "%d", nth), 0) < 0)
			err(1, "fail-nth");
		operation();
		if (pread(setting, text, sizeof(text), 0) < 0 || pwrite(setting, "0", 1, 0) < 0)
			err(1, "fail-nth");
	}
	printf("%s %d\n", name, nth - 2);
}

int main(void)
{
	int setting = open("/proc/thread-self/fail-nth", O_RDWR);

	close(creat("/tmp/secret", 0600));
	if (setresuid(1000, 0, 0))
		err(1, "setresuid");
	sweep("access", ask_access, setting);
	sweep("setresgid", change_ids, setting);
	sweep("fork", make_process, setting);
	sweep("thread", make_thread, setting);
	return 0;
}
