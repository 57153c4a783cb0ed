// SPDX-License-Identifier: GPL-2.0-only
/* "ordinary" changes credentials as programs do. "identity NAME" prints a line of them. */
#include "guards.h"

#include <linux/capability.h>

static pthread_barrier_t barrier;

static void show(const char *name)
{
	struct __user_cap_header_struct header = { _LINUX_CAPABILITY_VERSION_3 };
	struct __user_cap_data_struct sets[2];
	uid_t real, effective, saved;
	gid_t groups[8];
	int count = must(getgroups(8, groups));

	must(getresuid(&real, &effective, &saved));
	must(syscall(SYS_capget, &header, sets));
	printf("%s: uids=%d,%d,%d groups=%d", name, real, effective, saved, getegid());
	for (int i = 0; i < count; i++)
		printf(",%d", groups[i]);
	printf(" caps=%x secret=%s\n", sets[0].effective, open_secret());
}

void identity(char **arguments)
{
	show(arguments[0]);
}

static void run_setuid(const char *name, uid_t owner)
{
	must(chown("/bin/setuid-guards", owner, 0));
	must(chmod("/bin/setuid-guards", 04755));
	become(USER);
	must(execl("/bin/setuid-guards", "guards", "identity", name, NULL));
}

static void setuid_root(void)
{
	run_setuid("setuid-root", 0);
}

static void setuid_other(void)
{
	run_setuid("setuid-other", 2000);
}

static void *show_when_told(void *name)
{
	pthread_barrier_wait(&barrier);
	show(name);
	return NULL;
}

static void tell(pthread_t thread)
{
	pthread_barrier_wait(&barrier);
	pthread_join(thread, NULL);
}

/* The C library has every thread make each of these calls. */
static void all_threads(void)
{
	pthread_t thread = start_thread(show_when_told, "setresuid-other-thread");

	must(setgroups(2, (gid_t[]){ 7, 8 }));
	must(setresgid(5, 5, 5));
	must(setresuid(1, 2, 3));
	show("setresuid");
	tell(thread);
	printf("setresuid-back: %s\n", verdict(setresuid(0, 0, 0)));
}

static void one_thread(void)
{
	struct __user_cap_header_struct header = { _LINUX_CAPABILITY_VERSION_3 };
	struct __user_cap_data_struct sets[2] = { { 1 << CAP_KILL, 1 << CAP_KILL } };
	pthread_t thread = start_thread(show_when_told, "capset-older-thread");

	must(syscall(SYS_capset, &header, sets));
	show("capset");
	tell(thread);
	tell(start_thread(show_when_told, "capset-newer-thread"));
	sets[0].permitted |= 1 << CAP_SETUID;
	printf("capset-back: %s\n", verdict(syscall(SYS_capset, &header, sets)));
}

/* It takes on the real uid for the length of the call. */
static void accesses(void)
{
	must(setresuid(USER, 0, 0));
	printf("access-as-user: %s\n", verdict(access(SECRET, R_OK)));
	show("after-access-as-user");
	must(setresuid(0, USER, 0));
	printf("access-as-root: %s\n", verdict(access(SECRET, R_OK)));
	show("after-access-as-root");
}

static void write_proc(pid_t process, const char *name, const char *text)
{
	char path[64];
	int file;

	sprintf(path, "/proc/%d/%s", process, name);
	file = must(open(path, O_WRONLY));
	must(write(file, text, strlen(text)));
	close(file);
}

static void own_namespace(void)
{
	become(USER);
	must(unshare(CLONE_NEWUSER));
	show("namespace-unmapped");
	write_proc(getpid(), "setgroups", "deny");
	write_proc(getpid(), "uid_map", "0 1000 1");
	write_proc(getpid(), "gid_map", "0 1000 1");
	show("namespace-mapped");
}

static void namespace_with_range(void)
{
	int mapped[2], file = must(open("/tmp", O_TMPFILE | O_RDWR, 0600));
	struct stat about;
	pid_t child;
	char byte;

	must(fchown(file, 100000, 100000));
	must(pipe(mapped));
	child = must(syscall(SYS_clone, CLONE_NEWUSER | SIGCHLD, 0, 0, 0, 0));
	if (!child) {
		must(read(mapped[0], &byte, 1));
		become(0);
		must(fchown(file, 9, 9));
		become(7);
		show("namespace-range");
		_exit(0);
	}
	write_proc(child, "uid_map", "0 100000 10");
	write_proc(child, "gid_map", "0 100000 10");
	must(write(mapped[1], "", 1));
	reap(child);
	must(fstat(file, &about));
	printf("namespace-range-owner: %d\n", about.st_uid);
}

/* Each read of /proc/iomem asks whether its opener may see addresses. */
static void outlive(const char *name, uid_t opener, uid_t reader)
{
	const int file = 100;
	pid_t child = must(syscall(SYS_clone, CLONE_FILES | SIGCHLD, 0, 0, 0, 0));
	char text[18] = "";

	if (!child) {
		become(opener);
		must(dup2(must(open("/proc/iomem", O_RDONLY)), file));
		_exit(0);
	}
	reap(child);
	become(reader);
	/* Had the opener's credentials been freed, these would take their place. */
	usleep(100000);
	for (int i = 0; i < 200; i++)
		must(prctl(PR_SET_KEEPCAPS, i % 2));
	must(read(file, text, sizeof(text) - 1));
	printf("%s: %s\n", name, text);
}

static void opened_by_root(void)
{
	outlive("opened-by-root", 0, USER);
}

static void opened_by_user(void)
{
	outlive("opened-by-user", USER, 0);
}

void ordinary(char **arguments)
{
	void (*const cases[])(void) = {
		setuid_root, setuid_other, all_threads, one_thread, accesses, own_namespace,
		namespace_with_range, opened_by_root, opened_by_user,
	};

	pthread_barrier_init(&barrier, NULL, 2);
	for (size_t i = 0; i < sizeof(cases) / sizeof(*cases); i++) {
		pid_t child = must(fork());

		if (!child) {
			cases[i]();
			_exit(0);
		}
		reap(child);
	}
}
