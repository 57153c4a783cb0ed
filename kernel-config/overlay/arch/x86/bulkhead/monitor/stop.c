// SPDX-License-Identifier: GPL-2.0-only
/*
 * Stopping the machine. panic() would run code that the kernel can redirect, on a CPU that
 * may have lost its protection, so the monitor writes to the serial port itself.
 */
#include <linux/serial_reg.h>
#include <asm/apicdef.h>

#include "monitor.h"
#include "../shared/landing.h"

#define NMI_TO_OTHERS	(APIC_DEST_ALLBUT | APIC_DM_NMI)
#define UART_PATIENCE	100000

bool bulkhead_stopped;
u16 bulkhead_serial_port;
u32 *bulkhead_xapic_icr;

/* %0 and %1 stand for the two values. */
static const char reasons[][48] = {
	[BULKHEAD_STOP_ENTER]	= "a wrong write of %0 on entering the monitor",
	[BULKHEAD_STOP_LEAVE]	= "a wrong write of %0 on leaving the monitor",
	[BULKHEAD_STOP_PKRS]	= "a write of %0 to PKRS",
	[BULKHEAD_STOP_CR0]	= "a write of %0 to CR0",
	[BULKHEAD_STOP_CR4]	= "a write of %0 to CR4",
	[BULKHEAD_STOP_MSR]	= "a write of %0 to MSR %1",
	[BULKHEAD_STOP_TRAP]	= "trap %0 in the monitor, at %1",
	[BULKHEAD_STOP_IOMMU]	= "an IOMMU rejected the invalidation %0 %1",
};

static void put(char c)
{
	unsigned int tries = UART_PATIENCE;

	while (--tries && !(inb(bulkhead_serial_port + UART_LSR) & UART_LSR_THRE))
		cpu_relax();
	outb(c, bulkhead_serial_port + UART_TX);
}

static void put_hex(u64 value)
{
	int shift = value ? __fls(value) & ~3 : 0;

	put('0');
	put('x');
	for (; shift >= 0; shift -= 4)
		put("0123456789abcdef"[value >> shift & 15]);
}

static void say(const char *text, u64 first, u64 second)
{
	for (; *text; text++)
		if (*text == '%')
			put_hex(*++text == '0' ? first : second);
		else
			put(*text);
}

/* Other CPUs come here at their next trap or request, and the first again if its NMI faults. */
void monitor_stop(struct monitor_cpu *cpu, u64 reason, u64 first, u64 second)
{
	static struct monitor_cpu *speaker;
	static u64 why[3];

	if (!arch_xchg(&bulkhead_stopped, true)) {
		why[0] = reason < ARRAY_SIZE(reasons) ? reason : BULKHEAD_STOP_ENTER;
		why[1] = reason == BULKHEAD_STOP_TRAP ? first / VECTOR_SIZE : first;
		why[2] = reason == BULKHEAD_STOP_MSR ? (u32)second : second;
		WRITE_ONCE(speaker, cpu);
		if (bulkhead_xapic_icr)
			WRITE_ONCE(*bulkhead_xapic_icr, NMI_TO_OTHERS);
		else
			monitor_write_msr(APIC_BASE_MSR + (APIC_ICR >> 4), NMI_TO_OTHERS);
	}
	if (READ_ONCE(speaker) == cpu) {
		say("\r\nbulkhead: CPU %0 stopped the machine: ", cpu->id, 0);
		say(reasons[why[0]], why[1], why[2]);
		say("\r\n", 0, 0);
		WRITE_ONCE(speaker, NULL);
	}
	halt_for_good();
}
