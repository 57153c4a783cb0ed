// SPDX-License-Identifier: GPL-2.0-only
/* "stress WORK SEED [ARGUMENT]" does one round of work, and fails if any result is wrong. */
#include "stress.h"

static uint64_t word(size_t index, unsigned int tag)
{
	return tag * (0x9e3779b97f4a7c15 + 2 * index);
}

void fill(void *data, size_t size, unsigned int tag)
{
	for (size_t i = 0; i < size / sizeof(uint64_t); i++)
		((uint64_t *)data)[i] = word(i, tag);
}

bool holds(const void *data, size_t size, unsigned int tag)
{
	for (size_t i = 0; i < size / sizeof(uint64_t); i++)
		if (((const uint64_t *)data)[i] != word(i, tag))
			return false;
	return true;
}

void *map(size_t size, int flags)
{
	return must(mmap(NULL, size, PROT_READ | PROT_WRITE, flags | MAP_ANONYMOUS, -1, 0));
}

void expect_success(pid_t child)
{
	int status;

	must(waitpid(child, &status, 0));
	if (status)
		errx(1, "a child ended with status %#x", status);
}

/* Take @count page tables, with one page under each. */
static void tables(unsigned int count, const char *unused)
{
	volatile char *area = map(count * 512 * PAGE, MAP_PRIVATE | MAP_NORESERVE);

	for (long i = 0; i < count; i++)
		area[i * 512 * PAGE] = 1;
}

static const struct {
	const char *name;
	void (*run)(unsigned int seed, const char *argument);
} kinds[] = {
	{ "processes", processes }, { "pattern", pattern }, { "memory", memory },
	{ "files", files }, { "tcp", tcp }, { "tables", tables }, { "census", census },
};

int main(int argc, char **argv)
{
	for (size_t i = 0; argc >= 3 && i < sizeof(kinds) / sizeof(*kinds); i++) {
		if (!strcmp(argv[1], kinds[i].name)) {
			kinds[i].run(atoi(argv[2]), argv[3]);
			return 0;
		}
	}
	errx(2, "usage: stress WORK SEED [ARGUMENT]");
}
