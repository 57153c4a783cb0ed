/* A small machine on which the monitor runs as part of a user program. A thread is a CPU. */
#include <stdio.h>
#include <stdlib.h>

#include "monitor/monitor.h"

#define NR_CPUS 3
#define NR_COMPARTMENTS 13

/* Frames. The last two blocks can be huge pages, unless one of their few loose frames is taken. */
#define NR_FRAMES 2048
#define POOL 256
#define POOL_SIZE 48
#define BOOT_FRAMES 400
#define LOOSE 512
#define LOOSE_SIZE 96
#define DEVICE_MEMORY (LOOSE + AREA_PAGES - 1)
#define IOMMU_FRAME (NR_FRAMES + 5)

/* Addresses. The module area's pages start with the loose frames. */
#define DIRECT_MAP 0x10000000UL
#define KERNEL_TEXT 0x3fe00000UL
#define TEXT_PAGES 3 /* the last is never patched */
#define IOMMU_REGISTERS (KERNEL_TEXT + 8 * PAGE_SIZE)
#define AREA_PAGES 40

/* The kernel's text has a nop every so often. They are by turns a key, a call, and no site. */
#define SITE_SPACING 195
#define KEY_DISTANCE 0x40

struct frame_set { bool has[NR_FRAMES]; };

/* What a CPU or the IOMMU may have cached, since it last flushed. */
struct tlb {
	struct frame_set writable;
	u8 table_types[NR_FRAMES];
};

/* The one module that has a signature. Its text, and which bytes of that loading may change. */
struct genuine {
	u8 file[3 * PAGE_SIZE], signature[LONGEST_SIGNATURE], modulus[LONGEST_SIGNATURE];
	u8 text[2 * PAGE_SIZE], is_free[2 * PAGE_SIZE];
	size_t file_size, key_size;
};

/* main.c */
extern struct genuine genuine;
extern __thread unsigned int this_cpu;
u64 random_word(void);
void __noreturn __attribute__((format(printf, 1, 2))) finding(const char *format, ...);

#define below(limit) (random_word() % (limit))
#define one_in(odds) (!below(odds))
#define require(condition, ...) ((condition) ? (void)0 : finding(__VA_ARGS__))

/* boot.c */
extern unsigned long data_frame, root_table_frame, irq_table_frame;
extern u8 first_text[TEXT_PAGES * PAGE_SIZE], first_types[NR_FRAMES];
extern bool retires_tables;
void boot(void);

/* machine.c */
extern struct tlb tlbs[NR_CPUS], iotlb;
void start_machine(void);
void kernel_store(unsigned long address, const void *bytes, size_t size);

/* requests.c */
#define NR_REQUESTS (BULKHEAD_RESUME + 1)
struct tally { u64 granted[NR_REQUESTS], refused, machines; };
extern struct tally *tally;
void random_request(u64 kinds);
void load_module(void);

/* invariants.c */
void check_invariants(void);
