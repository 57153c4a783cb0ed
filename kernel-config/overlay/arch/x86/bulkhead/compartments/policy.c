// SPDX-License-Identifier: GPL-2.0-only
/*
 * Reading the policy that `bulkhead-rewrite policy compile` made. This happens
 * once, before lock-down puts the result out of the kernel's reach.
 */
#include <linux/cred.h>
#include <linux/jhash.h>
#include <linux/kernel_read_file.h>
#include <linux/sizes.h>
#include <linux/vmalloc.h>
#include <asm/cpu_entry_area.h>

#include "module/internal.h"
#include "slab.h"
#include "compartments.h"

#define POLICY_PATH	"/etc/bulkhead/policy"
#define MAX_POLICY_SIZE	SZ_16M
#define MAX_WORDS	6
#define BUCKETS		32768

atomic_long_t bulkhead_overhead;

static char *text;
static size_t text_size;
static u32 *buckets;

struct parser {
	struct compartment *compartments;
	struct rule *rules;
	unsigned int nr_compartments, nr_rules;
	char *words[MAX_WORDS];
	int nr_words;
};

/* Allocate memory that counts as the overhead of compartments. It is never freed. */
void *bulkhead_alloc_overhead(size_t size)
{
	atomic_long_add(PAGE_ALIGN(size), &bulkhead_overhead);
	return vzalloc(size);
}

static u32 *bucket_for(unsigned int id, enum rule_kind kind, const char *name)
{
	return &buckets[jhash(name, strlen(name), id * 16 + kind) % BUCKETS];
}

/* The first rule of compartment @id with this kind and name, or the next one @after a rule. */
const struct rule *bulkhead_find_rule(unsigned int id, enum rule_kind kind, const char *name,
				      const struct rule *after)
{
	u32 next = after ? after->next : *bucket_for(id, kind, name);
	const struct rule *rule;

	for (; next; next = rule->next) {
		rule = &bulkhead_rules[next];
		if (rule->compartment == id && rule->kind == kind && !strcmp(rule->name, name))
			return rule;
	}
	return NULL;
}

unsigned int bulkhead_find_compartment(const char *name)
{
	unsigned int id;

	for (id = 1; id < bulkhead_nr_compartments; id++)
		if (!strcmp(bulkhead_compartments[id].name, name))
			return id;
	return 0;
}

static bool parse_module(struct parser *parser)
{
	static const char *const actions[] = { "log", "kill", "halt" };
	struct compartment *compartment = &parser->compartments[parser->nr_compartments++];
	char **words = parser->words;
	int action;

	if (parser->nr_words != 6 || parser->nr_compartments > MAX_COMPARTMENTS)
		return false;

	action = match_string(actions, ARRAY_SIZE(actions), words[4]);
	compartment->name = words[1];
	compartment->action = action;
	compartment->first_rule = parser->nr_rules;
	compartment->end_rule = parser->nr_rules;
	return action >= 0 && strlen(words[1]) < MODULE_NAME_LEN &&
	       strlen(words[2]) == 2 * sizeof(compartment->sha256) &&
	       !hex2bin(compartment->sha256, words[2], sizeof(compartment->sha256)) &&
	       !kstrtou32(words[3], 10, &compartment->group) &&
	       !kstrtobool(words[5], &compartment->is_sealed);
}

static bool parse_range(struct rule *rule, char **words)
{
	rule->is_signed = words[2][0] == 's';
	if ((!rule->is_signed && words[2][0] != 'u') || kstrtou8(words[2] + 1, 10, &rule->bits) ||
	    rule->bits < 8 || rule->bits > 64)
		return false;
	if (rule->is_signed)
		return !kstrtos64(words[3], 10, (s64 *)&rule->low) &&
		       !kstrtos64(words[4], 10, (s64 *)&rule->high);
	return !kstrtou64(words[3], 10, &rule->low) && !kstrtou64(words[4], 10, &rule->high);
}

static bool parse_loan(struct rule *rule, char **words, int nr_words)
{
	for (; 3 + rule->nr_hops < nr_words; rule->nr_hops++)
		if (kstrtou32(words[3 + rule->nr_hops], 10, &rule->hops[rule->nr_hops]))
			return false;
	return !kstrtou64(words[2], 10, &rule->length);
}

static unsigned int freed_by(const char *import)
{
	if (!strcmp(import, "free_percpu"))
		return FREE_PERCPU;
	if (!strcmp(import, "vfree"))
		return FREE_AREA;
	return str_has_prefix(import, "kv") ? FREE_OBJECT | FREE_AREA : FREE_OBJECT;
}

static bool parse_clause(struct rule *rule, char **words, int nr_words)
{
	const struct rule *previous = rule - 1;

	if (previous->compartment != rule->compartment ||
	    (previous->kind == RULE_LEND && rule->kind != RULE_LEND) ||
	    (previous->kind > RULE_EXIT && previous->kind < RULE_RANGE) ||
	    kstrtou8(words[1], 10, &rule->argument) ||
	    rule->argument >= NR_ARGUMENTS + (rule->kind == RULE_LEND ? STACK_ARGUMENTS : 0))
		return false;

	switch (rule->kind) {
	case RULE_RANGE:
		return parse_range(rule, words);
	case RULE_WRITES:
		return !kstrtou64(words[2], 10, &rule->low);
	case RULE_WRITES_SIZED:
		return !kstrtou64(words[2], 10, &rule->low) && rule->low < NR_ARGUMENTS;
	case RULE_LEND:
		return parse_loan(rule, words, nr_words);
	case RULE_FREES:
		while (previous->kind >= RULE_RANGE)
			previous--;
		rule->low = freed_by(previous->name);
	}
	return true;
}

static bool parse_write(struct rule *rule, char **words)
{
	u64 size;

	if (kstrtou64(words[2], 10, &rule->low) || kstrtou64(words[3], 10, &size) ||
	    check_add_overflow(rule->low, size, &rule->high))
		return false;
	/* The cache was cred_jar in Linux 6.1. */
	return (strcmp(rule->name, "slab:cred") && strcmp(rule->name, "slab:cred_jar")) ||
	       rule->high <= offsetofend(struct cred, usage);
}

static unsigned long find_export(const char *name)
{
	struct find_symbol_arg wanted = { .name = name, .gplok = true };
	bool is_found;

	/* No module has loaded yet. */
	preempt_disable();
	is_found = find_symbol(&wanted);
	preempt_enable();
	return is_found ? kernel_symbol_value(wanted.sym) : 0;
}

static bool parse_words(struct rule *gate, const char *word)
{
	return !kstrtou8(word, 10, &gate->argument) && gate->argument <= STACK_ARGUMENTS;
}

static bool parse_exit(struct rule *exit, char **words, int nr_words)
{
	exit->export = find_export(exit->name);
	exit->service = exit->export ? bulkhead_find_service(exit->name) : 0;
	exit->argument = STACK_ARGUMENTS;
	exit->is_leaf = nr_words == 3 && !strcmp(words[2], "leaf");
	return nr_words == 2 || exit->is_leaf || parse_words(exit, words[2]);
}

static bool parse_operands(struct rule *rule, char **words, int nr_words)
{
	switch (rule->kind) {
	case RULE_ENTRY:
		return parse_words(rule, words[2]);
	case RULE_EXIT:
		return parse_exit(rule, words, nr_words);
	case RULE_WRITE:
		return parse_write(rule, words);
	case RULE_TABLE:
		return !kstrtou64(words[2], 10, &rule->low) &&
		       !kstrtou8(words[3], 10, &rule->first_slot) &&
		       !kstrtou64(words[4], 10, &rule->high);
	case RULE_FUNCTION:
		rule->class = words[2];
	}
	return true;
}

static const struct {
	const char *keyword;
	u8 least_words, most_words;
} forms[] = {
	[RULE_ENTRY]		= { "entry", 3, 3 },
	[RULE_EXIT]		= { "exit", 2, 3 },
	[RULE_CALL]		= { "call", 2, 2 },
	[RULE_WRITE]		= { "write", 4, 4 },
	[RULE_FREE]		= { "free", 2, 2 },
	[RULE_CALL_CLASS]	= { "call-class", 2, 2 },
	[RULE_TABLE]		= { "table", 5, 5 },
	[RULE_LINK]		= { "link", 2, 2 },
	[RULE_ADMIT]		= { "admit", 2, 2 },
	[RULE_FUNCTION]		= { "function", 3, 3 },
	[RULE_RANGE]		= { "range", 5, 5 },
	[RULE_WRITES]		= { "writes", 3, 3 },
	[RULE_WRITES_SIZED]	= { "writes-sized", 3, 3 },
	[RULE_FREES]		= { "frees", 2, 2 },
	[RULE_TAKE]		= { "take", 2, 2 },
	[RULE_GIVE]		= { "give", 2, 2 },
	[RULE_LEND]		= { "lend", 3, 5 },
};

static bool parse_rule(struct parser *parser)
{
	unsigned int id = parser->nr_compartments - 1, number = parser->nr_rules++, kind = 0;
	struct rule *rule = &parser->rules[number];
	char **words = parser->words;

	while (kind < ARRAY_SIZE(forms) && strcmp(words[0], forms[kind].keyword))
		kind++;
	/* The functions come before the first module, and nothing else does. */
	if (kind == ARRAY_SIZE(forms) || parser->nr_words < forms[kind].least_words ||
	    parser->nr_words > forms[kind].most_words || !id != (kind == RULE_FUNCTION))
		return false;
	rule->kind = kind;
	rule->compartment = id;
	parser->compartments[id].end_rule = parser->nr_rules;
	if (kind >= RULE_RANGE)
		return parse_clause(rule, words, parser->nr_words);

	rule->name = words[1];
	rule->next = xchg(bucket_for(id, kind, rule->name), number);
	return parse_operands(rule, words, parser->nr_words);
}

static bool parse_line(struct parser *parser, char *line)
{
	for (parser->nr_words = 0; line && parser->nr_words < MAX_WORDS; parser->nr_words++)
		parser->words[parser->nr_words] = strsep(&line, " ");
	if (line)
		return false;
	return strcmp(parser->words[0], "module") ? parse_rule(parser) : parse_module(parser);
}

/* Returns the number of the first bad line, or 0. */
static unsigned int parse(struct parser *parser)
{
	static const char *const headers[] = { "bulkhead-policy 1", "bulkhead-policy 2" };
	unsigned int number = 1;
	char *rest = text;

	if (match_string(headers, ARRAY_SIZE(headers), strsep(&rest, "\n")) < 0)
		return number;
	while (rest && *rest) {
		number++;
		if (!parse_line(parser, strsep(&rest, "\n")))
			return number;
	}
	return 0;
}

static size_t count(const char *needle)
{
	size_t found = 0, length = strlen(needle);
	const char *next;

	for (next = text; (next = strchr(next, needle[0])); next++)
		found += !strncmp(next, needle, length);
	return found;
}

static int read_policy(void)
{
	void *file = NULL;
	ssize_t size;

	size = kernel_read_file_from_path(POLICY_PATH, 0, &file, MAX_POLICY_SIZE, NULL,
					  READING_POLICY);
	if (size < 0)
		return size;

	text_size = size + 1;
	text = bulkhead_alloc_overhead(text_size);
	if (text)
		memcpy(text, file, size);
	vfree(file);
	return text ? 0 : -ENOMEM;
}

static int load_policy(void)
{
	/* Compartment 0 and rule 0 are reserved. An empty last rule ends the final clauses. */
	struct parser parser = { .nr_compartments = 1, .nr_rules = 1 };
	unsigned int bad_line;
	int error = read_policy();

	if (error)
		return error;
	if (count("\nmodule") && slab_is_merging()) {
		pr_err("grants name slab caches, which this kernel merges; boot with slab_nomerge\n");
		return -EINVAL;
	}

	parser.compartments = bulkhead_alloc_overhead((count("\nmodule") + 1) *
						      sizeof(*parser.compartments));
	parser.rules = bulkhead_alloc_overhead((count("\n") + 2) * sizeof(*parser.rules));
	buckets = bulkhead_alloc_overhead(BUCKETS * sizeof(*buckets));
	if (!parser.compartments || !parser.rules || !buckets)
		return -ENOMEM;

	parser.compartments[0].name = "core";
	bad_line = parse(&parser);
	if (bad_line) {
		pr_err(POLICY_PATH ":%u: not understood; make it with bulkhead-rewrite policy compile\n",
		       bad_line);
		return -EINVAL;
	}

	bulkhead_domains = bulkhead_alloc_overhead(parser.nr_compartments * sizeof(void *));
	bulkhead_activations = bulkhead_alloc_overhead(NR_STACKS * sizeof(*bulkhead_activations));
	if (!bulkhead_domains || !bulkhead_activations || bulkhead_reserve_stacks() ||
	    bulkhead_init_targets())
		return -ENOMEM;
	if (parser.nr_compartments > 1) {
		bulkhead_frame_shapes = bulkhead_alloc_overhead(bulkhead_nr_frames);
		if (!bulkhead_frame_shapes)
			return -ENOMEM;
		bulkhead_page_tags =
			bulkhead_alloc_overhead(bulkhead_nr_frames * sizeof(*bulkhead_page_tags));
		if (!bulkhead_page_tags)
			return -ENOMEM;
	}
	bulkhead_holdings =
		bulkhead_alloc_overhead(bulkhead_nr_frames * sizeof(*bulkhead_holdings));
	if (!bulkhead_holdings)
		return -ENOMEM;

	bulkhead_rules = parser.rules;
	bulkhead_nr_rules = parser.nr_rules;
	bulkhead_compartments = parser.compartments;
	bulkhead_nr_compartments = parser.nr_compartments;
	return 0;
}

void bulkhead_load_policy(void)
{
	int error = load_policy();

	if (!error) {
		pr_info("locked the policies of %u modules\n", bulkhead_nr_compartments - 1);
		return;
	}
	bulkhead_activations = NULL;
	if (error != -ENOENT)
		pr_err(POLICY_PATH ": %pe; no confined module will load\n", ERR_PTR(error));
}

static void protect(const void *start, size_t size)
{
	bulkhead_set_type(start, size, FRAME_MONITOR);
}

void bulkhead_set_compartment_types(void)
{
	unsigned int cpu;

	if (!bulkhead_nr_compartments)
		return;

	protect(text, text_size);
	protect(buckets, BUCKETS * sizeof(*buckets));
	protect(bulkhead_rules, (bulkhead_nr_rules + 1) * sizeof(*bulkhead_rules));
	protect(bulkhead_compartments, bulkhead_nr_compartments * sizeof(*bulkhead_compartments));
	protect(bulkhead_holdings, bulkhead_nr_frames * sizeof(*bulkhead_holdings));
	protect(bulkhead_activations, NR_STACKS * sizeof(*bulkhead_activations));

	for_each_online_cpu(cpu)
		bulkhead_set_type(&get_cpu_entry_area(cpu)->estacks,
				  sizeof(struct cea_exception_stacks), FRAME_TRANSIT);
}
