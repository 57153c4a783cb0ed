// SPDX-License-Identifier: GPL-2.0-only
#include "monitor.h"

bool bulkhead_locked;
u8 bulkhead_weakened;
unsigned long bulkhead_direct_map;
unsigned long bulkhead_nr_frames;
u64 *bulkhead_frames;
u64 *bulkhead_kernel_root;
unsigned int bulkhead_nr_cpus;
struct monitor_cpu *bulkhead_cpus;

atomic_t monitor_lock ____cacheline_aligned;
