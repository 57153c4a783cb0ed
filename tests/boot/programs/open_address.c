// SPDX-License-Identifier: GPL-2.0-only
/* open_address ADDRESS: pass a raw pointer to open(2) as the path, and print the outcome. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int main(int argc, char **argv)
{
	if (argc != 2)
		return 2;
	open((const char *)strtoul(argv[1], NULL, 0), O_RDONLY);
	puts(strerror(errno));
	return 0;
}
