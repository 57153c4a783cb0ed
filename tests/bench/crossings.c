// SPDX-License-Identifier: GPL-2.0-only
/*
 * "crossings ROUNDS NAME..." prints a line for each round of those operations: its name,
 * how often it was done, and the TSC ticks, monitor entries and gate calls of them all.
 * Under QEMU's -icount a tick is an instruction.
 */
#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/wait.h>
#include <unistd.h>
#include <x86intrin.h>

#define PAGE	4096L
#define ENTRIES	512
#define TABLE	(ENTRIES * PAGE)	/* what one page table maps */
#define GIB	(ENTRIES * TABLE)
#define BIG	(64 * 256)		/* pages */
#define FAR	100			/* pages */

/* With one table above all of its page tables, whatever the address of the rest. */
#define AREA	((char *)(64 * GIB))

/* The default of LMbench's lat_syscall, and one with three times as many parts. */
#define PATH		"/usr/include/sys/types.h"
#define DEEP_PATH	"/usr/include/sys/a/b/c/d/e/f/g/h/types.h"

static int to_child[2], to_parent[2], zeros;
static const char *path;

static long must(long result, const char *what)
{
	if (result == -1)
		err(1, "%s", what);
	return result;
}

static char *map(void *place, size_t size, int flags)
{
	return (char *)must((long)mmap(place, size, PROT_READ | PROT_WRITE,
				       flags | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0), "mmap");
}

static void touch(volatile char *start, int count, long step)
{
	for (long i = 0; i < count; i++)
		start[i * step] = 1;
}

static void peek(volatile char *start, int count, long step)
{
	for (long i = 0; i < count; i++)
		start[i * step];
}

static void reap(void)
{
	int status;

	if (must(wait(&status), "wait") && status)
		errx(1, "the child failed");
}

static void nothing(int count)
{
}

static void system_calls(int count)
{
	while (count--)
		syscall(SYS_getppid);
}

static void make_first_table(int count)
{
	touch(AREA, 1, 0);
}

static void page_faults(int count)
{
	touch(AREA + PAGE, count, PAGE);
}

static void table_faults(int count)
{
	touch(AREA + TABLE, count, TABLE);
}

static void zero_faults(int count)
{
	peek(AREA + TABLE, count, TABLE);
}

static void read_pages(int count)
{
	peek(AREA, 1 + count, PAGE);
}

/* Each in 512 GiB of its own, which has no table of any level. */
static char *far_page(int index)
{
	return (char *)((index + 1) * ENTRIES * GIB);
}

static void map_far_pages(int count)
{
	while (count--)
		map(far_page(count), PAGE, MAP_PRIVATE | MAP_FIXED);
}

static void far_faults(int count)
{
	touch(far_page(0), count, ENTRIES * GIB);
}

static void forks(int count)
{
	while (count--) {
		if (!must(fork(), "fork"))
			_exit(0);
		reap();
	}
}

static void write_protect(int count)
{
	touch(AREA, 1 + count, PAGE);
	forks(1);
}

static void grow(int count)
{
	touch(AREA, BIG, PAGE);
}

static void execs(int count)
{
	while (count--) {
		if (!must(fork(), "fork"))
			must(execl("/bin/crossings", "crossings", NULL), "exec");
		reap();
	}
}

static void mappings(int count)
{
	while (count--) {
		touch(map(AREA + PAGE, PAGE, MAP_PRIVATE | MAP_FIXED), 1, 0);
		must(munmap(AREA + PAGE, PAGE), "munmap");
	}
}

static void switches(int count)
{
	char byte = 0;

	for (; count > 0; count -= 2)
		if (write(to_child[1], &byte, 1) != 1 || read(to_parent[0], &byte, 1) != 1)
			err(1, "pipe");
}

static void start_echo(int count)
{
	char byte;

	must(pipe(to_child), "pipe");
	must(pipe(to_parent), "pipe");
	if (!must(fork(), "fork")) {
		close(to_child[1]);
		while (read(to_child[0], &byte, 1) == 1 && write(to_parent[1], &byte, 1) == 1)
			;
		_exit(0);
	}
	switches(2);
}

static void make_file(const char *name)
{
	char directory[sizeof(DEEP_PATH)] = "";

	for (int i = 0; name[i]; directory[i] = name[i], i++)
		if (name[i] == '/' && i)
			mkdir(directory, 0755);
	close(must(creat(name, 0644), name));
	path = name;
}

static void make_path(int count)
{
	make_file(PATH);
}

static void make_deep_path(int count)
{
	make_file(DEEP_PATH);
}

static void stats(int count)
{
	struct stat about;

	while (count--)
		must(stat(path, &about), "stat");
}

static void opens(int count)
{
	while (count--)
		close(must(open(path, O_RDONLY), "open"));
}

static void accesses(int count)
{
	while (count--)
		must(access(path, R_OK), "access");
}

/* Nothing is mounted on /dev yet. */
static void open_zeros(int count)
{
	if (zeros)
		return;
	must(mknod("/zero", S_IFCHR | 0444, makedev(1, 5)), "mknod");
	zeros = must(open("/zero", O_RDONLY), "open");
}

static void reads(int count)
{
	char byte;

	while (count--)
		must(read(zeros, &byte, 1), "read");
}

static void setuids(int count)
{
	while (count--)
		must(setuid(0), "setuid");
}

static const struct operation {
	const char *name;
	void (*prepare)(int count), (*loop)(int count);
	int count;
} operations[] = {
	{ "nothing",		nothing,		nothing,	1 },
	{ "system call",	nothing,		system_calls,	10000 },
	{ "page fault",		make_first_table,	page_faults,	ENTRIES - 1 },
	{ "table fault",	make_first_table,	table_faults,	ENTRIES - 1 },
	{ "far fault",		map_far_pages,		far_faults,	FAR },
	{ "zero fault",		make_first_table,	zero_faults,	ENTRIES - 1 },
	{ "copy fault",		read_pages,		page_faults,	ENTRIES - 1 },
	{ "write fault",	write_protect,		page_faults,	ENTRIES - 1 },
	{ "big fork",		grow,			forks,		1 },
	{ "fork",		nothing,		forks,		20 },
	{ "exec",		nothing,		execs,		20 },
	{ "mapping",		make_first_table,	mappings,	500 },
	{ "switch",		start_echo,		switches,	2000 },
	{ "stat",		make_path,		stats,		2000 },
	{ "open",		make_path,		opens,		2000 },
	{ "read",		open_zeros,		reads,		2000 },
	{ "deep stat",		make_deep_path,		stats,		2000 },
	{ "deep open",		make_deep_path,		opens,		2000 },
	{ "access",		make_path,		accesses,	500 },
	{ "setuid",		nothing,		setuids,	500 },
};

/* Shared, so that a fork does not make the next reading fault. */
static struct readings {
	char before[PAGE], after[PAGE];
} *readings;

static void read_status(int file, char *text)
{
	text[file < 0 ? 0 : must(pread(file, text, PAGE - 1, 0), "read")] = 0;
}

static long sum(const char *text, const char *prefix)
{
	long total = 0;

	while ((text = strstr(text, prefix)))
		total += atol(text = strchr(text, ' '));
	return total;
}

static long growth(const char *prefix)
{
	return sum(readings->after, prefix) - sum(readings->before, prefix);
}

static void measure(const struct operation *operation, int status)
{
	unsigned long long ticks;

	map(AREA, GIB, MAP_PRIVATE | MAP_FIXED);
	operation->prepare(operation->count);
	/* A process that has gone has its credentials unbound a grace period later. */
	usleep(200000);

	read_status(status, readings->before);
	ticks = __rdtsc();
	operation->loop(operation->count);
	ticks = __rdtsc() - ticks;
	read_status(status, readings->after);

	printf("%s\t%d\t%llu\t%ld\t%ld\n", operation->name, operation->count, ticks,
	       growth("\nmonitor-entries"), growth("\ngate-"));
	must(munmap(AREA, far_page(FAR) - AREA), "munmap");
	if (operation->prepare == start_echo) {
		close(to_child[1]);
		reap();
	}
}

static const struct operation *find(const char *name)
{
	for (size_t i = 0; i < sizeof(operations) / sizeof(*operations); i++)
		if (!strcmp(operations[i].name, name))
			return &operations[i];
	errx(2, "no operation %s", name);
}

int main(int argc, char **argv)
{
	int status;

	if (argc < 2)
		return 0;	/* the child of execs() */

	/* Small pages are the hard case. */
	must(prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0), "prctl");
	/* A kernel without the monitor has no such file. */
	status = open("/sys/kernel/bulkhead/status", O_RDONLY);
	readings = (void *)map(NULL, sizeof(*readings), MAP_SHARED | MAP_POPULATE);
	for (int i = 2; i < argc; i++)
		for (int round = atoi(argv[1]); round > 0; round--)
			measure(find(argv[i]), status);
	return 0;
}
