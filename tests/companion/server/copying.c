// SPDX-License-Identifier: GPL-2.0-only
/* Prints the physical address of a page, and has the kernel copy from it until that fails. */
#include <err.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define PAGE	4096

static char page[PAGE] __attribute__((aligned(PAGE)));

int main(void)
{
	int file = open("/tmp/copy", O_CREAT | O_WRONLY, 0600);
	uint64_t entry;

	memset(page, 1, PAGE);
	if (pread(open("/proc/self/pagemap", O_RDONLY), &entry, 8, (uintptr_t)page / PAGE * 8) != 8)
		err(1, "pagemap");
	printf("%lu %lu\n", (unsigned long)page, (unsigned long)(entry << 9 >> 9) * PAGE);
	fflush(stdout);
	while (pwrite(file, page, PAGE, 0) >= 0)
		;
	return 0;
}
