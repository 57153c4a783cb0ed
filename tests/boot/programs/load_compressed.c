// SPDX-License-Identifier: GPL-2.0-only
/* load_compressed FILE: leave unpacking a module to the kernel, which is stricter than xz(1). */
#include <fcntl.h>
#include <linux/module.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	if (argc != 2)
		return 2;
	if (syscall(SYS_finit_module, open(argv[1], O_RDONLY), "", MODULE_INIT_COMPRESSED_FILE)) {
		perror(argv[1]);
		return 1;
	}
	return 0;
}
