// SPDX-License-Identifier: GPL-2.0-only
/* "yama" has a user trace a child and a sibling, and root try to change the scope. */
#include "guards.h"

#include <signal.h>
#include <sys/ptrace.h>

#define SCOPE "/proc/sys/kernel/yama/ptrace_scope"

pid_t start_target(void)
{
	int ready[2];
	pid_t target;
	char byte;

	must(pipe(ready));
	target = must(fork());
	if (!target) {
		if (getuid() != USER)
			become(USER);
		close(ready[1]);
		for (;;)
			pause();
	}
	close(ready[1]);
	must(read(ready[0], &byte, 1));
	close(ready[0]);
	return target;
}

const char *trace(pid_t target)
{
	return verdict(ptrace(PTRACE_SEIZE, target, NULL, NULL));
}

void end_target(pid_t target)
{
	must(kill(target, SIGKILL));
	must(waitpid(target, NULL, 0));
}

void yama(char **arguments)
{
	pid_t sibling = start_target(), tracer = must(fork()), child;

	if (!tracer) {
		become(USER);
		child = start_target();
		printf("child: %s\n", trace(child));
		printf("sibling: %s\n", trace(sibling));
		end_target(child);
		_exit(0);
	}
	reap(tracer);
	end_target(sibling);
	printf("scope: %ld\n", number_after("", SCOPE));
	printf("change: %s\n", verdict(open(SCOPE, O_WRONLY)));
}
