/*
 * "secrets hold" keeps a secret, prints its pid and its address, and sleeps.
 * "secrets use" does with secret memory what programs do, and prints how each thing went.
 */
#define _GNU_SOURCE
#include <err.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define SECRET 0x5ec2e7
#define MIB (1L << 20)
#define GIB (1L << 30)
#define AT(gib) ((char *)(1L << 44) + (gib) * GIB)

static long *map_at(void *address, long size, int file)
{
	long *mapped = mmap(address, size, PROT_READ | PROT_WRITE,
			    MAP_FIXED | (file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED), file, 0);

	if (mapped == MAP_FAILED)
		err(1, "mmap");
	return mapped;
}

static int secret_file(long size)
{
	int file = syscall(SYS_memfd_secret, 0);

	if (file < 0 || ftruncate(file, size))
		err(1, "memfd_secret");
	return file;
}

static long *moved(void *from, long size, void *to)
{
	return mremap(from, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, to);
}

static void show(const char *name, long value)
{
	printf("%s: %s\n", name, value == SECRET ? "kept" : "lost");
}

static void *read_word(void *word)
{
	return *(void **)word;
}

static void use(void)
{
	int file = secret_file(2 * MIB), status;
	long *secret = map_at(AT(0), 2 * MIB, file), *plain;
	pthread_t thread;
	void *seen;

	*secret = SECRET;
	pthread_create(&thread, NULL, read_word, secret);
	pthread_join(thread, &seen);
	show("thread", (long)seen);
	mprotect(secret, 4096, PROT_NONE);
	mprotect(secret, 4096, PROT_READ | PROT_WRITE);
	show("mprotect", *secret);
	show("second mapping", *map_at(AT(600), 4096, file));
	secret = moved(secret, 2 * MIB, AT(1200));
	show("mremap", *secret);

	if (!fork())
		_exit(*secret != SECRET);
	wait(&status);
	printf("child: %s\n", WIFSIGNALED(status) ? sigabbrev_np(WTERMSIG(status)) : status ? "lost" : "kept");
	show("after fork", *secret);

	/* Ordinary memory inherits the tables that led to a secret, and then moves with them. */
	for (long size = 2 * MIB; size <= GIB; size *= 512) {
		plain = map_at(AT(1800), 4096, -1);
		*plain = SECRET;
		show("beside", *map_at(AT(1800) + 4096, 4096, file));
		for (long at = 4096; at < size; at = at < 16 * MIB ? at * 2 : at + 16 * MIB)
			map_at(AT(1800) + at, at < 16 * MIB ? at : 16 * MIB, -1);
		show(size == GIB ? "moved gigabyte" : "moved table", *moved(plain, size, AT(2400)));
		munmap(AT(2400), size);
	}
}

int main(int count, char **arguments)
{
	long *secret;

	setlinebuf(stdout);
	if (!strcmp(arguments[1], "use")) {
		use();
		return 0;
	}
	secret = map_at(AT(0), 4096, secret_file(4096));
	*secret = SECRET;
	printf("%d %lx\n", getpid(), (long)secret);
	return pause();
}
