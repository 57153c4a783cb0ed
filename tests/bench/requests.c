// SPDX-License-Identifier: GPL-2.0-only
/*
 * "requests ROUNDS NAME COUNT [ARGUMENT...]" prints a line for each round of COUNT
 * requests: NAME, and their TSC ticks, monitor entries, calls through gates, emulated
 * stores, rebinds, and how many compartments they entered. Under -icount a tick is
 * an instruction.
 *
 * A request sends a packet through dummy0, reads a page of /dev/ram0, and takes a
 * digest with each hash that is an ARGUMENT. But if the first has a colon, it is a
 * line for the driver of companion/trial_modules/, and writing it is the request.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <fcntl.h>
#include <linux/if_alg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>
#include <x86intrin.h>

#define PAGE		4096
#define MESSAGE		64
#define MOST_HASHES	32
#define TEXT_SIZE	65536

static char page[PAGE] __attribute__((aligned(PAGE)));
static int udp, disk, driver, hashes[MOST_HASHES], nr_hashes;
static const char *driver_line;

static struct reading {
	char status[TEXT_SIZE], compartments[TEXT_SIZE];
} before, after;

static long must(long result, const char *what)
{
	if (result == -1)
		err(1, "%s", what);
	return result;
}

static int open_hash(const char *name)
{
	struct sockaddr_alg address = { AF_ALG, "hash" };
	int algorithm = must(socket(AF_ALG, SOCK_SEQPACKET, 0), "AF_ALG");

	strncpy((char *)address.salg_name, name, sizeof(address.salg_name) - 1);
	must(bind(algorithm, (void *)&address, sizeof(address)), name);
	if (!strcmp(name, "michael_mic") || !strncmp(name, "hmac", 4))
		must(setsockopt(algorithm, SOL_ALG, ALG_SET_KEY, "any key", 8), name);
	return must(accept(algorithm, NULL, NULL), name);
}

static void open_all(char **names)
{
	struct sockaddr_in peer = { AF_INET, htons(9), { inet_addr("10.9.0.2") } };

	udp = must(socket(AF_INET, SOCK_DGRAM, 0), "socket");
	must(connect(udp, (void *)&peer, sizeof(peer)), "connect");
	disk = must(open("/dev/ram0", O_RDWR | O_DIRECT), "/dev/ram0");
	must(pwrite(disk, page, PAGE, 0), "write");
	while (*names && nr_hashes < MOST_HASHES)
		hashes[nr_hashes++] = open_hash(*names++);
}

static void request(void)
{
	if (driver_line) {
		must(write(driver, driver_line, strlen(driver_line)), driver_line);
		return;
	}
	must(send(udp, page, MESSAGE, 0), "send");
	must(pread(disk, page, PAGE, 0), "read");
	for (int i = 0; i < nr_hashes; i++) {
		must(write(hashes[i], page, MESSAGE), "hash");
		must(read(hashes[i], page, MESSAGE), "digest");
	}
}

static void read_text(int file, char *text)
{
	long length = 0, got;

	while ((got = must(pread(file, text + length, TEXT_SIZE - 1 - length, length), "sysfs")))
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
	int status = must(open("/sys/kernel/bulkhead/status", O_RDONLY), "status");
	int list = must(open("/sys/kernel/bulkhead/compartments", O_RDONLY), "compartments");
	unsigned long long ticks;

	if (argc < 4)
		errx(2, "usage: requests ROUNDS NAME COUNT [ARGUMENT...]");
	if (argc > 4 && strchr(argv[4], ':')) {
		driver = must(open("/sys/kernel/debug/trial/run", O_WRONLY), "driver");
		driver_line = argv[4];
	} else {
		open_all(argv + 4);
	}

	for (int round = atoi(argv[1]); round > 0; round--) {
		read_text(list, before.compartments);
		read_text(status, before.status);
		ticks = __rdtsc();
		for (int count = atoi(argv[3]); count > 0; count--)
			request();
		ticks = __rdtsc() - ticks;
		read_text(status, after.status);
		read_text(list, after.compartments);

		printf("%s\t%llu\t%ld\t%ld\t%ld\t%ld\t%ld\n", argv[2], ticks, STATUS("monitor-entries"),
		       SUM("entries") + SUM("exits"), SUM("stores"), STATUS("rebinds"),
		       growth(before.compartments, after.compartments, " entries=", 1));
	}
	return 0;
}
