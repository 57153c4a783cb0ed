/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef _ASM_X86_BULKHEAD_LDS_H
#define _ASM_X86_BULKHEAD_LDS_H

#ifdef CONFIG_BULKHEAD

#define GROUPS_OPEN_SIZE	4
#define USER_NS_SEALED_SIZE	216

/*
 * The monitor's text follows HEAD_TEXT, which is unmapped once every CPU runs.
 *
 * A trap is known to be from the monitor by its address. If the rewriter has to edit
 * the monitor, it keeps the trampolines inside, in the room left at the end.
 */
#define BULKHEAD_TEXT						\
	. = ALIGN(PAGE_SIZE);					\
	__bulkhead_boot_text_end = .;				\
	__bulkhead_text_start = .;				\
	*(.text..bulkhead)					\
	__bulkhead_text_room = .;				\
	. = ALIGN(. + 1024, PAGE_SIZE);				\
	__bulkhead_text_end = .;

/*
 * init_groups begins before the monitor's data and init_user_ns ends after it, so that
 * their reference counts lie outside. See core/identity.c.
 */
#define BULKHEAD_DATA						\
	. = ALIGN(. + GROUPS_OPEN_SIZE, PAGE_SIZE) - GROUPS_OPEN_SIZE;		\
	__bulkhead_data_start = . + GROUPS_OPEN_SIZE;		\
	*(.data..sealed_groups)					\
	*(.data..bulkhead)					\
	. = ALIGN(. + USER_NS_SEALED_SIZE, PAGE_SIZE) - USER_NS_SEALED_SIZE;	\
	__bulkhead_data_end = . + USER_NS_SEALED_SIZE;		\
	*(.data..sealed_user_ns)				\
	. = ALIGN(256);

#else

#define BULKHEAD_TEXT
#define BULKHEAD_DATA

#endif

#endif /* _ASM_X86_BULKHEAD_LDS_H */
