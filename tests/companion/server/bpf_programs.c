// SPDX-License-Identifier: GPL-2.0-only
/*
 * Loads BPF programs whose constants, offsets and jumps would spell privileged sequences,
 * and runs each. It prints "NAME jited|interpreted RESULT". With an argument, a child then
 * keeps them all loaded.
 */
#include <err.h>
#include <linux/bpf.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

#define COUNT(array)	(sizeof(array) / sizeof(*(array)))
#define VALUE_SIZE	0x4000
#define MAP_ARENA	33	/* BPF_MAP_TYPE_ARENA, which older headers lack */

static const uint32_t constants[] = {
	0x300f, 0x300f00, 0x300f0000, 0xe0220f, 0x10010f, 0xc6010f, 0x010f0000, 0xf67a07c4,
	0xf6087a07, 0x300f300f, 0x0f000030,
};
static const int16_t offsets[] = { 0x0f, 0x10f, 0x220f, 0x300f };

static struct bpf_insn code[40000];
static int length, values;
static char verdict[1 << 16];

static int bpf(int command, union bpf_attr attr, const char *what)
{
	int result = syscall(SYS_bpf, command, &attr, sizeof(attr));

	if (result < 0)
		err(1, "%s: %s", what, verdict);
	return result;
}

static void emit(int operation, int to, int from, int offset, uint32_t constant)
{
	code[length++] = (struct bpf_insn){ operation, to, from, offset, constant };
}

static void emit_wide(int to, int kind, uint64_t constant)
{
	emit(BPF_LD | BPF_DW | BPF_IMM, to, kind, 0, constant);
	emit(0, 0, 0, 0, constant >> 32);
}

/* r0 gets a number that the verifier does not know: the packet's length, spread out. */
static void begin(void)
{
	length = 0;
	emit(BPF_ALU64 | BPF_MOV | BPF_X, 6, 1, 0, 0);
	emit(BPF_LDX | BPF_MEM | BPF_W, 0, 6, 0, 0);
	emit_wide(7, 0, 0x9e3779b97f4a7c15);
	emit(BPF_ALU64 | BPF_MUL | BPF_X, 0, 7, 0, 0);
}

/* The result has only 32 bits, so the upper ones are folded in. */
static void leave(void)
{
	emit(BPF_ALU64 | BPF_MOV | BPF_X, 2, 0, 0, 0);
	emit(BPF_ALU64 | BPF_RSH | BPF_K, 2, 0, 0, 32);
	emit(BPF_ALU | BPF_ADD | BPF_X, 0, 2, 0, 0);
	emit(BPF_JMP | BPF_EXIT, 0, 0, 0, 0);
}

static int load(const char *name)
{
	return bpf(BPF_PROG_LOAD, (union bpf_attr){
		.prog_type = BPF_PROG_TYPE_SOCKET_FILTER, .insns = (uintptr_t)code,
		.insn_cnt = length, .license = (uintptr_t)"GPL",
	}, name);
}

static void show(const char *name, unsigned int variant, int program)
{
	char packet[64] = { }, image[64];
	struct bpf_prog_info info = {
		.jited_prog_len = sizeof(image), .jited_prog_insns = (uintptr_t)image
	};
	union bpf_attr run = {
		.test = { .prog_fd = program, .data_in = (uintptr_t)packet, .data_size_in = 64 }
	};

	if (syscall(SYS_bpf, BPF_PROG_TEST_RUN, &run, sizeof(run)))
		err(1, "%s", name);
	/* This asks for the code too, as bpftool does. */
	bpf(BPF_OBJ_GET_INFO_BY_FD,
	    (union bpf_attr){ .info = { program, sizeof(info), (uintptr_t)&info } }, name);
	printf("%s-%#x %s %#x\n", name, variant, info.jited_prog_len ? "jited" : "interpreted",
	       run.test.retval);
}

static void finish(const char *name, unsigned int variant)
{
	leave();
	show(name, variant, load(name));
}

static void arithmetic(uint32_t constant)
{
	const int operations[] = {
		BPF_MOV, BPF_ADD, BPF_SUB, BPF_MUL, BPF_DIV, BPF_MOD, BPF_OR, BPF_AND, BPF_XOR
	};

	begin();
	for (size_t i = 0; i < 2 * COUNT(operations); i++) {
		emit(BPF_ALU64 | BPF_MOV | BPF_X, 3, 0, 0, 0);
		emit((i % 2 ? BPF_ALU : BPF_ALU64) | operations[i / 2], 3, 0, 0, constant);
		emit(BPF_ALU64 | BPF_MUL | BPF_X, 0, 7, 0, 0);
		emit(BPF_ALU64 | BPF_ADD | BPF_X, 0, 3, 0, 0);
	}
	for (int shift = 0; shift <= 32; shift += 8) {
		emit_wide(8, 0, (uint64_t)constant << shift | 1ULL << 63);
		emit(BPF_ALU64 | BPF_ADD | BPF_X, 0, 8, 0, 0);
	}
	/* 0f, and then 01 c6. */
	emit(BPF_ALU64 | BPF_MOV | BPF_X, 2, 0, 0, 0);
	emit(BPF_ALU | BPF_LSH | BPF_K, 2, 0, 0, 15);
	emit(BPF_ALU | BPF_ADD | BPF_X, 2, 0, 0, 0);
	emit(BPF_ALU64 | BPF_XOR | BPF_X, 0, 2, 0, 0);
	finish("arithmetic", constant);
}

static void comparisons(uint32_t constant)
{
	const int conditions[] = { BPF_JEQ, BPF_JGT, BPF_JSLT, BPF_JSET };

	for (size_t i = 0; i < 2 * COUNT(conditions); i++) {
		begin();
		emit((i % 2 ? BPF_JMP32 : BPF_JMP) | conditions[i / 2], 0, 0, 1, constant);
		emit(BPF_ALU64 | BPF_ADD | BPF_K, 0, 0, 0, 1);
		finish((char []){ 'i', 'f', '0' + i, 0 }, constant);
	}
}

static void memory(uint32_t constant)
{
	const int sizes[] = { BPF_B, BPF_H, BPF_W, BPF_DW };

	begin();
	emit_wide(9, BPF_PSEUDO_MAP_VALUE, values);
	/* This aligns the atomic operations. */
	emit(BPF_ALU64 | BPF_ADD | BPF_K, 9, 0, 0, 1);
	for (size_t i = 0; i < COUNT(offsets) * COUNT(sizes); i++) {
		int offset = offsets[i / COUNT(sizes)], size = sizes[i % COUNT(sizes)];

		emit(BPF_STX | BPF_MEM | BPF_DW, 9, 0, offset, 0);
		emit(BPF_ST | BPF_MEM | size, 9, 0, offset, constant);
		emit(BPF_STX | BPF_ATOMIC | BPF_DW, 9, 0, offset, BPF_XOR | BPF_FETCH);
		emit(BPF_LDX | BPF_MEM | size, 3, 9, offset, 0);
		emit(BPF_ALU64 | BPF_ADD | BPF_X, 0, 3, 0, 0);
	}
	finish("memory", constant);
}

/* The jump is taken or not by @condition, over @bytes of x86 code. */
static void jump(int bytes, int condition)
{
	int at;

	begin();
	at = length;
	emit(BPF_JMP | condition, 0, 0, 0, 1);
	for (; bytes % 3; bytes -= 4)
		emit(BPF_ALU64 | BPF_ADD | BPF_K, 0, 0, 0, 3);
	for (; bytes; bytes -= 3)
		emit(BPF_ALU64 | BPF_ADD | BPF_X, 0, 7, 0, 0);
	code[at].off = length - at - 1;
}

static int create(int type, int key_size, int value_size, int entries, int flags)
{
	return bpf(BPF_MAP_CREATE, (union bpf_attr){
		.map_type = type, .key_size = key_size, .value_size = value_size,
		.max_entries = entries, .map_flags = flags,
	}, "a map");
}

/* The JIT patches the jump of a tail call whenever its slot changes. */
static void tail_calls(void)
{
	int table = create(BPF_MAP_TYPE_PROG_ARRAY, 4, 4, 1, 0), slot = 0, caller, callee;

	begin();
	emit(BPF_ALU64 | BPF_MOV | BPF_X, 1, 6, 0, 0);
	emit_wide(2, BPF_PSEUDO_MAP_FD, table);
	emit(BPF_ALU64 | BPF_MOV | BPF_K, 3, 0, 0, slot);
	emit(BPF_JMP | BPF_CALL, 0, 0, 0, BPF_FUNC_tail_call);
	emit(BPF_ALU64 | BPF_MOV | BPF_K, 0, 0, 0, 0x300f);
	leave();
	caller = load("caller");
	show("no-tail-call", 0, caller);

	for (size_t i = 0; i < 3; i++) {
		begin();
		emit(BPF_ALU64 | BPF_XOR | BPF_K, 0, 0, 0, constants[i]);
		leave();
		callee = load("callee");
		bpf(BPF_MAP_UPDATE_ELEM, (union bpf_attr){
			.map_fd = table, .key = (uintptr_t)&slot, .value = (uintptr_t)&callee
		}, "the slot");
		show("tail-call", constants[i], caller);
	}
}

static void subprogram(uint32_t constant)
{
	int at;

	begin();
	emit(BPF_ALU64 | BPF_MOV | BPF_X, 1, 0, 0, 0);
	at = length;
	emit(BPF_JMP | BPF_CALL, 0, BPF_PSEUDO_CALL, 0, 0);
	leave();
	code[at].imm = length - at - 1;
	emit(BPF_ALU64 | BPF_MOV | BPF_K, 0, 0, 0, constant);
	emit(BPF_ALU64 | BPF_ADD | BPF_X, 0, 1, 0, 0);
	finish("subprogram", constant);
}

/* An arena has no page yet, so both accesses fault, and the exception table skips them. */
static void faults(void)
{
	union bpf_attr arena = {
		.map_type = MAP_ARENA, .max_entries = 4, .map_flags = BPF_F_MMAPABLE,
		.map_extra = 1ULL << 44,
	};

	begin();
	emit_wide(1, BPF_PSEUDO_MAP_FD, bpf(BPF_MAP_CREATE, arena, "an arena"));
	emit_wide(8, 0, arena.map_extra);
	emit(BPF_ALU64 | BPF_MOV | BPF_X, 8, 8, 1, 1);		/* addr_space_cast */
	emit(BPF_ST | BPF_MEM | BPF_W, 8, 0, 0x10f, 0x300f);
	emit(BPF_LDX | BPF_MEM | BPF_W, 0, 8, 0x300f, 0);
	emit(BPF_ALU64 | BPF_ADD | BPF_K, 0, 0, 0, 7);
	finish("faults", 0);
}

int main(int argc, char **argv)
{
	FILE *setting = fopen("/proc/sys/net/core/bpf_jit_enable", "r");

	values = create(BPF_MAP_TYPE_ARRAY, 4, VALUE_SIZE, 1, 0);
	for (size_t i = 0; i < COUNT(constants); i++) {
		arithmetic(constants[i]);
		comparisons(constants[i]);
		memory(constants[i]);
		subprogram(constants[i]);
	}
	for (size_t i = 1; i < COUNT(offsets); i++) {
		jump(offsets[i], BPF_JEQ);
		finish("jump-not-taken", offsets[i]);
		jump(offsets[i], BPF_JNE);
		finish("jump", offsets[i]);
	}
	jump(0x10f40, BPF_JNE);
	finish("jump", 0x10f40);
	tail_calls();
	/* The interpreter has no arenas. */
	if (setting && fgetc(setting) != '0')
		faults();

	fflush(stdout);
	if (argc > 1 && !daemon(0, 0))
		pause();
	return 0;
}
