// SPDX-License-Identifier: GPL-2.0-only
/* Messages to a child over loopback, and its answers. */
#include "stress.h"

#include <netinet/in.h>
#include <sys/socket.h>

#define MESSAGES	8
#define MOST		(64 * PAGE)

static char buffer[MOST];

static void send_message(int peer, long size, unsigned int tag)
{
	fill(buffer, size, tag);
	expect(write(peer, buffer, size) == size);
}

static void expect_message(int peer, long size, unsigned int tag)
{
	expect(recv(peer, buffer, size, MSG_WAITALL) == size && holds(buffer, size, tag));
}

void tcp(unsigned int seed, const char *family)
{
	struct sockaddr_in v4 = { AF_INET, .sin_addr = { htonl(INADDR_LOOPBACK) } };
	struct sockaddr_in6 v6 = { AF_INET6, .sin6_addr = IN6ADDR_LOOPBACK_INIT };
	bool is_v6 = !strcmp(family, "6");
	struct sockaddr *place = is_v6 ? (void *)&v6 : (void *)&v4;
	socklen_t length = is_v6 ? sizeof(v6) : sizeof(v4);
	int listener = must(socket(place->sa_family, SOCK_STREAM, 0)), peer;
	pid_t child;

	must(bind(listener, place, length));
	must(listen(listener, 1));
	must(getsockname(listener, place, &length));
	child = must(fork());
	if (child) {
		peer = must(socket(place->sa_family, SOCK_STREAM, 0));
		must(connect(peer, place, length));
	} else {
		peer = must(accept(listener, NULL, NULL));
	}

	for (int i = 0; i < 2 * MESSAGES; i++) {
		long size = 8 * (1 + rand_r(&seed) % (MOST / 8));

		(i % 2 == !child ? send_message : expect_message)(peer, size, rand_r(&seed));
	}
	if (child)
		expect_success(child);
}
