// SPDX-License-Identifier: GPL-2.0-only
/*
 * Both ends of many kinds of conversation. The server is at ADDRESS, in the namespace NS.
 *
 *   sockets all NS ADDRESS                     all of the below that needs a server, and more
 *   sockets stream NS ADDRESS BYTES [CONTROL [SERVER_CONTROL]]
 *                                              one transfer, with these congestion controls
 *   sockets storm NS ADDRESS                   many short connections
 *   sockets scatter ADDRESS                    packets that nobody waits for
 *   sockets advertise DEVICE                   a router advertisement
 */
#include "must.h"

#include <net/if.h>
#include <netdb.h>
#include <netinet/icmp6.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <netinet/udp.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/sendfile.h>
#include <sys/uio.h>

#define CLASS_1_1	0x10001
#define EXPERIMENTAL	253

static char buffer[100000];
static int own_namespace, server_namespace, family;
static union place {
	struct sockaddr any;
	struct sockaddr_in6 v6;	/* IPv4 has its port in the same place */
} server;

static void set(int fd, int level, int option, int value)
{
	setsockopt(fd, level, option, &value, sizeof(value));
}

static int client_socket(int type, int protocol)
{
	struct timeval patience = { 1 };
	int fd = socket(family, type, protocol);

	set(fd, SOL_SOCKET, SO_PRIORITY, CLASS_1_1);
	if (type != SOCK_STREAM)
		setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience));
	return fd;
}

/* Leaves the port in @server. */
static int server_socket(int type, int protocol, bool any_address)
{
	union place place = any_address ? (union place){ { family } } : server;
	int fd;

	must(setns(server_namespace, CLONE_NEWNET));
	fd = must(client_socket(type, protocol));
	must(setns(own_namespace, CLONE_NEWNET));
	set(fd, SOL_SOCKET, any_address ? SO_REUSEADDR : SO_REUSEPORT, 1);
	place.v6.sin6_port = 0;
	bind(fd, &place.any, sizeof(place));
	getsockname(fd, &place.any, &(socklen_t){ sizeof(place) });
	server.v6.sin6_port = place.v6.sin6_port;
	return fd;
}

static int listener(int backlog, bool any_address)
{
	int fd = server_socket(SOCK_STREAM, 0, any_address);

	must(listen(fd, backlog));
	return fd;
}

static int call(int fd)
{
	return connect(fd, &server.any, sizeof(server));
}

static int answer(int listening)
{
	union place peer;

	return must(accept(listening, &peer.any, &(socklen_t){ sizeof(peer) }));
}

/* Each system call has a frame of its own for the module to write to, so they take turns. */
static void send_to_server(int fd, int size, int flags)
{
	struct mmsghdr message = { { &server, sizeof(server), &(struct iovec){ buffer, size }, 1 } };
	static int turn;

	switch (turn++ % 3) {
	case 0:
		sendto(fd, buffer, size, flags, &server.any, sizeof(server));
		break;
	case 1:
		sendmsg(fd, &message.msg_hdr, flags);
		break;
	default:
		sendmmsg(fd, &message, 1, flags);
	}
}

static void receive(int fd, int flags)
{
	char control[512];
	union place peer;
	struct iovec data = { buffer, rand() % 4 ? sizeof(buffer) : 1 };
	struct mmsghdr message = { { &peer, sizeof(peer), &data, 1, control, sizeof(control) } };
	static int turn;

	switch (flags ? 0 : turn++ % 5) {
	case 1:
		recvfrom(fd, buffer, data.iov_len, 0, &peer.any, &(socklen_t){ sizeof(peer) });
		break;
	case 2:
		may(readv(fd, &data, 1));
		break;
	case 3:
		recvmmsg(fd, &message, 1, 0, NULL);
		break;
	default:
		recvmsg(fd, &message.msg_hdr, flags);
	}
}

static void choose_control(int fd, const char *control)
{
	if (control)
		must(setsockopt(fd, SOL_TCP, TCP_CONGESTION, control, strlen(control)));
}

static void stream(long bytes, const char *control, const char *server_control)
{
	int listening = listener(1, bytes % 3), fd = client_socket(SOCK_STREAM, 0), status;
	int file = must(open("/bin/busybox", O_RDONLY));

	choose_control(fd, control);
	choose_control(listening, server_control ?: control);
	if (!must(fork())) {
		close(fd);
		fd = answer(listening);
		/* The window closes meanwhile. */
		usleep(100000);
		while (must(read(fd, buffer, 1 + rand() % sizeof(buffer))))
			;
		must(write(fd, buffer, 30000));
		exit(0);
	}
	close(listening);
	must(call(fd));
	for (int i = 0; bytes > 0; i++) {
		long size = 1 + rand() % (i % 2 ? 2000 : 50000);

		bytes -= must(i % 5 == 4 ? sendfile(fd, file, &(off_t){ i }, size) :
					   write(fd, buffer, size));
		/* Long enough to count as idle. */
		if (i == 6)
			usleep(300000);
	}
	getsockopt(fd, SOL_TCP, TCP_CC_INFO, buffer, &(socklen_t){ 64 });
	shutdown(fd, SHUT_WR);
	while (must(read(fd, buffer, sizeof(buffer))))
		;
	close(fd);
	close(file);
	if (must(wait(&status)) && status)
		errx(1, "the receiver failed");
}

static void ask_for_everything(int fd)
{
	static const int options[] = { IPV6_RECVPKTINFO, IPV6_RECVHOPLIMIT, IPV6_RECVTCLASS, IPV6_RECVERR,
				       IPV6_RECVHOPOPTS, IPV6_RECVDSTOPTS, IPV6_RECVORIGDSTADDR,
				       IPV6_RECVPATHMTU, IPV6_AUTOFLOWLABEL, IPV6_MULTICAST_LOOP };
	char padding[8] = { 0, 0, 1, 4 };

	for (int i = 0; i < COUNT(options); i++)
		set(fd, SOL_IPV6, options[i], 1);
	set(fd, SOL_IPV6, IPV6_TCLASS, 0x20);
	set(fd, SOL_IPV6, IPV6_UNICAST_HOPS, 20);
	set(fd, SOL_IPV6, IPV6_MTU_DISCOVER, IPV6_PMTUDISC_WANT);
	setsockopt(fd, SOL_IPV6, IPV6_DSTOPTS, padding, sizeof(padding));
	set(fd, SOL_SOCKET, SO_TIMESTAMP, 1);
	set(fd, SOL_SOCKET, SO_MARK, 3);
	for (int option = 1; option < 80; option++)
		getsockopt(fd, SOL_IPV6, option, buffer, &(socklen_t){ 256 });
}

enum { CLIENT_FIRST = 1, RESET = 2, UNREAD = 4, HALF_CLOSE = 8, OPTIONS = 16, ENDINGS = 32 };

static void converse(int listening, int how)
{
	int client = client_socket(SOCK_STREAM, 0), accepted, first, second;
	union place place = { { family } };

	if (how & OPTIONS) {
		ask_for_everything(client);
		set(client, SOL_TCP, TCP_NODELAY, 1);
		bind(client, &place.any, sizeof(place));
	}
	must(call(client));
	accepted = answer(listening);
	getpeername(client, &place.any, &(socklen_t){ sizeof(place) });
	getsockopt(client, SOL_SOCKET, SO_PEERNAME, &place, &(socklen_t){ sizeof(place) });
	first = how & CLIENT_FIRST ? client : accepted;
	second = how & CLIENT_FIRST ? accepted : client;
	send(second, buffer, 1 + how * 100, 0);
	receive(first, how & UNREAD ? MSG_PEEK : 0);
	if (how & RESET)
		setsockopt(first, SOL_SOCKET, SO_LINGER, &(struct linger){ 1 }, sizeof(struct linger));
	if (how & HALF_CLOSE) {
		shutdown(first, SHUT_WR);
		send(second, buffer, 10, MSG_OOB);
		shutdown(second, SHUT_RDWR);
	}
	close(first);
	if (how & OPTIONS)
		send(second, buffer, 10, 0);
	close(second);
}

static void storm(void)
{
	int listening = listener(5, true);

	for (int how = 0; how < 12; how++)
		converse(listening, how);
	close(listening);
}

static void connections(void)
{
	int listening = listener(2, false), waiting[6], fd;

	for (int how = 0; how < ENDINGS; how++) {
		if (how == OPTIONS)
			ask_for_everything(listening);
		converse(listening, how);
	}

	fd = client_socket(SOCK_STREAM, 0);
	set(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
	set(fd, SOL_TCP, TCP_KEEPIDLE, 1);
	must(call(fd));
	/* More than the listener will queue; it closes with none of them accepted. */
	set(listening, SOL_TCP, TCP_DEFER_ACCEPT, 1);
	for (int i = 0; i < COUNT(waiting); i++)
		call(waiting[i] = client_socket(SOCK_STREAM | SOCK_NONBLOCK, 0));
	usleep(2200000);
	connect(fd, &(struct sockaddr){ AF_UNSPEC }, sizeof(struct sockaddr));
	close(listening);
	for (int i = 0; i < COUNT(waiting); i++) {
		send(waiting[i], buffer, 1, 0);
		close(waiting[i]);
	}
	call(fd);
	close(fd);

	listening = listener(2, true);
	set(listening, SOL_TCP, TCP_FASTOPEN, 2);
	for (int i = 0; i < 2; i++) {
		send_to_server(fd = client_socket(SOCK_STREAM, 0), 100, MSG_FASTOPEN);
		close(fd);
	}
	close(listening);

	fd = client_socket(SOCK_STREAM, 0);
	set(fd, SOL_IPV6, IPV6_V6ONLY, 1);
	listen(fd, 1);
	close(fd);
}

static void datagrams(int type, int protocol, bool with_options)
{
	static const int sizes[] = { 0, 1, 700, 1452, 4000, 20000 };
	int receiver = server_socket(type, protocol, with_options);
	int sender = client_socket(type, protocol);

	if (type == SOCK_RAW)
		server.v6.sin6_port = 0;
	if (with_options) {
		ask_for_everything(receiver);
		ask_for_everything(sender);
		call(sender);
	}
	for (int i = 0; i < COUNT(sizes); i++) {
		send_to_server(sender, sizes[i], 0);
		ioctl(receiver, FIONREAD, buffer);
		if (i == 2)
			receive(receiver, MSG_PEEK);
		receive(receiver, 0);
	}
	send_to_server(sender, 100, MSG_MORE);
	send_to_server(sender, 3000, MSG_MORE);
	send_to_server(sender, 1, 0);
	send_to_server(sender, 70000, 0);
	set(sender, SOL_UDP, UDP_SEGMENT, 500);
	send_to_server(sender, 1800, 0);
	set(sender, SOL_UDP, UDP_SEGMENT, 0);
	set(receiver, SOL_SOCKET, SO_RCVBUF, 1);
	for (int i = 0; i < 4; i++)
		send_to_server(sender, 1000, 0);
	close(receiver);

	send_to_server(sender, 10, 0);
	poll(&(struct pollfd){ sender }, 1, 100);
	receive(sender, MSG_ERRQUEUE | MSG_DONTWAIT);
	set(sender, SOL_IPV6, IPV6_DONTFRAG, 1);
	send_to_server(sender, 3000, 0);
	receive(sender, MSG_DONTWAIT);
	send_to_server(sender, 10, MSG_MORE);
	close(sender);
}

static void echo(int type)
{
	int fd = client_socket(type, IPPROTO_ICMPV6);

	server.v6.sin6_port = 0;
	memcpy(buffer, &(struct icmp6_hdr){ ICMP6_ECHO_REQUEST }, sizeof(struct icmp6_hdr));
	send_to_server(fd, 64, 0);
	receive(fd, 0);
	close(fd);
}

static void groups(void)
{
	struct if_nameindex *devices = if_nameindex();

	for (struct if_nameindex *device = devices; device && device->if_index; device++) {
		struct sockaddr_in6 group = { AF_INET6, htons(5353), .sin6_scope_id = device->if_index,
					      .sin6_addr.s6_addr = { 0xff, 2, [15] = 0xfb } };
		struct ipv6_mreq request = { group.sin6_addr, device->if_index };
		struct ipv6_mreq anycast = { { .s6_addr = { 0xfd, [15] = 0xac } }, device->if_index };
		int fd = client_socket(SOCK_DGRAM, 0);

		bind(fd, (void *)&group, sizeof(group));
		setsockopt(fd, SOL_IPV6, IPV6_JOIN_GROUP, &request, sizeof(request));
		setsockopt(fd, SOL_IPV6, IPV6_JOIN_ANYCAST, &anycast, sizeof(anycast));
		sendto(fd, buffer, 50, 0, (void *)&group, sizeof(group));
		usleep(50000);
		receive(fd, MSG_DONTWAIT);
		if (device->if_index % 2)
			setsockopt(fd, SOL_IPV6, IPV6_LEAVE_GROUP, &request, sizeof(request));
		close(fd);
	}
}

static void scatter(void)
{
	int fd = client_socket(SOCK_STREAM | SOCK_NONBLOCK, 0);

	server.v6.sin6_port = htons(9);
	call(fd);
	for (int flow = 0; flow < 4; flow++) {
		int sender = client_socket(SOCK_DGRAM, 0);

		if (flow == 3)
			set(sender, SOL_SOCKET, SO_PRIORITY, 6);
		for (int i = 0; i < 12; i++)
			send_to_server(sender, i ? i * 110 : 3000, MSG_DONTWAIT);
		close(sender);
	}
	close(fd);
}

static void advertise(const char *device)
{
	struct sockaddr_in6 all = { AF_INET6, .sin6_addr.s6_addr = { 0xff, 2, [15] = 1 },
				    .sin6_scope_id = if_nametoindex(device) };
	struct {
		struct nd_router_advert header;
		struct nd_opt_prefix_info prefix;
		struct nd_opt_mtu mtu;
	} message = {
		{ { ND_ROUTER_ADVERT, .icmp6_data16 = { 64, htons(5) } } },
		{ ND_OPT_PREFIX_INFORMATION, 4, 64, ND_OPT_PI_FLAG_ONLINK | ND_OPT_PI_FLAG_AUTO,
		  htonl(20), htonl(10), .nd_opt_pi_prefix.s6_addr = { 0xfd, 0x77 } },
		{ ND_OPT_MTU, 1, 0, htonl(1480) },
	};
	int fd = must(socket(AF_INET6, SOCK_RAW, IPPROTO_ICMPV6));

	set(fd, SOL_IPV6, IPV6_MULTICAST_HOPS, 255);
	for (int i = 0; i < 2; i++)
		must(sendto(fd, &message, sizeof(message), 0, (void *)&all, sizeof(all)));
}

static void all(void)
{
	stream(200000, NULL, NULL);
	connections();
	for (int with_options = 0; with_options < 2; with_options++) {
		datagrams(SOCK_DGRAM, IPPROTO_UDP, with_options);
		datagrams(SOCK_DGRAM, IPPROTO_UDPLITE, with_options);
		if (!IN6_IS_ADDR_V4MAPPED(&server.v6.sin6_addr))
			datagrams(SOCK_RAW, EXPERIMENTAL, with_options);
	}
	echo(SOCK_RAW);
	echo(SOCK_DGRAM);
	groups();
	scatter();
}

static void aim_at(const char *address)
{
	struct addrinfo *found;

	if (getaddrinfo(address, NULL, &(struct addrinfo){ AI_NUMERICHOST }, &found))
		errx(2, "%s is no address", address);
	memcpy(&server, found->ai_addr, found->ai_addrlen);
	family = found->ai_family;
}

int main(int argc, char **argv)
{
	signal(SIGPIPE, SIG_IGN);
	srand(getpid());
	if (argc >= 4) {
		own_namespace = must(open("/proc/self/ns/net", O_RDONLY));
		server_namespace = must(open(argv[2], O_RDONLY));
		aim_at(argv[3]);
	}

	if (argc == 4 && !strcmp(argv[1], "all")) {
		all();
	} else if (argc >= 5 && !strcmp(argv[1], "stream")) {
		stream(atol(argv[4]), argv[5], argc > 6 ? argv[6] : NULL);
	} else if (argc == 4 && !strcmp(argv[1], "storm")) {
		storm();
	} else if (argc == 3 && !strcmp(argv[1], "scatter")) {
		aim_at(argv[2]);
		scatter();
	} else if (argc == 3 && !strcmp(argv[1], "advertise")) {
		advertise(argv[2]);
	} else {
		errx(2, "see sockets.c for the usage");
	}
	return 0;
}
