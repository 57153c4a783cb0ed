// SPDX-License-Identifier: GPL-2.0-only
/* The checker's report, the monitor's status and every process's, with no fork in between. */
#include "stress.h"

#include <glob.h>
#include <sched.h>

static char text[1 << 20];

static size_t append(size_t length, const char *path)
{
	/* A kernel thread may have ended since it was listed. */
	int file = open(path, O_RDONLY);
	ssize_t size = file < 0 ? 0 : read(file, text + length, sizeof(text) - length);

	close(file);
	return size > 0 ? length + size : length;
}

void census(unsigned int unused, const char *also_unused)
{
	cpu_set_t cpus, one;
	glob_t processes;
	size_t length;

	/* Our own tables must not grow while we count. */
	memset(text, 1, sizeof(text));
	expect(!glob("/proc/[0-9]*/status", 0, NULL, &processes));

	/* An idle CPU keeps the root of the last process that it ran, even a dead one. */
	must(sched_getaffinity(0, sizeof(cpus), &cpus));
	for (int cpu = 0; cpu < CPU_COUNT(&cpus); cpu++) {
		CPU_ZERO(&one);
		CPU_SET(cpu, &one);
		must(sched_setaffinity(0, sizeof(one), &one));
	}

	/* The checker goes first, since its own memory may take a table. */
	length = append(0, "/sys/kernel/bulkhead/check");
	length = append(length, "/sys/kernel/bulkhead/status");
	for (size_t i = 0; i < processes.gl_pathc; i++)
		length = append(length, processes.gl_pathv[i]);
	expect(write(STDOUT_FILENO, text, length) == length);
}
