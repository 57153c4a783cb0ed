// SPDX-License-Identifier: GPL-2.0-only
/* "guards COMMAND ARGUMENT...", as root. It prints what it sees as "name: value" lines. */
#include "guards.h"

const char *verdict(long result)
{
	return result < 0 ? strerrorname_np(errno) : "ok";
}

const char *open_secret(void)
{
	int file = open(SECRET, O_RDONLY);

	return verdict(file < 0 ? file : close(file));
}

void become(uid_t user)
{
	must(setgroups(0, NULL));
	must(setresgid(user, user, user));
	must(setresuid(user, user, user));
	/* Or root would own its files in /proc, and nobody else could trace it. */
	must(prctl(PR_SET_DUMPABLE, 1));
}

void reap(pid_t child)
{
	int result;

	must(waitpid(child, &result, 0));
	if (result)
		errx(1, "a child ended with %#x", result);
}

pthread_t start_thread(void *(*function)(void *), void *argument)
{
	pthread_attr_t attributes;
	pthread_t thread;

	pthread_attr_init(&attributes);
	pthread_attr_setstacksize(&attributes, 64 << 10);
	pthread_attr_setguardsize(&attributes, 0);
	errno = pthread_create(&thread, &attributes, function, argument);
	if (errno)
		err(1, "pthread_create");
	return thread;
}

long number_after(const char *label, const char *path)
{
	int file = must(open(path, O_RDONLY));
	char text[4096], *place;

	text[must(read(file, text, sizeof(text) - 1))] = 0;
	close(file);
	place = strstr(text, label);
	if (!place)
		errx(1, "%s has no %s", path, label);
	return atol(place + strlen(label));
}

long status(const char *label)
{
	return number_after(label, "/sys/kernel/bulkhead/status");
}

static const struct {
	const char *name;
	void (*run)(char **arguments);
	int arguments;
} commands[] = {
	{ "attempt",	attempt,	2 },
	{ "audit",	audit,		2 },
	{ "crowd",	crowd,		1 },
	{ "identity",	identity,	1 },
	{ "ordinary",	ordinary,	0 },
	{ "tamper",	tamper,		1 },
	{ "yama",	yama,		0 },
};

int main(int argc, char **argv)
{
	/* A fork must find nothing buffered. */
	setlinebuf(stdout);
	for (size_t i = 0; i < sizeof(commands) / sizeof(*commands); i++) {
		if (argc == 2 + commands[i].arguments && !strcmp(argv[1], commands[i].name)) {
			commands[i].run(argv + 2);
			return 0;
		}
	}
	errx(2, "no such command");
}
