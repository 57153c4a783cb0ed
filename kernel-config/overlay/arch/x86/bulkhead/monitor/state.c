// SPDX-License-Identifier: GPL-2.0-only
#include "monitor.h"

bool bulkhead_locked;
u16 bulkhead_weakened;
unsigned long bulkhead_direct_map;
unsigned long bulkhead_nr_frames;
unsigned long bulkhead_frame_limit;
u64 *bulkhead_frames;
u64 *bulkhead_blocks;
u64 *bulkhead_kernel_pgd;
unsigned int bulkhead_nr_cpus;
struct monitor_cpu *bulkhead_cpus;

unsigned int bulkhead_nr_compartments;
struct compartment *bulkhead_compartments;
unsigned int bulkhead_nr_rules;
struct rule *bulkhead_rules;
struct holding *bulkhead_holdings;
unsigned long bulkhead_stack_area;
struct activation *bulkhead_activations;

struct monitor_lock monitor_lock ____cacheline_aligned;
