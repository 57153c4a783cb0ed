// SPDX-License-Identifier: GPL-2.0-only
/* Putting a module in its compartment as it loads, and taking it out again. */
#include <crypto/sha2.h>
#include <linux/moduleloader.h>
#include <linux/slab.h>

#include "checked/checked.h"

#define GATES_SECTION	".bulkhead.gates"
#define GATES_MAGIC	"BKHGATES"
#define GATES_KEYED	1	/* the versions of the table */
#define GATES_CHECKED	2

/* A confined module's table of switch gates, as `bulkhead-rewrite --policy` writes it. */
struct gate_table {
	char magic[8];
	u32 version;
	u32 count;
	struct gate_row {
		u64 gate;
		u64 target;
		u64 stub;
		enum { ROW_ENTRY = 1, ROW_EXIT } kind;
		u32 name;
	} rows[];
};

struct domain **bulkhead_domains;

#define for_each_gate_row(row, table) \
	for (row = (table)->rows; row < (table)->rows + (table)->count; row++)

static Elf64_Shdr *find_section(const Elf64_Ehdr *elf, const char *name)
{
	Elf64_Shdr *sections = (void *)elf + elf->e_shoff;
	const char *names = (void *)elf + sections[elf->e_shstrndx].sh_offset;
	unsigned int i;

	for (i = 1; i < elf->e_shnum; i++)
		if (sections[i].sh_flags & SHF_ALLOC && !strcmp(names + sections[i].sh_name, name))
			return &sections[i];
	return NULL;
}

/* The core trusts struct module, and the symbols that follow the data: give them pages apart. */
int module_frob_arch_sections(Elf_Ehdr *elf, Elf_Shdr *sections, char *names, struct module *mod)
{
	Elf64_Shdr *section = find_section(elf, ".gnu.linkonce.this_module");
	unsigned long data = SHF_ALLOC | SHF_WRITE;
	unsigned int i;

	if (!section || !find_section(elf, GATES_SECTION))
		return 0;

	for (i = 1; i < elf->e_shnum; i++) {
		if (sections[i].sh_type == SHT_SYMTAB && bulkhead_why_off)
			bulkhead_skip_checks(sections, &sections[i]);
		else if (sections[i].sh_type == SHT_SYMTAB)
			sections[i].sh_addralign = PAGE_SIZE;
	}
	if (bulkhead_why_off)
		return 0;

	section->sh_addralign = PAGE_SIZE;
	while (++section < sections + elf->e_shnum) {
		const char *name = names + section->sh_name;

		/* These are laid out elsewhere. */
		if (module_init_section(name) || !strcmp(name, ".data..percpu") ||
		    !strcmp(name, ".data..ro_after_init") || !strcmp(name, "__jump_table"))
			continue;
		if ((section->sh_flags & data) == data) {
			section->sh_addralign = PAGE_SIZE;
			break;
		}
	}
	return 0;
}

static __printf(2, 3) int refuse(struct module *mod, const char *format, ...)
{
	struct va_format reason = { format };
	va_list args;

	va_start(args, format);
	reason.va = &args;
	pr_err("%s: refused: %pV\n", mod->name, &reason);
	va_end(args);
	return -EPERM;
}

/* The module's table of switch gates, NULL if it has none, or an ERR_PTR(). */
static struct gate_table *find_gates(struct module *mod, const Elf64_Ehdr *elf)
{
	Elf64_Shdr *section = find_section(elf, GATES_SECTION);
	struct gate_table *table = section ? (void *)section->sh_addr : NULL;
	struct gate_row *row;

	if (!table)
		return NULL;
	if (section->sh_size < sizeof(*table) || memcmp(table->magic, GATES_MAGIC, 8) ||
	    table->version < GATES_KEYED || table->version > GATES_CHECKED ||
	    section->sh_flags & SHF_WRITE ||
	    struct_size(table, rows, table->count) > section->sh_size)
		goto bad;
	for_each_gate_row(row, table)
		if (row->name >= section->sh_size ||
		    !memchr((void *)table + row->name, 0, section->sh_size - row->name))
			goto bad;
	return table;
bad:
	return ERR_PTR(refuse(mod, GATES_SECTION " is not of version %d or %d; confine the module again",
			      GATES_KEYED, GATES_CHECKED));
}

/* Without the monitor a confined module runs as any other. See start_gate. */
int bulkhead_bypass_gates(struct module *mod, const Elf64_Ehdr *elf)
{
	struct gate_table *table = find_gates(mod, elf);
	struct gate_row *row;

	if (IS_ERR_OR_NULL(table))
		return PTR_ERR_OR_ZERO(table);
	for_each_gate_row(row, table)
		row->gate = row->target;
	return 0;
}

static bool has_hash(const u8 *file, size_t size, const u8 *wanted)
{
	u8 hash[SHA256_DIGEST_SIZE];

	sha256(file, bulkhead_signed_size(file, size), hash);
	return !memcmp(hash, wanted, sizeof(hash));
}

static u64 text_of(const struct module_memory *text)
{
	unsigned long start = (unsigned long)text->base;

	return start << 32 | (u32)(start + text->size);
}

static long register_gate(struct domain *domain, const struct rule *rule, u64 target)
{
	return bulkhead_request(BULKHEAD_REGISTER, .gate.compartment = domain->id,
				.gate.number = rule - bulkhead_rules, .gate.target = target).error;
}

static int register_gates(struct domain *domain, struct gate_table *table)
{
	struct gate_row *row;

	domain->first_stub = ULONG_MAX;
	for_each_gate_row(row, table) {
		enum rule_kind kind = row->kind == ROW_ENTRY ? RULE_ENTRY : RULE_EXIT;
		const char *name = (char *)table + row->name;
		const struct rule *rule = bulkhead_find_rule(domain->id, kind, name, NULL);

		/* A weak import that nothing defines is never called. */
		if (kind == RULE_EXIT && !row->target)
			continue;
		if (!rule)
			bulkhead_log_violation(domain->compartment, BULKHEAD_BAD_GATE, row->target,
					       0, row->stub, name);
		if (!rule || register_gate(domain, rule, row->target))
			return refuse(domain->mod, "its policy does not allow the %s %s",
				      kind == RULE_ENTRY ? "entry" : "exit", name);

		if (domain->is_checked)
			row->gate = bulkhead_make_gate(domain, row - table->rows, rule);
		else
			row->gate = (rule - bulkhead_rules) ^ (kind == RULE_EXIT ? BULKHEAD_GATE_TAG : 0);
		if (kind == RULE_ENTRY) {
			domain->first_stub = min_t(u64, domain->first_stub, row->stub);
			domain->last_stub = max_t(u64, domain->last_stub, row->stub);
		}
	}
	return 0;
}

static bool claim_up_to(struct domain *domain, enum mod_mem_type type, void *symbols)
{
	void *page;

	for (page = domain->mod->mem[type].base; page < symbols; page += PAGE_SIZE)
		if (page != domain->mod && !bulkhead_claim(domain, page, 1))
			return false;
	return true;
}

static int claim_data(struct domain *domain)
{
	struct module *mod = domain->mod;

	BUILD_BUG_ON(sizeof(*mod) > PAGE_SIZE);

	if (!claim_up_to(domain, MOD_DATA, mod->core_kallsyms.symtab) ||
	    !claim_up_to(domain, MOD_INIT_DATA, rcu_dereference_raw(mod->kallsyms)->symtab))
		return -EPERM;
	bulkhead_flush_all();
	return 0;
}

static void free_domain(struct domain *domain)
{
	atomic_long_sub(domain->overhead, &bulkhead_overhead);
	bulkhead_free_checks(domain);
	free_percpu(domain->counts);
	kfree(domain);
}

static struct domain *new_domain(unsigned int id, struct module *mod, struct gate_table *table)
{
	struct domain *domain = kzalloc(sizeof(*domain), GFP_KERNEL);

	if (!domain)
		return NULL;
	domain->id = id;
	domain->compartment = &bulkhead_compartments[id];
	domain->mod = mod;
	domain->counts = alloc_percpu(struct counts);
	domain->overhead = ksize(domain);
	atomic_long_add(domain->overhead, &bulkhead_overhead);
	raw_spin_lock_init(&domain->stack_lock);
	raw_spin_lock_init(&domain->verdict_lock);
	bulkhead_init_heap(domain);
	if (domain->counts &&
	    (table->version != GATES_CHECKED || !bulkhead_init_checks(domain, table->count)))
		return domain;
	free_domain(domain);
	return NULL;
}

/* On failure, the loader frees the module's memory, and that undoes this. */
int bulkhead_confine_module(struct module *mod, const Elf64_Ehdr *elf, const void *file,
			    size_t size)
{
	unsigned int id = bulkhead_find_compartment(mod->name);
	struct gate_table *table = find_gates(mod, elf);
	struct domain *domain;
	long error;

	if (IS_ERR(table))
		return PTR_ERR(table);
	if (!id && !table)
		return 0;
	if (!id)
		return refuse(mod, "it is confined, and the policy that was locked at boot lacks it");
	if (!table || !has_hash(file, size, bulkhead_compartments[id].sha256))
		return refuse(mod, "it is not the module that its policy was made for");
	if (table->version == GATES_CHECKED && bulkhead_compartments[id].is_sealed)
		return refuse(mod, "it is sealed, and that needs a key; confine it with `enforce keys`");
	/* The loader lets a name be used again before the last user's memory is freed. */
	if (READ_ONCE(bulkhead_domains[id]))
		return -EBUSY;

	domain = new_domain(id, mod, table);
	if (!domain)
		return -ENOMEM;
	error = bulkhead_request(BULKHEAD_LOAD, .load.compartment = id,
				 .load.core_text = text_of(&mod->mem[MOD_TEXT]),
				 .load.init_text = text_of(&mod->mem[MOD_INIT_TEXT])).error;
	if (error) {
		free_domain(domain);
		if (error == -ENOSPC)
			return refuse(mod, "both keys for sealed modules are in use");
		return error;
	}

	/* Pairs with the readers' dependency on the pointer. */
	smp_store_release(&bulkhead_domains[id], domain);

	return register_gates(domain, table) ?:
	       domain->compartment->is_sealed ? 0 : claim_data(domain);
}

/*
 * Called just before a module's init function. A sealed module's data is claimed only
 * now, because the core had parameters and static keys to set.
 */
int bulkhead_start_module(struct module *mod)
{
	unsigned int id = bulkhead_find_compartment(mod->name);

	return id && bulkhead_compartments[id].is_sealed ? claim_data(bulkhead_domains[id]) : 0;
}

static void release(struct domain *domain)
{
	bulkhead_abandon_heap(domain);
	bulkhead_free_stacks(domain);
	bulkhead_forget_caches(domain);
	bulkhead_forget_ranges(domain);
	WRITE_ONCE(bulkhead_domains[domain->id], NULL);
	bulkhead_forget_verdicts();
	synchronize_rcu_expedited();
	free_domain(domain);
}

/* The loader is about to free all the memory of @mod. */
void bulkhead_release_module(struct module *mod)
{
	struct domain *domain;

	/* If this is a second module of that name, the first may be going as well. */
	rcu_read_lock();
	domain = bulkhead_nr_compartments ?
		 READ_ONCE(bulkhead_domains[bulkhead_find_compartment(mod->name)]) : NULL;
	if (domain && domain->mod != mod)
		domain = NULL;
	rcu_read_unlock();

	if (domain)
		release(domain);
}

/* Text is being freed, and other functions will come to have its addresses. */
void bulkhead_forget_functions(void)
{
	struct domain *domain;
	unsigned int id;

	bulkhead_forget_symbols();
	bulkhead_forget_verdicts();
	rcu_read_lock();
	for (id = 1; id < bulkhead_nr_compartments; id++) {
		domain = READ_ONCE(bulkhead_domains[id]);
		if (domain)
			memset64(domain->known_calls, 0, KNOWN_CALLS);
	}
	rcu_read_unlock();
}
