// SPDX-License-Identifier: GPL-2.0-only
/*
 * "requests ROUNDS NAME COUNT KIND [ARGUMENT...]" prints a line for each round of COUNT
 * requests: NAME, and their TSC ticks, PKRS writes, calls through gates, emulated stores,
 * rebinds, and how many compartments they entered. Under -icount a tick is an instruction.
 * A kernel without the monitor has only ticks. kinds[] lists what a request can be.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/if_alg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>
#include <x86intrin.h>

#define PAGE		4096
#define MESSAGE		64
#define FILE_SIZE	16384
#define CHUNK		131072
#define PORT		8080
#define MOST_HASHES	32
#define TEXT_SIZE	65536

static char buffer[CHUNK] __attribute__((aligned(PAGE)));
static char **arguments;
static int udp, disk, driver, listener, client, server, hashes[MOST_HASHES], nr_hashes;
static struct sockaddr_in6 loopback = { AF_INET6, .sin6_addr = IN6ADDR_LOOPBACK_INIT };

static struct reading {
	char status[TEXT_SIZE], compartments[TEXT_SIZE];
} before, after;

static long must(long result, const char *what)
{
	if (result == -1)
		err(1, "%s", what);
	return result;
}

static void open_hashes(void)
{
	for (; arguments[nr_hashes] && nr_hashes < MOST_HASHES; nr_hashes++) {
		const char *name = arguments[nr_hashes];
		struct sockaddr_alg address = { AF_ALG, "hash" };
		int algorithm = must(socket(AF_ALG, SOCK_SEQPACKET, 0), "AF_ALG");

		strncpy((char *)address.salg_name, name, sizeof(address.salg_name) - 1);
		must(bind(algorithm, (void *)&address, sizeof(address)), name);
		if (!strcmp(name, "michael_mic") || !strncmp(name, "hmac", 4))
			must(setsockopt(algorithm, SOL_ALG, ALG_SET_KEY, "any key", 8), name);
		hashes[nr_hashes] = must(accept(algorithm, NULL, NULL), name);
	}
}

static void digest(size_t size)
{
	for (int i = 0; i < nr_hashes; i++) {
		must(write(hashes[i], buffer, size), "hash");
		must(read(hashes[i], buffer, MESSAGE), "digest");
	}
}

static void digest_page(void)
{
	digest(PAGE);
}

static void open_mixed(void)
{
	struct sockaddr_in peer = { AF_INET, htons(9), { inet_addr("10.9.0.2") } };

	udp = must(socket(AF_INET, SOCK_DGRAM, 0), "socket");
	must(connect(udp, (void *)&peer, sizeof(peer)), "connect");
	disk = must(open("/dev/ram0", O_RDWR | O_DIRECT), "/dev/ram0");
	must(pwrite(disk, buffer, PAGE, 0), "write");
	open_hashes();
}

static void mixed(void)
{
	must(send(udp, buffer, MESSAGE, 0), "send");
	must(pread(disk, buffer, PAGE, 0), "read");
	digest(MESSAGE);
}

static void open_driver(void)
{
	driver = must(open("/sys/kernel/debug/trial/run", O_WRONLY), "driver");
}

static void tell_driver(void)
{
	must(write(driver, arguments[0], strlen(arguments[0])), arguments[0]);
}

static void open_listener(void)
{
	loopback.sin6_port = htons(PORT);
	listener = must(socket(AF_INET6, SOCK_STREAM, 0), "socket");
	must(setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){ 1 }, sizeof(int)), "reuse");
	must(bind(listener, (void *)&loopback, sizeof(loopback)), "bind");
	must(listen(listener, 1), "listen");
}

static void open_connection(void)
{
	client = must(socket(AF_INET6, SOCK_STREAM, 0), "socket");
	must(connect(client, (void *)&loopback, sizeof(loopback)), "connect");
	server = must(accept(listener, NULL, NULL), "accept");
}

static void pass(int from, int to, size_t size)
{
	must(send(from, buffer, size, 0), "send");
	must(recv(to, buffer, size, 0), "receive");
}

static long unless_blocked(long result)
{
	return result == -1 && errno == EAGAIN ? 0 : must(result, "transfer");
}

/* One task plays both ends, so the count holds no idle time and no choice of the scheduler. */
static void fetch(void)
{
	long unsent = atol(arguments[0]), unread = unsent;

	open_connection();
	pass(client, server, MESSAGE);
	while (unread) {
		if (unsent)
			unsent -= unless_blocked(send(server, buffer, unsent < CHUNK ? unsent : CHUNK,
						      MSG_DONTWAIT));
		unread -= unless_blocked(recv(client, buffer, CHUNK, MSG_DONTWAIT));
	}
	close(server);
	close(client);
}

static void open_round_trip(void)
{
	open_listener();
	open_connection();
}

static void round_trip(void)
{
	pass(client, server, 1);
	pass(server, client, 1);
}

static void use_file(void)
{
	int file = must(open(arguments[0], O_RDWR | O_CREAT | O_EXCL, 0600), arguments[0]);

	must(write(file, buffer, FILE_SIZE), "write");
	must(fsync(file), "fsync");
	must(pread(file, buffer, FILE_SIZE, 0), "read");
	close(file);
	must(unlink(arguments[0]), "unlink");
}

static void run_command(void)
{
	int status;

	if (!must(fork(), "fork")) {
		must(dup2(must(open("/dev/null", O_WRONLY), "/dev/null"), 1), "dup2");
		must(execvp(arguments[0], arguments), arguments[0]);
	}
	must(wait(&status), "wait");
	if (status)
		errx(1, "%s failed", arguments[0]);
}

static const struct kind {
	const char *name;
	void (*prepare)(void), (*request)(void);
} kinds[] = {
	/* A packet through dummy0, a page of /dev/ram0, and a digest with each HASH. */
	{ "mixed", open_mixed, mixed },
	/* A LINE for the driver of companion/trial_modules/. */
	{ "driver", open_driver, tell_driver },
	/* Connect over IPv6's loopback, ask, receive SIZE bytes, and close. */
	{ "fetch", open_listener, fetch },
	{ "round-trip", open_round_trip, round_trip },
	/* Create PATH, write it, sync it, read it and remove it. */
	{ "file", NULL, use_file },
	/* Of a page, with each HASH. */
	{ "digest", open_hashes, digest_page },
	{ "command", NULL, run_command },
	{ }
};

static void read_text(int file, char *text)
{
	long length = 0, got;

	while (file != -1 &&
	       (got = must(pread(file, text + length, TEXT_SIZE - 1 - length, length), "sysfs")))
		length += got;
	text[length] = 0;
}

/* Both texts have the same fields in the same order. */
static long growth(const char *old, const char *new, const char *field, int counts_lines)
{
	long total = 0, grown;

	while ((old = strstr(old, field)) && (new = strstr(new, field))) {
		grown = atol(new += strlen(field)) - atol(old += strlen(field));
		total += counts_lines ? grown > 0 : grown;
	}
	return total;
}

#define STATUS(field)	growth(before.status, after.status, "\n" field ":", 0)
#define SUM(field)	growth(before.compartments, after.compartments, " " field "=", 0)

int main(int argc, char **argv)
{
	int status = open("/sys/kernel/bulkhead/status", O_RDONLY);
	int list = open("/sys/kernel/bulkhead/compartments", O_RDONLY);
	const struct kind *kind = kinds;
	unsigned long long ticks;

	while (argc > 4 && kind->name && strcmp(kind->name, argv[4]))
		kind++;
	if (argc <= 4 || !kind->name)
		errx(2, "usage: requests ROUNDS NAME COUNT KIND [ARGUMENT...]");
	arguments = argv + 5;
	if (kind->prepare)
		kind->prepare();

	for (int round = atoi(argv[1]); round > 0; round--) {
		read_text(list, before.compartments);
		read_text(status, before.status);
		ticks = __rdtsc();
		for (int count = atoi(argv[3]); count > 0; count--)
			kind->request();
		ticks = __rdtsc() - ticks;
		read_text(status, after.status);
		read_text(list, after.compartments);

		printf("%s\t%llu\t%ld\t%ld\t%ld\t%ld\t%ld\n", argv[2], ticks, STATUS("pkrs-writes"),
		       SUM("entries") + SUM("exits"), SUM("stores"), STATUS("rebinds"),
		       growth(before.compartments, after.compartments, " entries=", 1));
	}
	return 0;
}
