// SPDX-License-Identifier: GPL-2.0-only
/* Files, through system calls and mappings. A lost dirty bit shows as an old page. */
#include "stress.h"

#define MOST	(128 * PAGE)

static char buffer[MOST];

/* Where there is a device, the next read comes from it. */
static void evict(int file)
{
	must(fsync(file));
	expect(!posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED));
}

static void one_file(unsigned int tag, long size)
{
	int file = must(open("new", O_CREAT | O_EXCL | O_RDWR, 0600));
	char *shared, *private;

	fill(buffer, size, tag);
	expect(write(file, buffer, size) == size);
	evict(file);

	shared = must(mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
	private = must(mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE, file, 0));
	expect(holds(shared, size, tag) && holds(private, size, tag));
	fill(private, size, tag + 1);
	fill(shared, size, tag + 2);
	/* Writing back cleans the entries, so the next stores must dirty them again. */
	must(msync(shared, size, MS_SYNC));
	fill(shared, size, tag + 3);
	must(munmap(shared, size));
	expect(holds(private, size, tag + 1));
	must(munmap(private, size));
	evict(file);
	must(close(file));

	must(rename("new", "old"));
	file = must(open("old", O_RDONLY));
	expect(read(file, buffer, MOST) == size && holds(buffer, size, tag + 3));
	must(close(file));
	must(unlink("old"));
}

void files(unsigned int seed, const char *directory)
{
	must(chdir(directory));
	for (int i = 0; i < 3; i++) {
		long size = 8 * (1 + rand_r(&seed) % (MOST / 8));

		one_file(rand_r(&seed), size);
	}
}
