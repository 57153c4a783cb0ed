// SPDX-License-Identifier: GPL-2.0-only
/*
 * Emulating a compartment's store to shared memory. A key cannot allow such a store,
 * because a key covers a page and a grant covers a few bytes. This knows the integer
 * instructions that write memory. The arithmetic is left to the CPU, and a locked
 * instruction stays atomic.
 */
#include <linux/io.h>
#include <linux/string.h>
#include <linux/uaccess.h>
#include <asm/insn-eval.h>
#include <asm/insn.h>

#include "compartments.h"

#define ARITHMETIC_FLAGS (X86_EFLAGS_CF | X86_EFLAGS_PF | X86_EFLAGS_AF | X86_EFLAGS_ZF | \
			  X86_EFLAGS_SF | X86_EFLAGS_OF)

/* The first three rows are in the order of their encodings. */
enum operation {
	ADD, OR, ADC, SBB, AND, SUB, XOR, CMP,
	ROL, ROR, RCL, RCR, SHL, SHR, SAL, SAR,
	BT, BTS, BTR, BTC,
	INC, DEC, NOT, NEG, MOV, XCHG, XADD, CMPXCHG, CMPXCHG16,
	UNKNOWN,
};

struct store {
	enum operation operation;
	unsigned long address;
	int size;
	u64 operand;
	void *reg;		/* the register operand, if the instruction writes it */
	bool is_locked;
};

static u64 load(const void *from, int size)
{
	switch (size) {
	case 1:
		return READ_ONCE(*(u8 *)from);
	case 2:
		return READ_ONCE(*(u16 *)from);
	case 4:
		return READ_ONCE(*(u32 *)from);
	default:
		return READ_ONCE(*(u64 *)from);
	}
}

static void save(void *to, int size, u64 value)
{
	switch (size) {
	case 1:
		WRITE_ONCE(*(u8 *)to, value);
		break;
	case 2:
		WRITE_ONCE(*(u16 *)to, value);
		break;
	case 4:
		WRITE_ONCE(*(u32 *)to, value);
		break;
	default:
		WRITE_ONCE(*(u64 *)to, value);
	}
}

static bool replace(void *at, int size, u64 old, u64 new)
{
	switch (size) {
	case 1:
		return cmpxchg((u8 *)at, old, new) == old;
	case 2:
		return cmpxchg((u16 *)at, old, new) == old;
	case 4:
		return cmpxchg((u32 *)at, old, new) == old;
	default:
		return cmpxchg((u64 *)at, old, new) == old;
	}
}

/* Writing 32 bits of a register clears the rest. */
static void set_register(void *reg, int size, u64 value)
{
	save(reg, size == 4 ? 8 : size, value);
}

#define RUN(text)							\
	asm("btl $0, %k[flags]; " text "; pushf; pop %[flags]"		\
	    : [value] "+q" (value), [flags] "+r" (flags) : [operand] "c" (operand) : "cc")

#define RUN_SIZED(mnemonic, b, w, k, q)					\
	do {								\
		if (size == 1)						\
			RUN(mnemonic " " b "%b[value]");		\
		else if (size == 2)					\
			RUN(mnemonic " " w "%w[value]");		\
		else if (size == 4)					\
			RUN(mnemonic " " k "%k[value]");		\
		else							\
			RUN(mnemonic " " q "%q[value]");		\
	} while (0)

#define BINARY(mnemonic) RUN_SIZED(mnemonic, "%%cl,", "%%cx,", "%%ecx,", "%%rcx,")
#define SHIFT(mnemonic)	 RUN_SIZED(mnemonic, "%%cl,", "%%cl,", "%%cl,", "%%cl,")
#define UNARY(mnemonic)	 RUN_SIZED(mnemonic, "", "", "", "")

static u64 calculate(enum operation operation, int size, u64 value, u64 operand,
		     unsigned long *eflags)
{
	unsigned long flags = *eflags;

	switch (operation) {
	case ADD:
	case XADD:
		BINARY("add");
		break;
	case OR:
		BINARY("or");
		break;
	case ADC:
		BINARY("adc");
		break;
	case SBB:
		BINARY("sbb");
		break;
	case AND:
		BINARY("and");
		break;
	case SUB:
		BINARY("sub");
		break;
	case XOR:
		BINARY("xor");
		break;
	case CMP:
		BINARY("cmp");
		break;
	case ROL:
		SHIFT("rol");
		break;
	case ROR:
		SHIFT("ror");
		break;
	case RCL:
		SHIFT("rcl");
		break;
	case RCR:
		SHIFT("rcr");
		break;
	case SAL:
	case SHL:
		SHIFT("shl");
		break;
	case SHR:
		SHIFT("shr");
		break;
	case SAR:
		SHIFT("sar");
		break;
	case INC:
		UNARY("inc");
		break;
	case DEC:
		UNARY("dec");
		break;
	case NEG:
		UNARY("neg");
		break;
	case NOT:
		return ~value;
	case BTS ... BTC:
		*eflags = (*eflags & ~X86_EFLAGS_CF) | (value >> operand & 1);
		if (operation == BTC)
			return value ^ BIT_ULL(operand);
		return operation == BTS ? value | BIT_ULL(operand) : value & ~BIT_ULL(operand);
	default:
		return operand;
	}

	if (operation < ROL || operation > SAR) {
		*eflags = (*eflags & ~ARITHMETIC_FLAGS) | (flags & ARITHMETIC_FLAGS);
	} else if (operand & (size == 8 ? 63 : 31)) {
		unsigned long set = operation < SHL ? X86_EFLAGS_CF | X86_EFLAGS_OF :
						      ARITHMETIC_FLAGS;

		*eflags = (*eflags & ~set) | (flags & set);
	}
	return value;
}

static bool condition_holds(int condition, unsigned long flags)
{
	static const unsigned long masks[] = {
		X86_EFLAGS_OF, X86_EFLAGS_CF, X86_EFLAGS_ZF, X86_EFLAGS_CF | X86_EFLAGS_ZF,
		X86_EFLAGS_SF, X86_EFLAGS_PF, 0, X86_EFLAGS_ZF,
	};
	bool is_less = !(flags & X86_EFLAGS_SF) != !(flags & X86_EFLAGS_OF);

	return (flags & masks[condition / 2] || (condition >= 12 && is_less)) ^ (condition & 1);
}

static bool has_prefix(struct insn *insn, u8 wanted)
{
	insn_byte_t prefix;
	int i;

	for (i = 0; i < ARRAY_SIZE(insn->prefixes.bytes); i++) {
		prefix = insn->prefixes.bytes[i];
		if (prefix == wanted)
			return true;
	}
	return false;
}

static void use_register(struct store *store, struct insn *insn, struct pt_regs *regs)
{
	int number = X86_MODRM_REG(insn->modrm.value);

	/* Without REX, the byte registers 4 to 7 are %ah, %ch, %dh and %bh. */
	if (store->size == 1 && !insn->rex_prefix.nbytes && number >= 4)
		store->reg = (void *)regs + pt_regs_offset(regs, number - 4) + 1;
	else
		store->reg = insn_get_modrm_reg_ptr(insn, regs);
	store->operand = load(store->reg, store->size);
}

static enum operation decode_one_byte(struct store *store, struct insn *insn, struct pt_regs *regs)
{
	int opcode = insn->opcode.bytes[0], extension = X86_MODRM_REG(insn->modrm.value);

	store->size = opcode & 1 ? insn->opnd_bytes : 1;
	store->operand = insn->immediate.value;

	switch (opcode) {
	case 0x00 ... 0x31:
		use_register(store, insn, regs);
		return opcode & 6 ? UNKNOWN : ADD + (opcode >> 3);
	case 0x80:
	case 0x81:
	case 0x83:
		return ADD + extension;
	case 0x86 ... 0x89:
		use_register(store, insn, regs);
		store->is_locked |= opcode < 0x88;
		return opcode < 0x88 ? XCHG : MOV;
	case 0xc6 ... 0xc7:
		return MOV;
	case 0xd0 ... 0xd3:
		store->operand = opcode < 0xd2 ? 1 : regs->cx;
		fallthrough;
	case 0xc0 ... 0xc1:
		return ROL + extension;
	case 0xf6 ... 0xf7:
		return extension == 2 ? NOT : extension == 3 ? NEG : UNKNOWN;
	case 0xfe ... 0xff:
		return extension < 2 ? INC + extension : UNKNOWN;
	}
	return UNKNOWN;
}

static enum operation decode_two_bytes(struct store *store, struct insn *insn, struct pt_regs *regs)
{
	int opcode = insn->opcode.bytes[1], extension = X86_MODRM_REG(insn->modrm.value);
	int bits = 8 * insn->opnd_bytes;

	store->size = insn->opnd_bytes;

	switch (opcode) {
	case 0x90 ... 0x9f:
		store->size = 1;
		store->operand = condition_holds(opcode & 0xf, regs->flags);
		return MOV;
	case 0xab:
	case 0xb3:
	case 0xbb:
		/* A register may name any bit in memory. */
		use_register(store, insn, regs);
		store->address += (sign_extend64(store->operand, bits - 1) & -bits) / 8;
		store->operand &= bits - 1;
		return BT + (opcode >> 3 & 3);
	case 0xba:
		store->operand = insn->immediate.value & (bits - 1);
		return extension > 4 ? BT + extension - 4 : UNKNOWN;
	case 0xb0:
	case 0xc0:
		store->size = 1;
		fallthrough;
	case 0xb1:
	case 0xc1:
		use_register(store, insn, regs);
		return opcode < 0xc0 ? CMPXCHG : XADD;
	case 0xc3:
		use_register(store, insn, regs);
		return MOV;
	case 0xc7:
		store->size = 16;
		return extension == 1 && insn->opnd_bytes == 8 ? CMPXCHG16 : UNKNOWN;
	}
	return UNKNOWN;
}

static void compare_and_exchange_16(void *at, struct pt_regs *regs)
{
	bool is_equal;

	asm volatile("lock cmpxchg16b (%[at])" CC_SET(z)
		     : CC_OUT(z) (is_equal), "+a" (regs->ax), "+d" (regs->dx)
		     : [at] "r" (at), "b" (regs->bx), "c" (regs->cx) : "memory");
	regs->flags = (regs->flags & ~X86_EFLAGS_ZF) | (is_equal ? X86_EFLAGS_ZF : 0);
}

static void perform(const struct store *store, struct pt_regs *regs)
{
	void *at = (void *)store->address;
	int size = store->size;
	unsigned long flags;
	u64 old, new;

	if (store->operation == CMPXCHG16)
		return compare_and_exchange_16(at, regs);
	/* Device memory must not be read. */
	if (store->operation == MOV)
		return save(at, size, store->operand);

	do {
		flags = regs->flags;
		old = load(at, size);
		if (store->operation == CMPXCHG) {
			calculate(CMP, size, regs->ax, old, &flags);
			if (!(flags & X86_EFLAGS_ZF)) {
				set_register(&regs->ax, size, old);
				break;
			}
		}
		new = calculate(store->operation, size, old, store->operand, &flags);
		if (!store->is_locked)
			save(at, size, new);
	} while (store->is_locked && !replace(at, size, old, new));

	regs->flags = flags;
	if (store->operation == XCHG || store->operation == XADD)
		set_register(store->reg, size, old);
}

static u64 read_port(u16 port, int size)
{
	return size == 1 ? inb(port) : size == 2 ? inw(port) : inl(port);
}

/* Emulate ins, movs or stos. A rep is done many elements at a time, unless it runs backwards. */
static bool emulate_string(struct domain *domain, struct pt_regs *regs, struct insn *insn)
{
	int opcode = insn->opcode.bytes[0], size = opcode & 1 ? insn->opnd_bytes : 1;
	long step = regs->flags & X86_EFLAGS_DF ? -size : size;
	bool is_repeated = insn_has_rep_prefix(insn);
	bool is_input = (opcode & ~1) == 0x6c, is_copy = (opcode & ~1) == 0xa4;
	unsigned long count = is_repeated && step > 0 ? min(regs->cx, PAGE_SIZE) : 1, i;

	if (insn->addr_bytes != 8 || has_prefix(insn, 0x64) || has_prefix(insn, 0x65) ||
	    (is_input && size == 8))
		return false;

	bulkhead_check_store(domain, regs->di, count * size, regs->ip);
	if (is_copy) {
		/* A copy that reads what it has just written goes one element at a time. */
		if (regs->di - regs->si < count * size)
			count = 1;
		if (copy_from_kernel_nofault((void *)regs->di, (void *)regs->si, count * size))
			return false;
	} else if (is_input) {
		for (i = 0; i < count; i++)
			save((void *)regs->di + i * size, size, read_port(regs->dx, size));
	} else if (size == 1) {
		memset((void *)regs->di, regs->ax, count);
	} else {
		for (i = 0; i < count; i++)
			save((void *)regs->di + i * size, size, regs->ax);
	}

	regs->di += count * step;
	regs->si += is_copy ? count * step : 0;
	regs->cx -= is_repeated ? count : 0;
	if (!is_repeated || !regs->cx)
		regs->ip += insn->length;
	return true;
}

/* Check the store in @code and make it. Returns false if the instruction is unknown. */
bool bulkhead_emulate_store(struct domain *domain, struct pt_regs *regs, const u8 *code,
			    unsigned long fault_address)
{
	struct store store = { };
	struct insn insn;
	int opcode;

	if (insn_decode(&insn, code, MAX_INSN_SIZE, INSN_MODE_64) || insn.vex_prefix.nbytes)
		return false;
	opcode = insn.opcode.bytes[0];
	if ((opcode & ~1) == 0x6c || (opcode & ~1) == 0xa4 || (opcode & ~1) == 0xaa)
		return emulate_string(domain, regs, &insn);
	if (!insn.modrm.nbytes || X86_MODRM_MOD(insn.modrm.value) == 3)
		return false;

	store.address = (unsigned long)insn_get_addr_ref(&insn, regs);
	store.is_locked = has_prefix(&insn, 0xf0);
	store.operation = opcode == 0x0f ? decode_two_bytes(&store, &insn, regs) :
					   decode_one_byte(&store, &insn, regs);
	if (store.operation == UNKNOWN || fault_address - store.address >= store.size)
		return false;

	if (store.size == sizeof(long) && store.operation >= MOV)
		bulkhead_check_value(domain, store.address, store.operand, regs->ip);
	else
		bulkhead_check_store(domain, store.address, store.size, regs->ip);
	perform(&store, regs);
	regs->ip += insn.length;
	return true;
}
