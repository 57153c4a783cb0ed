// SPDX-License-Identifier: GPL-2.0-only
#include "monitor.h"

bool bulkhead_locked;
u16 bulkhead_weakened;
unsigned long bulkhead_direct_map, bulkhead_nr_frames, bulkhead_frame_limit;
u64 *bulkhead_frames, *bulkhead_blocks, *bulkhead_kernel_pgd;
unsigned int bulkhead_nr_cpus;
struct monitor_cpu *bulkhead_cpus;
bool bulkhead_has_fixed_roots, bulkhead_has_invpcid;

bool bulkhead_takes_any_module, bulkhead_jit_is_shut = !IS_ENABLED(CONFIG_BPF_JIT);
unsigned int bulkhead_nr_signers;
struct signer bulkhead_signers[MAX_SIGNERS];
unsigned int bulkhead_sites_used, bulkhead_free_site;
struct patch_site *bulkhead_sites;

unsigned int bulkhead_nr_iommus;
struct iommu *bulkhead_iommus;

unsigned int bulkhead_nr_compartments;
struct compartment *bulkhead_compartments;
unsigned int bulkhead_nr_rules;
struct rule *bulkhead_rules;
struct holding *bulkhead_holdings;
unsigned long bulkhead_stack_area;
struct activation *bulkhead_activations;

struct monitor_lock monitor_lock ____cacheline_aligned;
