// SPDX-License-Identifier: GPL-2.0-only
/*
 * algorithms hash|skcipher NAME...: use each with every key length that it takes, and with
 * data of many lengths and alignments. Names that the kernel cannot make are passed over.
 */
#include "must.h"

#include <linux/if_alg.h>
#include <sys/socket.h>

#define PAGE	4096

static const int key_sizes[] = { 8, 16, 20, 24, 32, 36, 40, 48, 64, 200 };
static const int iv_sizes[] = { 32, 16, 8, 0 };
static unsigned char in[3 * PAGE] __attribute__((aligned(PAGE)));
static unsigned char out[3 * PAGE] __attribute__((aligned(PAGE)));

static void hash(int request, bool thoroughly)
{
	static const int sizes[] = { 300, 0, 1, 16, 55, 56, 63, 64, 111, 127, 128, 129, 143, 1100 };
	int copy, i;

	for (i = 0; i < (thoroughly ? COUNT(sizes) : 1); i++) {
		send(request, in + i, sizes[i], 0);
		may(read(request, out, 64));
	}
	if (!thoroughly)
		return;

	/* In pieces, across pages, and through an export and an import of the state. */
	for (i = 0; i < 24; i++)
		send(request, in + PAGE - 7, 1 + i, MSG_MORE);
	send(request, in + PAGE - 333, 777, MSG_MORE);
	copy = accept(request, NULL, NULL);
	may(read(copy, out, 64));
	close(copy);
	may(read(request, out, 64));
	may(read(request, out, 64));
}

static bool submit(int request, int operation, int iv_size, int size)
{
	char control[CMSG_SPACE(4) + CMSG_SPACE(4 + 32)] = { };
	struct iovec data = { in, size };
	struct msghdr message = { .msg_iov = &data, .msg_iovlen = 1, .msg_control = control,
				  .msg_controllen = CMSG_SPACE(4) + CMSG_SPACE(4 + iv_size) };
	struct cmsghdr *header = CMSG_FIRSTHDR(&message);

	*header = (struct cmsghdr){ CMSG_LEN(4), SOL_ALG, ALG_SET_OP };
	memcpy(CMSG_DATA(header), &operation, 4);
	header = CMSG_NXTHDR(&message, header);
	*header = (struct cmsghdr){ CMSG_LEN(4 + iv_size), SOL_ALG, ALG_SET_IV };
	memcpy(CMSG_DATA(header), &iv_size, 4);
	memset(CMSG_DATA(header) + 4, 0xff, iv_size);
	return sendmsg(request, &message, 0) == size;
}

static void cipher(int algorithm, bool thoroughly)
{
	/* The size, and where the result goes: some blocks straddle two pages. */
	static const int cases[][2] = { { 32, 0 }, { 16, 1 }, { 96, PAGE - 37 }, { 53, PAGE - 48 },
					{ 5, PAGE - 2 }, { 160, PAGE - 64 } };
	int i, iv, operation, request;

	for (i = 0; i < (thoroughly ? COUNT(cases) : 1); i++) {
		for (operation = ALG_OP_DECRYPT; operation <= ALG_OP_ENCRYPT; operation++) {
			request = accept(algorithm, NULL, NULL);
			for (iv = 0; iv < COUNT(iv_sizes); iv++)
				if (submit(request, operation, iv_sizes[iv], cases[i][0]))
					break;
			recv(request, out + cases[i][1], cases[i][0], MSG_DONTWAIT);
			close(request);
		}
	}
}

static bool use(int algorithm, const char *type, bool thoroughly)
{
	int request = accept(algorithm, NULL, NULL);

	if (!strcmp(type, "hash"))
		hash(request, thoroughly);
	else
		cipher(algorithm, thoroughly);
	close(request);
	return request >= 0;
}

int main(int argc, char **argv)
{
	for (int i = 0; i < sizeof(in); i++)
		in[i] = rand();

	for (int i = 2; i < argc; i++) {
		struct sockaddr_alg name = { AF_ALG };
		int algorithm = must(socket(AF_ALG, SOCK_SEQPACKET, 0)), keys = 0;

		snprintf((char *)name.salg_type, sizeof(name.salg_type), "%s", argv[1]);
		snprintf((char *)name.salg_name, sizeof(name.salg_name), "%s", argv[i]);
		if (!bind(algorithm, (void *)&name, sizeof(name))) {
			for (int k = 0; k < COUNT(key_sizes); k++)
				if (!setsockopt(algorithm, SOL_ALG, ALG_SET_KEY, in + k, key_sizes[k]))
					use(algorithm, argv[1], !keys++);
			if (!keys)
				use(algorithm, argv[1], true);
		}
		close(algorithm);
	}
	return 0;
}
