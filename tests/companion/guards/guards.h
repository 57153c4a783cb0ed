/* SPDX-License-Identifier: GPL-2.0-only */
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <pthread.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define USER	1000
#define SECRET	"/tmp/secret"	/* only root may read it */

#define must(call) ({							\
	__auto_type result_ = (call);					\
	if ((long)result_ == -1)					\
		err(1, "%s:%d: %s", __FILE__, __LINE__, #call);		\
	result_;							\
})

/* "ok", or the name of the error. */
const char *verdict(long result);
const char *open_secret(void);
void become(uid_t user);
void reap(pid_t child);
pthread_t start_thread(void *(*function)(void *), void *argument);
long number_after(const char *label, const char *path);
long status(const char *label);

/* One of USER's, which waits to be traced. */
pid_t start_target(void);
const char *trace(pid_t target);
void end_target(pid_t target);

void attempt(char **arguments);
void audit(char **arguments);
void crowd(char **arguments);
void identity(char **arguments);
void ordinary(char **arguments);
void tamper(char **arguments);
void yama(char **arguments);
