/* SPDX-License-Identifier: GPL-2.0-only */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define PAGE	4096L

#define must(call) ({							\
	__auto_type result_ = (call);					\
	if ((long)result_ == -1)					\
		err(1, "%s:%d: %s", __FILE__, __LINE__, #call);		\
	result_;							\
})

#define expect(condition) do {						\
	if (!(condition))						\
		errx(1, "%s:%d: not %s", __FILE__, __LINE__, #condition); \
} while (0)

/* The bytes depend on @tag alone. Tag 0 is zeros, as in a new page. */
void fill(void *data, size_t size, unsigned int tag);
bool holds(const void *data, size_t size, unsigned int tag);

void *map(size_t size, int flags);
void expect_success(pid_t child);

void processes(unsigned int seed, const char *unused);
void pattern(unsigned int seed, const char *unused);
void memory(unsigned int seed, const char *unused);
void files(unsigned int seed, const char *directory);
void tcp(unsigned int seed, const char *family);
void census(unsigned int unused, const char *also_unused);
