// SPDX-License-Identifier: GPL-2.0-only
/* Telling the monitor whose modules it may make into text. */
#include <crypto/internal/rsa.h>
#include <crypto/public_key.h>
#include <keys/asymmetric-type.h>
#include <linux/assoc_array.h>
#include <linux/module.h>

#include "core.h"

#define SHORTEST_MODULUS	128
#define KEYRING_MARK		2UL	/* in a keyring's pointer to another keyring */

static enum { AS_THE_KERNEL, VOUCHED, ANY } wanted __ro_after_init;

static int __init parse_modules(char *value)
{
	if (value && !strcmp(value, "vouched"))
		wanted = VOUCHED;
	else if (value && !strcmp(value, "any"))
		wanted = ANY;
	else
		return -EINVAL;
	return 0;
}
early_param("bulkhead.modules", parse_modules);

#ifdef CONFIG_MODULE_SIG
static int add_signer(const void *object, void *unused)
{
	const struct key *key = (void *)((unsigned long)object & ~KEYRING_MARK);
	struct signer *signer = &bulkhead_signers[bulkhead_nr_signers];
	const struct public_key *public;
	struct rsa_key rsa = { };
	size_t i;

	if (key->type != &key_type_asymmetric || bulkhead_nr_signers == MAX_SIGNERS)
		return 0;
	public = asymmetric_key_public_key(key);
	if (strcmp(public->pkey_algo, "rsa") || rsa_parse_pub_key(&rsa, public->key, public->keylen))
		return 0;
	for (; rsa.n_sz && !*rsa.n; rsa.n_sz--)
		rsa.n++;
	if (rsa.e_sz != 3 || memcmp(rsa.e, "\1\0\1", 3) || rsa.n_sz % sizeof(u64) ||
	    rsa.n_sz < SHORTEST_MODULUS || rsa.n_sz > LONGEST_SIGNATURE)
		return 0;

	for (i = 0; i < rsa.n_sz; i++)
		((u8 *)signer->modulus)[i] = rsa.n[rsa.n_sz - 1 - i];
	signer->words = rsa.n_sz / sizeof(u64);
	bulkhead_nr_signers++;
	return 0;
}

static void add_signers(struct key *keyring)
{
	guard(rcu)();
	if (keyring)
		assoc_array_iterate(&keyring->keys, add_signer, NULL);
}
#endif

/* Unless it is told to, the monitor does not insist on what the kernel's own modules lack. */
void bulkhead_choose_signers(void)
{
	bool can_check = IS_ENABLED(CONFIG_MODULE_SIG_SHA256) &&
			 IS_ENABLED(CONFIG_MODULE_SIG_KEY_TYPE_RSA);

#ifdef CONFIG_MODULE_SIG
	visit_system_keyrings(add_signers);
#endif
	if (wanted == AS_THE_KERNEL)
		bulkhead_takes_any_module = !is_module_sig_enforced() || !can_check ||
					    !bulkhead_nr_signers;
	else
		bulkhead_takes_any_module = wanted == ANY;
}
