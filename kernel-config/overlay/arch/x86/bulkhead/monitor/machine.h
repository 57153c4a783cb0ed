/* SPDX-License-Identifier: GPL-2.0-only */
/* The instructions that C does not have. A build as a user program replaces this file. */
#ifndef _BULKHEAD_MACHINE_H
#define _BULKHEAD_MACHINE_H

#include <asm/invpcid.h>
#include <asm/io.h>
#include <asm/processor.h>

static inline void fill_bytes(void *to, u8 byte, size_t size)
{
	asm volatile("rep stosb" : "+D" (to), "+c" (size) : "a" (byte) : "memory");
}

static inline void zero_words(void *to, size_t count)
{
	asm volatile("rep stosq" : "+D" (to), "+c" (count) : "a" (0UL) : "memory");
}

static inline void copy_bytes(void *to, const void *from, size_t size)
{
	asm volatile("rep movsb" : "+D" (to), "+S" (from), "+c" (size) : : "memory");
}

static inline void copy_words(void *to, const void *from, size_t count)
{
	asm volatile("rep movsq" : "+D" (to), "+S" (from), "+c" (count) : : "memory");
}

static inline void invalidate_page(unsigned long address)
{
	asm volatile("invlpg (%0)" : : "r" (address) : "memory");
}

/* Devices need not snoop the caches. Afterwards those agree with memory. */
static inline void write_back(const void *start, size_t size)
{
	for (size_t done = 0; done < size; done += L1_CACHE_BYTES)
		asm volatile("mfence; clflush (%0); mfence" : : "r" (start + done) : "memory");
}

static inline void __noreturn halt_for_good(void)
{
	for (;;)
		asm volatile("hlt");
}

/* entry.S */
void monitor_write_cr4(unsigned long value);
void monitor_write_msr(u32 msr, u32 value);

#endif /* _BULKHEAD_MACHINE_H */
