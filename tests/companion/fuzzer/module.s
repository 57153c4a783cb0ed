# A module with one of each thing that loading changes. Its text and its init text take a page each.
	.macro	field table, size, fields:vararg
	.pushsection \table, "a"
	.balign	\size
	.long	\fields
	.popsection
	.endm

	.text
	.fill	0x20, 1, 0x50
	.byte	0xe8
	.long	elsewhere - . - 4
	.org	0x30, 0x51
1:	.byte	0xe9, 1, 2, 3, 4
	field	.return_sites, 4, 1b - .
	.org	0x40, 0x52
1:	.byte	0x0f, 0x1f, 0x44, 0, 0
	field	__jump_table, 8, 1b - ., 1b + 0x40 - ., 0, 0
	.org	0x50, 0x53
1:	.byte	0xe8, 1, 2, 3, 4
	field	.static_call_sites, 8, 1b - ., 0
	.org	0x60, 0x54
	.byte	0xe8, 1, 2, 3, 4
	.org	0x70, 0x55
1:	.byte	0x90, 0x90, 0x90
	field	.altinstructions, 1, 1b - ., 1b - ., 0, 3
	.org	0x80, 0x56
1:	.byte	0xf0
	field	.smp_locks, 4, 1b - .
	.org	0xff0, 0x57

	.section .static_call.text, "ax"
	.balign	8
	.byte	0xc3, 0xcc, 0x90, 0x90, 0x90, 0x0f, 0xb9, 0xcc

	.section .init.text, "ax"
	.fill	0x20, 1, 0x58
