// SPDX-License-Identifier: GPL-2.0-only
/*
 * "loops ROUNDS" prints, for each operation, the least TSC ticks that one took
 * on average in any round. Under QEMU's -icount a tick is an instruction.
 */
#include <arpa/inet.h>
#include <err.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>
#include <x86intrin.h>

#define PAGE	4096
#define PAGES	2048
#define MESSAGE	1024

static char buffer[PAGE];
static int client, server;

static long must(long result, const char *what)
{
	if (result < 0)
		err(1, "%s", what);
	return result;
}

static void system_calls(int count)
{
	while (count--)
		syscall(SYS_getppid);
}

static void forks(int count)
{
	int status;

	while (count--) {
		if (!must(fork(), "fork"))
			must(execl("/bin/loops", "loops", NULL), "exec");
		if (must(wait(&status), "wait") && status)
			errx(1, "the child failed");
	}
}

static void page_faults(int count)
{
	char *pages = mmap(NULL, count * PAGE, PROT_READ | PROT_WRITE,
			   MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (pages == MAP_FAILED)
		err(1, "mmap");
	madvise(pages, count * PAGE, MADV_NOHUGEPAGE);
	for (int i = 0; i < count; i++)
		((volatile char *)pages)[i * PAGE] = 1;
	must(munmap(pages, count * PAGE), "munmap");
}

static void files(int count)
{
	while (count--) {
		int file = must(open("/tmp/file", O_CREAT | O_RDWR, 0600), "open");

		must(write(file, buffer, PAGE), "write");
		must(pread(file, buffer, PAGE, 0), "read");
		must(close(file), "close");
		must(unlink("/tmp/file"), "unlink");
	}
}

static void pass(int from, int to)
{
	must(write(from, buffer, MESSAGE), "send");
	if (recv(to, buffer, MESSAGE, MSG_WAITALL) != MESSAGE)
		err(1, "receive");
}

static void round_trips(int count)
{
	while (count--) {
		pass(client, server);
		pass(server, client);
	}
}

static void connect_over_loopback(void)
{
	struct sockaddr_in place = { AF_INET, htons(7000), { htonl(INADDR_LOOPBACK) } };
	int listener = must(socket(AF_INET, SOCK_STREAM, 0), "socket"), on = 1;

	must(bind(listener, (void *)&place, sizeof(place)), "bind");
	must(listen(listener, 1), "listen");
	client = must(socket(AF_INET, SOCK_STREAM, 0), "socket");
	must(connect(client, (void *)&place, sizeof(place)), "connect");
	server = must(accept(listener, NULL, NULL), "accept");
	must(setsockopt(client, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)), "nodelay");
	must(setsockopt(server, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)), "nodelay");
}

static const struct {
	const char *name;
	void (*loop)(int count);
	int count;
} operations[] = {
	{ "system call",	system_calls,	20000 },
	{ "fork and exec",	forks,		100 },
	{ "page fault",		page_faults,	PAGES },
	{ "file",		files,		1000 },
	{ "loopback TCP",	round_trips,	1000 },
};

int main(int argc, char **argv)
{
	if (argc < 2)
		return 0;	/* the child of forks() */

	connect_over_loopback();
	for (size_t i = 0; i < sizeof(operations) / sizeof(*operations); i++) {
		unsigned long long least = -1;

		for (int round = atoi(argv[1]); round > 0; round--) {
			unsigned long long start = __rdtsc(), ticks;

			operations[i].loop(operations[i].count);
			ticks = __rdtsc() - start;
			least = ticks < least ? ticks : least;
		}
		printf("%s\t%.2f\n", operations[i].name, (double)least / operations[i].count);
	}
	return 0;
}
