/* SPDX-License-Identifier: GPL-2.0-only */
/* Gather the monitor into the two sections that asm/bulkhead.lds.h places. */
SECTIONS
{
	.text..bulkhead : { *(.text .text.*) } = 0xcccccccc
	.data..bulkhead : { *(.data .data.* .rodata .rodata.* .bss .bss.*) }
}
