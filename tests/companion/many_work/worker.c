// SPDX-License-Identifier: GPL-2.0-only
/*
 * worker CPU ROUNDS <JOBS: go through the jobs again and again on one CPU. The input of each is
 * a part of /message that depends on the round, and its key and IV are the start of /key.
 *
 *   hash NAME KEY_SIZE 0            prints the digest
 *   skcipher NAME KEY_SIZE IV_SIZE  prints the ciphertext, having decrypted it again
 *   tcp CONTROL 0 0                 prints what arrived over a connection that uses CONTROL
 *   queue NAME NETWORK 0            prints what came back from the echo at 172.20.NETWORK.2
 *
 * A line of output is ROUND, the job's number and the result in hex. `worker echo` is the echo.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <fcntl.h>
#include <linux/if_alg.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MOST		1024
#define ECHO_PORT	7007
#define FIRST_CLASS	0x10001

#define expect(condition) do {				\
	if (!(condition))				\
		err(1, "%s: %s", current, #condition);	\
} while (0)

static struct job {
	char kind[16], name[64];
	int first, second;
} jobs[256];
static const char *current = "start";
static unsigned char message[MOST], key[MOST], result[MOST];

static int open_algorithm(const struct job *job)
{
	struct sockaddr_alg address = { .salg_family = AF_ALG };
	int parent = socket(AF_ALG, SOCK_SEQPACKET, 0), child;

	strcpy((char *)address.salg_type, job->kind);
	strcpy((char *)address.salg_name, job->name);
	expect(!bind(parent, (struct sockaddr *)&address, sizeof(address)));
	expect(!job->first || !setsockopt(parent, SOL_ALG, ALG_SET_KEY, key, job->first));
	expect((child = accept(parent, NULL, NULL)) >= 0);
	close(parent);
	return child;
}

static int hash(const struct job *job, int size)
{
	int fd = open_algorithm(job), third = size / 3;

	expect(send(fd, message, third, MSG_MORE) == third);
	expect(write(fd, message + third, size - third) == size - third);
	expect((size = read(fd, result, MOST)) > 0);
	close(fd);
	return size;
}

static void transform(int fd, unsigned int operation, int iv_size, void *from, void *to, int size)
{
	struct {
		struct cmsghdr operation_header;
		unsigned int operation, padding;
		struct cmsghdr iv_header;
		unsigned int iv_size;
		unsigned char iv[36];
	} control = {
		{ CMSG_LEN(4), SOL_ALG, ALG_SET_OP }, operation, 0,
		{ CMSG_LEN(40), SOL_ALG, ALG_SET_IV }, iv_size,
	};
	struct msghdr request = { .msg_iov = &(struct iovec){ from, size }, .msg_iovlen = 1,
				  .msg_control = &control, .msg_controllen = sizeof(control) };

	memcpy(control.iv, key, iv_size);
	expect(sendmsg(fd, &request, 0) == size);
	expect(read(fd, to, size) == size);
}

static int skcipher(const struct job *job, int size)
{
	int fd = open_algorithm(job);
	unsigned char back[MOST];

	transform(fd, ALG_OP_ENCRYPT, job->second, message, result, size);
	transform(fd, ALG_OP_DECRYPT, job->second, result, back, size);
	expect(!memcmp(back, message, size));
	close(fd);
	return size;
}

static int tcp(const struct job *job, int size)
{
	struct sockaddr_in address = { AF_INET, .sin_addr = { htonl(0x7f000063) } };
	int listener = socket(AF_INET, SOCK_STREAM, 0), sender = socket(AF_INET, SOCK_STREAM, 0);
	socklen_t length = sizeof(address);
	int receiver;

	expect(!bind(listener, (struct sockaddr *)&address, length) && !listen(listener, 1));
	expect(!getsockname(listener, (struct sockaddr *)&address, &length));
	expect(!setsockopt(sender, SOL_TCP, TCP_CONGESTION, job->name, strlen(job->name)));
	expect(!connect(sender, (struct sockaddr *)&address, length));
	expect((receiver = accept(listener, NULL, NULL)) >= 0);
	for (int i = 0; i < 4; i++) {
		expect(write(sender, message, size) == size);
		expect(recv(receiver, result, size, MSG_WAITALL) == size);
		expect(!memcmp(result, message, size));
	}
	close(listener);
	close(receiver);
	close(sender);
	return size;
}

static int queue(const struct job *job, int size)
{
	struct sockaddr_in address = { AF_INET, htons(ECHO_PORT),
				       { htonl(0xac140002 | job->first << 8) } };
	int fd = socket(AF_INET, SOCK_DGRAM, 0), class = FIRST_CLASS;
	struct timeval patience = { 60 };

	expect(!setsockopt(fd, SOL_SOCKET, SO_PRIORITY, &class, sizeof(class)));
	expect(!setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience)));
	expect(sendto(fd, message, size, 0, (struct sockaddr *)&address, sizeof(address)) == size);
	expect((size = read(fd, result, MOST)) > 0);
	close(fd);
	return size;
}

static void echo(void)
{
	struct sockaddr_in address = { AF_INET, htons(ECHO_PORT) };
	int fd = socket(AF_INET, SOCK_DGRAM, 0), size;
	socklen_t length = sizeof(address);

	expect(!bind(fd, (struct sockaddr *)&address, length) && !daemon(0, 0));
	while ((size = recvfrom(fd, result, MOST, 0, (struct sockaddr *)&address, &length)) > 0)
		sendto(fd, result, size, 0, (struct sockaddr *)&address, length);
	exit(1);
}

static int perform(const struct job *job, int size)
{
	current = job->name;
	if (!strcmp(job->kind, "hash"))
		return hash(job, size);
	if (!strcmp(job->kind, "skcipher"))
		return skcipher(job, size);
	return strcmp(job->kind, "tcp") ? queue(job, size) : tcp(job, size);
}

int main(int argc, char **argv)
{
	struct job *end = jobs;
	cpu_set_t cpus;

	if (argc == 2)
		echo();
	expect(argc == 3);
	CPU_ZERO(&cpus);
	CPU_SET(atoi(argv[1]), &cpus);
	expect(!sched_setaffinity(0, sizeof(cpus), &cpus));
	expect(read(open("/message", O_RDONLY), message, MOST) == MOST);
	expect(read(open("/key", O_RDONLY), key, MOST) == MOST);
	while (scanf("%15s %63s %d %d", end->kind, end->name, &end->first, &end->second) == 4)
		expect(++end < jobs + sizeof(jobs) / sizeof(*jobs));

	for (int round = 1; round <= atoi(argv[2]); round++) {
		for (struct job *job = jobs; job < end; job++) {
			int size = perform(job, 48 + 80 * round % 960);

			printf("%d %td ", round, job - jobs);
			for (int i = 0; i < size; i++)
				printf("%02x", result[i]);
			putchar('\n');
		}
	}
	return 0;
}
