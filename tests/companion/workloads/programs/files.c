// SPDX-License-Identifier: GPL-2.0-only
/* files DIRECTORY SEED: make the directory, and do in it all that can be done with files. */
#include "must.h"

#include <dirent.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>

static char buffer[40000];

/* Each system call has a frame of its own for the module to write to. */
static void inquire(const char *name)
{
	int file = open(name, O_RDONLY);
	struct stat status;

	fstat(file, &status);
	syscall(SYS_stat, name, buffer);
	syscall(SYS_lstat, name, buffer);
	syscall(SYS_fstat, file, buffer);
	syscall(SYS_statx, AT_FDCWD, name, 0, STATX_ALL, buffer);
	syscall(SYS_statfs, name, buffer);
	syscall(SYS_fstatfs, file, buffer);
	syscall(SYS_ustat, status.st_dev, buffer);
	syscall(SYS_getdents, file, buffer, 200);
	close(file);
}

static void contents(const char *name)
{
	/* Direct blocks, then each level of indirection. */
	static const off_t places[] = { 0, 6000, 200000, 600000, 70000000 };
	int file = open(name, O_CREAT | O_RDWR, 0644), copy;
	char *map;

	for (int i = 0; i < COUNT(places); i++)
		may(pwrite(file, buffer, 1 + rand() % sizeof(buffer), places[i]));
	fsync(file);
	posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED);
	for (int i = COUNT(places) - 1; i >= 0; i--) {
		may(pread(file, buffer, 9000, places[i] + 500));
		may(pwrite(file, buffer, 10, places[i] + 20001));
		may(ftruncate(file, places[i] + 1500));
	}
	may(ftruncate(file, 30000));
	map = mmap(NULL, 30000, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
	if (map != MAP_FAILED) {
		memset(map + 100, 7, 20000);
		msync(map, 30000, MS_SYNC);
		munmap(map, 30000);
	}
	fdatasync(file);
	fchmod(file, 0600);
	may(fchown(file, 5, 6));
	futimens(file, NULL);
	inquire(name);

	copy = open("copy", O_CREAT | O_WRONLY | O_TRUNC | O_SYNC, 0644);
	sendfile(copy, file, &(off_t){ 0 }, 12000);
	close(copy);
	copy = open("copy", O_WRONLY | O_APPEND);
	unlink("copy");
	may(write(copy, buffer, 3000));
	close(copy);
	close(file);
}

static void names(void)
{
	char name[16];
	DIR *listing;
	int file;

	mkdir("one", 0755);
	mkdir("two", 0755);
	mkdir("one/inner", 0755);
	for (int i = 0; i < 70; i++) {
		sprintf(name, "one/%d", i);
		if (i % 10)
			link("one/0", name);
		else
			close(creat(name, 0644));
	}
	listing = opendir("one");
	while (listing && readdir(listing))
		;
	if (listing) {
		fsync(dirfd(listing));
		closedir(listing);
	}
	may(symlink("one/0", "symbolic"));
	may(readlink("symbolic", buffer, 100));
	close(open("symbolic", O_RDONLY));
	mkfifo("pipe", 0600);
	mknod("device", S_IFCHR | 0600, makedev(1, 3));
	rename("one/1", "two/moved");
	rename("one/10", "one/20");
	rename("one/inner", "two/inner");
	mkdir("empty", 0755);
	rename("two/inner", "empty");
	rename("two", "one");
	rmdir("one");
	rmdir("empty");
	mkdir("one", 0755);
	unlink("absent");
	close(creat("a-name-that-is-longer-than-any-of-the-three-formats-has-room-for", 0644));
	for (int i = 30; i < 70; i++) {
		sprintf(name, "one/%d", i);
		unlink(name);
	}
	file = open(".", O_TMPFILE | O_RDWR, 0600);
	may(write(file, buffer, 2000));
	close(file);
	inquire(".");
}

int main(int argc, char **argv)
{
	if (argc != 3)
		errx(2, "usage: files DIRECTORY SEED");
	srand(atoi(argv[2]));
	must(mkdir(argv[1], 0755));
	must(chdir(argv[1]));
	contents("first");
	names();
	contents("second");
	may(truncate("first", 0));
	return 0;
}
