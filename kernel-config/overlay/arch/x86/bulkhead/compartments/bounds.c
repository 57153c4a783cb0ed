// SPDX-License-Identifier: GPL-2.0-only
/*
 * The imports that write a length which no clause can state. A compartment with a key calls
 * them with its own rights. For one that is held by checks, the length is worked out here.
 */
#include <linux/bitmap.h>
#include <linux/ctype.h>
#include <linux/string.h>

#include "services.h"

#define STRING(call, number)	((char *)argument((call)->frame, number))
#define COUNT(call, number)	((unsigned int)argument((call)->frame, number))

static void check(struct call *call, const void *start, size_t size)
{
	if (start)
		bulkhead_check_store(call->domain, (unsigned long)start, size, call->frame->ip);
}

static void *write_within(struct call *call, const void *start, size_t size)
{
	check(call, start, size);
	return as_usual(call);
}

static void *serve_copy(struct call *call)
{
	return write_within(call, STRING(call, 0), strlen(STRING(call, 1)) + 1);
}

static void *append(struct call *call, size_t most)
{
	return write_within(call, strchr(STRING(call, 0), '\0'), strnlen(STRING(call, 1), most) + 1);
}

static void *serve_strcat(struct call *call)
{
	return append(call, SIZE_MAX);
}

static void *serve_strncat(struct call *call)
{
	return append(call, argument(call->frame, 2));
}

static void *serve_strlcat(struct call *call)
{
	return append(call, argument(call->frame, 2) - strlen(STRING(call, 0)) - 1);
}

static void *serve_strsep(struct call *call)
{
	char **rest = (void *)STRING(call, 0);

	check(call, rest, sizeof(*rest));
	return write_within(call, *rest ? strpbrk(*rest, STRING(call, 1)) : NULL, 1);
}

/* strim() also writes the NUL that is there already. */
static void *serve_in_place(struct call *call)
{
	size_t length = strlen(STRING(call, 0));

	return write_within(call, STRING(call, 0), length ? length + 1 : 0);
}

static void *serve_padded(struct call *call)
{
	return write_within(call, STRING(call, 0), argument(call->frame, 1));
}

static void *serve_gang(struct call *call)
{
	return write_within(call, STRING(call, 1), COUNT(call, 3) * sizeof(void *));
}

static void *serve_utf8(struct call *call)
{
	unsigned int point = COUNT(call, 0);
	int length = 1 + (point > 0x7f) + (point > 0x7ff) + (point > 0xffff);

	return write_within(call, STRING(call, 1), clamp((int)COUNT(call, 2), 0, length));
}

static void *serve_bitmap(struct call *call)
{
	return write_within(call, STRING(call, 0), bitmap_size(COUNT(call, call->service->size)));
}

static void *serve_bits(struct call *call)
{
	size_t first = BIT_WORD(COUNT(call, 1)) * sizeof(long);

	return write_within(call, STRING(call, 0) + first,
			    bitmap_size((size_t)COUNT(call, 1) + COUNT(call, 2)) - first);
}

/* How much the conversion at *@format may write, if it reads from @input. */
static size_t converted_size(const char **format, const char *input)
{
	size_t width = 0, size = sizeof(int);
	const char *at = *format;

	for (; isdigit(*at); at++)
		width = 10 * width + *at - '0';
	for (; *at == 'h'; at++)
		size /= 2;
	for (; _tolower(*at) == 'l' || *at == 'z'; at++)
		size = sizeof(long);

	*format = *at == '[' ? strchrnul(at, ']') : at;
	if (*at == 'c')
		return strnlen(input, width ?: 1);
	if (*at == 's' || *at == '[')
		return strnlen(input, width ?: SIZE_MAX) + 1;
	return *at && *at != '%' ? size : 0;
}

static void *serve_sscanf(struct call *call)
{
	const unsigned long *words = call->stack_arguments;
	const char *format = STRING(call, 1);
	unsigned int number = 2;
	size_t size;

	while ((format = strchr(format, '%')) && *++format) {
		if (*format == '%' || *format == '*') {
			format++;
			continue;
		}
		size = converted_size(&format, STRING(call, 0));
		if (number < NR_ARGUMENTS)
			check(call, STRING(call, number), size);
		else if (number < NR_ARGUMENTS + STACK_ARGUMENTS)
			check(call, (void *)words[number - NR_ARGUMENTS], size);
		number++;
	}
	return as_usual(call);
}

/* @size is the position of a bitmap's length. */
const struct service bulkhead_bounded_services[] = {
	{ "strcpy", serve_copy },
	{ "strcat", serve_strcat },
	{ "strncat", serve_strncat },
	{ "strlcat", serve_strlcat },
	{ "strsep", serve_strsep },
	{ "strim", serve_in_place },
	{ "strreplace", serve_in_place },
	{ "memcpy_and_pad", serve_padded },
	{ "sscanf", serve_sscanf },
	{ "radix_tree_gang_lookup", serve_gang },
	{ "utf32_to_utf8", serve_utf8 },
	{ "__bitmap_and", serve_bitmap, 3 },
	{ "__bitmap_or", serve_bitmap, 3 },
	{ "__bitmap_xor", serve_bitmap, 3 },
	{ "__bitmap_andnot", serve_bitmap, 3 },
	{ "bitmap_cut", serve_bitmap, 4 },
	{ "__bitmap_set", serve_bits },
	{ "__bitmap_clear", serve_bits },
	{ }
};
