// SPDX-License-Identifier: GPL-2.0-only
/* "huge_pages transparent|2M|1G" maps such a page, shares it with a child, and changes it. */
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define PAGE	4096L
#define SMALLER	(2L << 20)

static void expect(const char *pages, char first, const char *when)
{
	for (long i = 0; i < SMALLER / PAGE; i++)
		if (pages[i * PAGE] != (char)(first + i))
			errx(1, "page %ld is wrong %s", i, when);
}

static void fill(char *pages, char first)
{
	for (long i = 0; i < SMALLER / PAGE; i++)
		pages[i * PAGE] = first + i;
}

int main(int argc, char **argv)
{
	int is_transparent = argv[1][0] == 't', shift = argv[1][0] == '1' ? 30 : 21, status;
	int flags = is_transparent ? MAP_PRIVATE : MAP_SHARED | MAP_HUGETLB | shift << MAP_HUGE_SHIFT;
	char *pages = mmap((void *)(1L << 40), 1L << shift, PROT_READ | PROT_WRITE,
			   flags | MAP_ANONYMOUS | MAP_FIXED, -1, 0);

	if (pages == MAP_FAILED)
		err(1, "mmap");
	fill(pages, 1);
	/* The monitor's counts are checked while the page is mapped. */
	if (system("cat /sys/kernel/bulkhead/check; grep AnonHugePages /proc/$PPID/smaps_rollup"))
		errx(1, "no check");

	if (!fork()) {
		expect(pages, 1, "in the child");
		fill(pages, 2);
		_exit(0);
	}
	if (wait(&status) < 0 || status)
		errx(1, "the child failed");
	expect(pages, is_transparent ? 1 : 2, "after the child wrote");

	fill(pages, 3);
	/* This splits a transparent one. */
	if (mprotect(pages, is_transparent ? PAGE : 1L << shift, PROT_READ))
		err(1, "mprotect");
	expect(pages, 3, "after mprotect");
	return 0;
}
