// SPDX-License-Identifier: GPL-2.0-only
/* Checking a signature of RSA with SHA-256, by PKCS #1 v1.5. Nothing here is secret. */
#include <crypto/sha2.h>

#include "monitor.h"

/* The end of the padding, and the DigestInfo that comes before the hash. */
static const u8 prefix[] = {
	0x00, 0x30, 0x31, 0x30, 0x0d, 0x06, 0x09, 0x60, 0x86, 0x48,
	0x01, 0x65, 0x03, 0x04, 0x02, 0x01, 0x05, 0x00, 0x04, 0x20,
};

/* @sum += @number * @factor, where @sum has two words more. */
static void add_product(u64 *sum, const u64 *number, u64 factor, unsigned int words)
{
	u128 carry = 0;
	unsigned int i;

	for (i = 0; i < words + 2; i++, carry >>= 64) {
		carry += (i < words ? (u128)number[i] * factor : 0) + sum[i];
		sum[i] = carry;
	}
}

/* Montgomery's product: @a = @a * @b / R, modulo the signer's modulus. */
static void multiply(u64 *a, const u64 *b, const struct signer *signer)
{
	static u64 sum[2 * RSA_WORDS + 2];
	unsigned int words = signer->words, i;
	const u64 *modulus = signer->modulus;
	u64 inverse = 1, *high = sum + words;
	u128 borrow = 0;

	for (i = 0; i < 6; i++)
		inverse *= 2 - inverse * modulus[0];
	zero_words(sum, ARRAY_SIZE(sum));
	for (i = 0; i < words; i++) {
		add_product(sum + i, a, b[i], words);
		add_product(sum + i, modulus, -inverse * sum[i], words);
	}
	for (i = 0; i < words; i++, borrow = borrow >> 64 & 1) {
		borrow = (u128)high[i] - modulus[i] - borrow;
		a[i] = borrow;
	}
	if (borrow > high[words])
		copy_words(a, high, words);
}

/* @base = @base ^ 65536 * @last / R ^ 65536 */
static void raise(u64 *base, const u64 *last, const struct signer *signer)
{
	int i;

	for (i = 0; i < 16; i++)
		multiply(base, base, signer);
	multiply(base, last, signer);
}

static void put_reversed(u8 *to, const u8 *end, size_t size)
{
	while (size--)
		*to++ = READ_ONCE(*--end);
}

/* Both sides are divided by the same power of R, so neither has to be converted. */
bool monitor_is_signed(const struct signer *signer, const u8 *signature_end, const u8 *hash)
{
	static u64 given[RSA_WORDS], wanted[RSA_WORDS], last[RSA_WORDS];
	size_t size = signer->words * sizeof(u64);
	u8 *bytes = (u8 *)last;

	put_reversed(bytes, signature_end, size);
	copy_words(given, last, signer->words);
	raise(given, last, signer);

	fill_bytes(bytes, 0xff, size);
	put_reversed(bytes, hash + SHA256_DIGEST_SIZE, SHA256_DIGEST_SIZE);
	put_reversed(bytes + SHA256_DIGEST_SIZE, prefix + sizeof(prefix), sizeof(prefix));
	bytes[size - 2] = 1;
	bytes[size - 1] = 0;
	zero_words(wanted, RSA_WORDS);
	wanted[0] = 1;
	raise(wanted, last, signer);
	return same_bytes(given, wanted, size);
}
