// SPDX-License-Identifier: GPL-2.0-only
/*
 * Deciding whether frozen pages may become a module's text. The monitor gets a frozen copy
 * of the file, whose signature or hash it checks, and lays out its code as the loader does.
 * The pages must hold that code, except where the file says that loading changes it. The
 * file also names the patch sites.
 *
 * Each request takes one bounded step. Any other request on text abandons the work, so
 * what a step has found stays true. The file need not be signed, and is never trusted.
 */
#include <crypto/sha2.h>
#include <linux/elf.h>
#include <linux/unaligned.h>
#include <asm/alternative.h>

#include "monitor.h"

#define STEP_SIZE	(BULKHEAD_TEXT_STEP * PAGE_SIZE)
#define STEP_ROWS	512
#define CODE_FLAGS	(SHF_ALLOC | SHF_EXECINSTR)
#define JUMP_ENTRY_SIZE	16

enum stage { NO_JOB, HASH, VOUCH, PLACE, FILL, COMPARE, SEAL, LIST, DONE };

static struct job {
	enum stage stage;
	unsigned int item;	/* which signer, section or text the stage has come to */
	u64 done;		/* and how far in it */
	u64 file, size;
	struct sha256_state hashing;
	u8 hash[SHA256_DIGEST_SIZE];
	struct text { u64 start, end, compared; } texts[2];	/* the core's, then init's */
} job;

/* A step returns -EAGAIN if there is more to do for this item, or one of these. */
enum { NEXT_ITEM, NEXT_STAGE };

static void *in_file(u64 offset, u64 size)
{
	return offset <= job.size && size <= job.size - offset ? (void *)(job.file + offset) : NULL;
}

static Elf64_Shdr *section_at(unsigned int index)
{
	const Elf64_Ehdr *elf = (void *)job.file;

	if (index >= elf->e_shnum || elf->e_shoff % sizeof(u64))
		return NULL;
	return in_file(elf->e_shoff + index * sizeof(Elf64_Shdr), sizeof(Elf64_Shdr));
}

static void *in_section(const Elf64_Shdr *section, u64 offset, u64 size)
{
	if (!section || offset > section->sh_size || size > section->sh_size - offset)
		return NULL;
	return in_file(section->sh_offset + offset, size);
}

static void *row_of(const Elf64_Shdr *section, u64 index, u64 size)
{
	return section && !(section->sh_offset % sizeof(u64)) ?
	       in_section(section, index * size, size) : NULL;
}

static bool has_name(const Elf64_Shdr *section, const char *name, size_t size)
{
	const Elf64_Shdr *names = section_at(((Elf64_Ehdr *)job.file)->e_shstrndx);
	const char *own = in_section(names, section->sh_name, size);

	return own && same_bytes(own, name, size);
}

#define is_named(section, name)		has_name(section, name, sizeof(name))
#define starts_with(section, name)	has_name(section, name, sizeof(name) - 1)

static bool is_code(const Elf64_Shdr *section)
{
	return section && (section->sh_flags & CODE_FLAGS) == CODE_FLAGS;
}

static struct text *text_of(const Elf64_Shdr *section)
{
	return &job.texts[starts_with(section, ".init") ||
			  (!IS_ENABLED(CONFIG_MODULE_UNLOAD) && starts_with(section, ".exit"))];
}

/* For at most a page. Every CPU had flushed when the job began, so these bytes stay. */
static const u8 *loaded(u64 address, u64 size)
{
	return type_at(address) == FRAME_FROZEN && type_at(address + size - 1) == FRAME_FROZEN ?
	       (u8 *)address : NULL;
}

static long hash_file(struct monitor_cpu *cpu)
{
	u64 size = min(job.size - job.done, STEP_SIZE);

	if (monitor_check_frozen(cpu, job.file + job.done, DIV_ROUND_UP(size, PAGE_SIZE), _PAGE_RW))
		return -EPERM;
	if (!bulkhead_takes_any_module)
		monitor_sha256_update(&job.hashing, (u8 *)job.file + job.done, size);
	job.done += size;
	if (job.done < job.size)
		return -EAGAIN;
	monitor_sha256_final(&job.hashing, job.hash);
	return NEXT_STAGE;
}

static long vouch(struct monitor_cpu *cpu)
{
	const u8 *signature_end = (u8 *)cpu->mailbox->message + LONGEST_SIGNATURE;
	unsigned int id;

	if (bulkhead_takes_any_module)
		return NEXT_STAGE;
	for (id = 1; !job.item && id < bulkhead_nr_compartments; id++)
		if (same_bytes(bulkhead_compartments[id].sha256, job.hash, sizeof(job.hash)))
			return NEXT_STAGE;
	if (job.item == bulkhead_nr_signers)
		return monitor_refuse(cpu, BULKHEAD_UNSIGNED, job.texts[0].start, 0);
	return monitor_is_signed(&bulkhead_signers[job.item], signature_end, job.hash) ?
	       NEXT_STAGE : NEXT_ITEM;
}

static long place(Elf64_Shdr *section)
{
	struct text *text = text_of(section);

	if (is_code(section)) {
		section->sh_addr = text->start + ALIGN(text->end - text->start,
						       section->sh_addralign ?: 1);
		text->end = section->sh_addr + section->sh_size;
	}
	return NEXT_ITEM;
}

/* Let the loaded bytes stand, by putting them into the file. */
static void allow(const Elf64_Shdr *code, u64 offset, u64 size)
{
	u8 *original = in_section(code, offset, size);

	if (size && original && code->sh_type != SHT_NOBITS && loaded(code->sh_addr + offset, size))
		copy_bytes(original, (u8 *)code->sh_addr + offset, size);
}

/* The field at @field in @table points to @offset in @code. */
static void follow(const Elf64_Shdr *table, u64 field, const Elf64_Shdr *code, u64 offset)
{
	const struct alt_instr *alternative = in_section(table, field, sizeof(*alternative));
	const u8 *opcode = in_section(code, offset, 1);
	u32 *pointer = in_section(table, field, sizeof(*pointer));

	if (!opcode || !pointer)
		return;
	if (is_named(table, ".return_sites") || is_named(table, ".retpoline_sites"))
		allow(code, offset, *opcode == 0x0f || *opcode == 0x2e ? 6 : 5);
	else if (is_named(table, ".smp_locks"))
		allow(code, offset, 1);
	else if (is_named(table, ".altinstructions") && alternative && !(field % sizeof(*alternative)))
		allow(code, offset, alternative->instrlen);
	else if (is_named(table, "__jump_table") || is_named(table, ".static_call_sites"))
		put_unaligned_le32(code->sh_addr + offset, pointer);
}

static long fill(const Elf64_Shdr *section)
{
	const Elf64_Shdr *target = section_at(section->sh_info), *code;
	const Elf64_Rela *row;
	const Elf64_Sym *symbol;

	if (section->sh_type != SHT_RELA || !target || !(target->sh_flags & SHF_ALLOC))
		return NEXT_ITEM;
	while ((row = row_of(section, job.done, sizeof(*row)))) {
		symbol = row_of(section_at(section->sh_link), ELF64_R_SYM(row->r_info), sizeof(*symbol));
		code = symbol ? section_at(symbol->st_shndx) : NULL;
		if (is_code(target))
			allow(target, row->r_offset, ELF64_R_TYPE(row->r_info) == R_X86_64_64 ||
			      ELF64_R_TYPE(row->r_info) == R_X86_64_PC64 ? 8 : 4);
		else if (is_code(code))
			follow(target, row->r_offset, code, symbol->st_value + row->r_addend);
		if (!(++job.done % STEP_ROWS))
			return -EAGAIN;
	}
	return NEXT_ITEM;
}

/* Compare @text as far as @end, a page at a time. All that lies outside @section is zero. */
static long compare(struct monitor_cpu *cpu, struct text *text, const Elf64_Shdr *section, u64 end)
{
	u64 address = text->compared, limit = min(end, ALIGN(address + 1, PAGE_SIZE));
	const u8 *wanted;

	if (section && section->sh_type == SHT_NOBITS)
		section = NULL;
	if (address < limit && monitor_check_frozen(cpu, address & PAGE_MASK, 1, 0))
		return -EPERM;
	for (; address < limit; address++) {
		wanted = section ? in_section(section, address - section->sh_addr, 1) : NULL;
		if (*(u8 *)address != (wanted ? *wanted : 0))
			return monitor_refuse(cpu, BULKHEAD_UNSIGNED, address, 1);
	}
	text->compared = address;
	return address < end ? -EAGAIN : NEXT_ITEM;
}

static long seal(struct monitor_cpu *cpu, struct text *text)
{
	u64 size = text->compared - text->start - job.done;

	if (text->compared % PAGE_SIZE)
		return compare(cpu, text, NULL, ALIGN(text->compared, PAGE_SIZE)) ?: -EAGAIN;
	if (!size)
		return NEXT_ITEM;
	size = min(size, STEP_SIZE);
	job.done += size;
	return monitor_seal(cpu, text->start + job.done - size, size / PAGE_SIZE, FRAME_TEXT) ?: -EAGAIN;
}

static u64 text_address(u32 low_half)
{
	return (MODULES_VADDR & ~(u64)U32_MAX) | low_half;
}

static bool add_own_site(u64 address, u32 target)
{
	const struct text *text;

	for (text = job.texts; text < job.texts + ARRAY_SIZE(job.texts); text++)
		if (address >= text->start && address < text->compared)
			return add_site(address, target);
	return true;
}

static long list_sites(const Elf64_Shdr *section)
{
	bool is_for_keys = is_named(section, "__jump_table");
	bool has_trampolines = is_named(section, ".static_call.text");
	u64 size = is_for_keys ? JUMP_ENTRY_SIZE : TRAMPOLINE_SIZE;
	const u32 *row;

	if (!is_for_keys && !has_trampolines && !is_named(section, ".static_call_sites"))
		return NEXT_ITEM;
	while ((row = in_section(section, job.done * size, size))) {
		if (!add_own_site(has_trampolines ? section->sh_addr + job.done * size :
				  text_address(get_unaligned_le32(row)),
				  is_for_keys ? get_unaligned_le32(row + 1) : 0))
			return -ENOSPC;
		if (!(++job.done % STEP_ROWS))
			return -EAGAIN;
	}
	return NEXT_ITEM;
}

static long step(struct monitor_cpu *cpu)
{
	Elf64_Shdr *section;

	if (job.stage == NO_JOB)
		return monitor_refuse(cpu, BULKHEAD_BAD_REQUEST, 0, BULKHEAD_ADMIT_MODULE);
	if (job.stage == HASH)
		return hash_file(cpu);
	if (job.stage == VOUCH)
		return vouch(cpu);
	if (job.stage == SEAL)
		return job.item < ARRAY_SIZE(job.texts) ? seal(cpu, &job.texts[job.item]) : NEXT_STAGE;

	section = section_at(job.item);
	if (!section)
		return NEXT_STAGE;
	if (job.stage == PLACE)
		return place(section);
	if (job.stage == FILL)
		return fill(section);
	if (job.stage == LIST)
		return list_sites(section);
	if (!is_code(section))
		return NEXT_ITEM;
	return compare(cpu, text_of(section), section, section->sh_addr + section->sh_size);
}

long monitor_begin_module(struct monitor_cpu *cpu, u64 file, u64 size, u64 texts)
{
	u64 core = text_address(texts >> 32), init = text_address(texts);

	fill_bytes(&job, 0, sizeof(job));
	if (size < sizeof(Elf64_Ehdr) || (core | init) % PAGE_SIZE)
		return monitor_refuse(cpu, BULKHEAD_BAD_REQUEST, file, size);

	job.texts[0] = (struct text){ core, core, core };
	job.texts[1] = (struct text){ init, init, init };
	job.file = file;
	job.size = size;
	sha256_init(&job.hashing);
	job.stage = HASH;
	return 0;
}

long monitor_admit_module(struct monitor_cpu *cpu)
{
	long outcome = step(cpu);

	if (outcome == NEXT_ITEM || outcome == NEXT_STAGE) {
		job.stage += outcome == NEXT_STAGE;
		job.item = outcome == NEXT_STAGE ? 0 : job.item + 1;
		job.done = 0;
		outcome = job.stage == DONE ? 0 : -EAGAIN;
	}
	if (outcome != -EAGAIN)
		monitor_abandon_module();
	return outcome;
}

void monitor_abandon_module(void)
{
	job.stage = NO_JOB;
}
