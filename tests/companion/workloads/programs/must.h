/* SPDX-License-Identifier: GPL-2.0-only */
/* A call outside must() may fail: error paths have to be learned too. */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define COUNT(array)	(sizeof(array) / sizeof(*(array)))

#define must(call) ({					\
	long result = (call);				\
	if (result < 0)					\
		err(1, "line %d: %s", __LINE__, #call);	\
	result;						\
})

#define may(call)	((void)!(call))
