/* What the monitor takes from the kernel's headers and from the CPU, for a user program. */
#include <assert.h>
#include <errno.h>
#include <limits.h>
#include <sched.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <openssl/sha.h>

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef unsigned __int128 u128;
typedef signed char s8;
typedef int s32;

#define CONFIG_BULKHEAD_SELFTEST 1
#define CONFIG_BPF_JIT 1
#define CONFIG_MODULE_UNLOAD 1
#define IS_ENABLED(option) option

#define __aligned(size) __attribute__((aligned(size)))
#define ____cacheline_aligned __aligned(64)
#define __noreturn __attribute__((noreturn))
#define noinline __attribute__((noinline))
#define __iomem
#define likely(x) (x)
#define unlikely(x) (x)
#define sizeof_field(type, field) sizeof(((type *)0)->field)
#define ARRAY_SIZE(array) (sizeof(array) / sizeof(*(array)))
#define BIT(n) (1UL << (n))
#define BIT_ULL(n) (1ULL << (n))
#define GENMASK_ULL(high, low) (~0ULL << (low) & ~0ULL >> (63 - (high)))
#define U8_MAX UINT8_MAX
#define U32_MAX UINT32_MAX
#define U64_MAX UINT64_MAX
#define min(a, b) ((a) < (b) ? (a) : (b))
#define DIV_ROUND_UP(n, d) (((n) + (d) - 1) / (d))
#define ALIGN(n, to) (((n) + (to) - 1) & ~((u64)(to) - 1))
#define round_up ALIGN
#define round_down(n, to) ((n) & ~((u64)(to) - 1))
#define __fls(word) (63 - __builtin_clzll(word))

typedef struct { int counter; } atomic_t;
typedef struct { long counter; } atomic64_t;

#define READ_ONCE(x) __atomic_load_n(&(x), __ATOMIC_ACQUIRE)
#define WRITE_ONCE(x, value) __atomic_store_n(&(x), value, __ATOMIC_RELEASE)
#define smp_load_acquire(p) READ_ONCE(*(p))
#define smp_store_release(p, value) WRITE_ONCE(*(p), value)
#define arch_xchg(p, value) (interleave(), __atomic_exchange_n(p, value, __ATOMIC_SEQ_CST))
#define arch_cmpxchg(p, old, new) (interleave(), __sync_val_compare_and_swap(p, old, new))
#define arch_try_cmpxchg(p, old, new) \
	(interleave(), __atomic_compare_exchange_n(p, old, new, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST))
#define arch_try_cmpxchg128 arch_try_cmpxchg
#define arch_atomic_read(v) READ_ONCE((v)->counter)
#define arch_atomic_set(v, value) WRITE_ONCE((v)->counter, value)
#define raw_atomic_read_acquire arch_atomic_read
#define raw_atomic_set_release arch_atomic_set
#define arch_atomic_fetch_add(n, v) (interleave(), __sync_fetch_and_add(&(v)->counter, n))
#define arch_atomic_sub(n, v) (interleave(), (void)__sync_fetch_and_sub(&(v)->counter, n))
#define arch_atomic64_sub arch_atomic_sub
#define arch_atomic_cmpxchg(v, old, new) arch_cmpxchg(&(v)->counter, old, new)
#define arch_atomic_try_cmpxchg(v, old, new) arch_try_cmpxchg(&(v)->counter, old, new)
#define cpu_relax sched_yield

/* Now and then this lets another thread run, so that races need no second core. */
void interleave(void);

#define PAGE_SHIFT 12
#define PAGE_SIZE (1UL << PAGE_SHIFT)
#define PAGE_MASK (~(PAGE_SIZE - 1))
#define PGDIR_SHIFT 39
#define PTRS_PER_PGD 512
#define PTRS_PER_PMD 512
#define PTRS_PER_PTE 512
#define _PAGE_PRESENT BIT_ULL(0)
#define _PAGE_RW BIT_ULL(1)
#define _PAGE_USER BIT_ULL(2)
#define _PAGE_ACCESSED BIT_ULL(5)
#define _PAGE_BIT_DIRTY 6
#define _PAGE_DIRTY BIT_ULL(6)
#define _PAGE_PSE BIT_ULL(7)
#define _PAGE_BIT_SAVED_DIRTY 58
#define _PAGE_BIT_PKEY_BIT0 59
#define _PAGE_BIT_PKEY_BIT3 62
#define _PAGE_NX BIT_ULL(63)

/* Every sanitizer leaves the lowest 2 GiB to the program. */
unsigned long in_kernel_half(unsigned long address);
#define kernel_address in_kernel_half
#define MODULES_VADDR 0x40000000UL
#define MODULES_END 0x40200000UL

#define R_X86_64_64 1
#define R_X86_64_PC64 24
#define GDT_ENTRY_TLS_MIN 12
#define GDT_ENTRY_TLS_ENTRIES 3
#define X86_CR4_PGE 0x80
#define X86_PF_PROT 1
#define X86_PF_WRITE 2
#define X86_PF_PK 0x20
#define APIC_BASE_MSR 0x800
#define APIC_ICR 0x300
#define APIC_DEST_ALLBUT 0xc0000
#define APIC_DM_NMI 0x400

enum bulkhead_run_kind { BULKHEAD_CLEARS, BULKHEAD_WRPROTECTS, BULKHEAD_SETS, BULKHEAD_RUN_KINDS };

struct desc_ptr { u16 size; unsigned long address; };
struct pcpu_hot { char before[12]; int cpu_number; };
struct __attribute__((packed)) alt_instr { u32 offsets_and_flags[3]; u8 instrlen, replacementlen; };

static inline u32 get_unaligned_le32(const void *p) { u32 v; memcpy(&v, p, 4); return v; }
static inline void put_unaligned_le32(u32 v, void *p) { memcpy(p, &v, 4); }

#define SHA256_DIGEST_SIZE 32
struct sha256_state { SHA256_CTX context; };
#define sha256_init(state) SHA256_Init(&(state)->context)

/* machine.c has these in place of monitor/machine.h. */
#define _BULKHEAD_MACHINE_H
void fill_bytes(void *to, u8 byte, size_t size);
void zero_words(void *to, size_t count);
void copy_bytes(void *to, const void *from, size_t size);
void copy_words(void *to, const void *from, size_t count);
void invalidate_page(unsigned long address);
void __noreturn halt_for_good(void);
void monitor_write_cr4(unsigned long value);
void invpcid_flush_all_nonglobals(void);
u32 readl(void *address);
void writel(u32 value, void *address);
#define write_back(start, size) ((void)(start))
#define native_read_cr4() 0
#define monitor_write_msr(msr, value) ((void)0)
#define inb(port) 0xff
#define outb(byte, port) ((void)(byte))
