// SPDX-License-Identifier: GPL-2.0-only
/* Fork and exec. Private pages must part, and shared ones must not. */
#include "stress.h"

#define CHILDREN	4
#define SIZE		(200 * PAGE)	/* more than one batch of updates */

/* What the children exec. */
void pattern(unsigned int seed, const char *unused)
{
	char page[PAGE];

	fill(page, PAGE, seed);
	expect(write(STDOUT_FILENO, page, PAGE) == PAGE);
}

void processes(unsigned int seed, const char *unused)
{
	char *private = map(SIZE, MAP_PRIVATE), *shared = map(CHILDREN * PAGE, MAP_SHARED);
	int pipes[CHILDREN][2];
	pid_t children[CHILDREN];
	char page[PAGE], number[16];

	for (int i = 0; i < CHILDREN; i++) {
		fill(private, SIZE, seed + i);
		must(pipe(pipes[i]));
		children[i] = must(fork());
		if (!children[i]) {
			expect(holds(private, SIZE, seed + i));
			fill(private, SIZE / 2, ~seed);
			fill(shared + i * PAGE, PAGE, seed + i);
			must(dup2(pipes[i][1], STDOUT_FILENO));
			sprintf(number, "%u", seed + i);
			must(execl("/proc/self/exe", "stress", "pattern", number, NULL));
		}
		must(close(pipes[i][1]));
	}
	for (int i = 0; i < CHILDREN; i++) {
		expect_success(children[i]);
		expect(read(pipes[i][0], page, PAGE) == PAGE && holds(page, PAGE, seed + i));
		expect(holds(shared + i * PAGE, PAGE, seed + i));
	}
	expect(holds(private, SIZE, seed + CHILDREN - 1));
}
