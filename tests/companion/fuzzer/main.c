/*
 * fuzzer FIRST_SEED MACHINES SECONDS, in a directory with the files of struct genuine.
 *
 * Each seed boots a machine, in a process of its own. A round is either one request or many by
 * all CPUs at once, and the invariants are checked after each. The seed fixes the requests that
 * are drawn, but not how threads interleave. The run ends at the first finding or limit.
 */
#include <pthread.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "fuzzer.h"

#define PHASES 60
#define PATIENCE_SECONDS 600

struct genuine genuine;
__thread unsigned int this_cpu;

static __thread u64 state, scheduler;
static u64 seed, kinds;

u64 random_word(void)
{
	u64 word = state += 0x9e3779b97f4a7c15;

	word = (word ^ word >> 30) * 0xbf58476d1ce4e5b9;
	word = (word ^ word >> 27) * 0x94d049bb133111eb;
	return word ^ word >> 31;
}

void interleave(void)
{
	scheduler *= 0xd1342543de82ef95;
	if (scheduler && !(scheduler >> 61))
		sched_yield();
}

void finding(const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	dprintf(STDOUT_FILENO, "finding with seed %llu: ", seed);
	vdprintf(STDOUT_FILENO, format, arguments);
	dprintf(STDOUT_FILENO, "\n");
	_exit(1);
}

static void *run_cpu(void *word)
{
	state = (u64)word;
	scheduler = state | 1;
	this_cpu = state % NR_CPUS;
	for (int n = 0; n < 600; n++)
		random_request(kinds);
	return NULL;
}

static void run_threads(void)
{
	pthread_t threads[NR_CPUS];

	for (int cpu = 0; cpu < NR_CPUS; cpu++)
		pthread_create(&threads[cpu], NULL, run_cpu, (void *)((random_word() >> 2) * NR_CPUS + cpu));
	for (int cpu = 0; cpu < NR_CPUS; cpu++)
		pthread_join(threads[cpu], NULL);
}

static void run_machine(void)
{
	state = seed << 32;
	alarm(PATIENCE_SECONDS);
	boot();
	for (int phase = 0; phase < PHASES; phase++) {
		/* A few kinds of request at a time get further than all together. */
		kinds = random_word() | (one_in(2) ? random_word() : 0);
		for (int n = below(phase < 8 ? 8 : 2); n; n--)
			load_module();
		check_invariants();
		if (one_in(2))
			run_threads();
		for (int n = 0; n < 8; n++) {
			check_invariants();
			this_cpu = below(NR_CPUS);
			for (int requests = 1 << below(8); requests; requests--)
				random_request(kinds);
		}
	}
	check_invariants();
}

static size_t read_file(const char *name, void *buffer, size_t size)
{
	FILE *file = fopen(name, "rb");

	require(file, "cannot read %s", name);
	size = fread(buffer, 1, size, file);
	fclose(file);
	return size;
}

#define read_part(part) read_file(#part, genuine.part, sizeof(genuine.part))

int main(int count, char **arguments)
{
	time_t start = time(NULL);
	int status = 0;

	require(count == 4, "usage: fuzzer FIRST_SEED MACHINES SECONDS");
	genuine.file_size = read_part(file);
	genuine.key_size = read_part(modulus);
	read_part(signature);
	read_part(text);
	read_part(is_free);
	tally = mmap(NULL, sizeof(*tally), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

	for (seed = atoll(arguments[1]); tally->machines < atoll(arguments[2]) &&
	     time(NULL) - start < atoll(arguments[3]); seed++, tally->machines++) {
		if (!fork()) {
			run_machine();
			exit(0);
		}
		wait(&status);
		require(!status, "the machine ended with status %#x", status);
	}

	printf("machines: %llu\nrefused: %llu\n", tally->machines, tally->refused);
	for (int request = 0; request < NR_REQUESTS; request++)
		if (tally->granted[request])
			printf("%d: %llu\n", request, tally->granted[request]);
	return 0;
}
