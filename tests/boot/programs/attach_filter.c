// SPDX-License-Identifier: GPL-2.0-only
/* Leave a process behind whose socket filter, once compiled, holds a wrmsr in a constant. */
#include <err.h>
#include <linux/filter.h>
#include <sys/socket.h>
#include <unistd.h>

int main(void)
{
	struct sock_filter accept = BPF_STMT(BPF_RET | BPF_K, 0x11300f11);
	struct sock_fprog program = { .len = 1, .filter = &accept };
	int fd = socket(AF_UNIX, SOCK_DGRAM, 0);

	if (setsockopt(fd, SOL_SOCKET, SO_ATTACH_FILTER, &program, sizeof(program)) || daemon(0, 0))
		err(1, "attach_filter");
	return pause();
}
