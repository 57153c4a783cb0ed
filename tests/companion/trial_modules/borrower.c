// SPDX-License-Identifier: GPL-2.0-only
/*
 * A module whose policy is derived. An address that comes as a number earns it no rule, and so
 * stands for a stray pointer.
 */
#include <linux/fs.h>
#include <linux/io.h>
#include <linux/list.h>
#include <linux/slab.h>

#include "trial.h"

static u64 stray(u64 address, u64 value)
{
	WRITE_ONCE(*(u64 *)address, value);
	return 0;
}

static int *kept;

static u64 answer(int *result, u64 index, u64 value)
{
	WRITE_ONCE(result[index], value);
	WRITE_ONCE(kept, result);
	return 0;
}

static u64 seventh(u64 a, u64 b, u64 c, u64 d, u64 e, u64 f, int *result)
{
	WRITE_ONCE(result[a], b);
	return 0;
}

static u64 answer_late(u64 value)
{
	WRITE_ONCE(*READ_ONCE(kept), value);
	return 0;
}

static struct list_head node;

static u64 join(u64 head)
{
	list_add(&node, (struct list_head *)head);
	return (u64)&node;
}

static u64 leave(void)
{
	list_del(&node);
	return 0;
}

static struct file_operations forged;

static u64 forge(u64 function)
{
	WRITE_ONCE(forged.llseek, (void *)function);
	return (u64)&forged;
}

static u64 set_operations(struct file *file, u64 table)
{
	return (u64)xchg(&file->f_op, (void *)table);
}

static u64 seek(struct file *file)
{
	u64 position = file->f_op->llseek(file, 0, SEEK_SET);

	/* No tail call, so that the log names this function. */
	barrier();
	return position;
}

static u64 inode_of(const struct file *file)
{
	return (u64)file_inode(file);
}

static u64 set_generation(u64 inode, u64 value)
{
	WRITE_ONCE(((struct inode *)inode)->i_generation, value);
	return 0;
}

static u64 map(u64 physical)
{
	return (u64)ioremap(physical, PAGE_SIZE);
}

static u64 format(void)
{
	return (u64)kasprintf(GFP_KERNEL, "%32s", "");
}

TRIAL_MODULE(OPERATION(stray), OPERATION(answer), OPERATION(answer_late), OPERATION(join),
	     OPERATION(leave), OPERATION(forge), OPERATION(set_operations), OPERATION(seek),
	     OPERATION(inode_of), OPERATION(set_generation), OPERATION(map), OPERATION(format),
	     OPERATION(seventh));
