// SPDX-License-Identifier: GPL-2.0-only
/* The kernel's SHA-256, compiled again, since the monitor calls nothing outside itself. */
#define __DISABLE_EXPORTS

#include <linux/module.h>
#include <linux/string.h>

#include "monitor.h"

#define sha256_update	monitor_sha256_update
#define sha256_final	monitor_sha256_final
#define sha224_update	monitor_sha224_update
#define sha224_final	monitor_sha224_final
#define sha256		monitor_sha256

#undef memcpy
#define memcpy		copy_bytes
#undef memset
#define memset		fill_bytes

/* What is hashed is no secret. */
#define memzero_explicit(start, size)

#undef MODULE_LICENSE
#define MODULE_LICENSE(license)

#include "../../../../lib/crypto/sha256.c"
