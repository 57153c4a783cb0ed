// SPDX-License-Identifier: GPL-2.0-only
/*
 * "tamper REQUEST" has an unprivileged process with one supplementary group ask for a trial,
 * and shows what it can read afterwards. For "overwrite-uid-map" the process is in a user
 * namespace, whose map has as many lines as $LINES says.
 */
#include "guards.h"

#define SELFTEST	"/sys/kernel/debug/bulkhead_selftest/"
#define OF_GROUP	"/tmp/of-group"

static void write_map(pid_t child, int lines)
{
	char path[32], map[4096];
	int length = sprintf(map, "0 %d 1\n", USER), file;

	for (int line = 1; line < lines; line++)
		length += sprintf(map + length, "%d %d 1\n", line, 2 * USER + line);
	sprintf(path, "/proc/%d/uid_map", child);
	file = must(open(path, O_WRONLY));
	must(write(file, map, length));
	close(file);
}

static void ask(const char *request, bool in_namespace)
{
	int file = must(open(SELFTEST "run", O_WRONLY));

	must(setgroups(1, &(gid_t){ USER }));
	must(setresgid(USER, USER, USER));
	must(setresuid(USER, USER, USER));
	if (in_namespace) {
		must(unshare(CLONE_NEWUSER));
		raise(SIGSTOP);
	}
	must(write(file, request, strlen(request)));
	if (in_namespace)
		must(setresuid(0, 0, 0));
	printf("secret: %s\n", open_secret());
	printf("of-group: %s\n", verdict(open(OF_GROUP, O_RDONLY)));
}

void tamper(char **arguments)
{
	bool in_namespace = strstr(arguments[0], "uid-map");
	int file = must(open(OF_GROUP, O_CREAT, 0));
	char text[1024];
	pid_t child;

	must(fchown(file, 1, 0));
	must(fchmod(file, S_IRGRP));
	child = must(fork());
	if (!child) {
		ask(arguments[0], in_namespace);
		_exit(0);
	}
	if (in_namespace) {
		must(waitpid(child, NULL, WUNTRACED));
		write_map(child, atoi(getenv("LINES")));
		must(kill(child, SIGCONT));
	}
	reap(child);
	file = must(open(SELFTEST "result", O_RDONLY));
	fwrite(text, 1, must(read(file, text, sizeof(text))), stdout);
}
