# SPDX-License-Identifier: GPL-2.0-only

obj-$(CONFIG_BULKHEAD_SELFTEST) += bulkhead_selftest.o

bulkhead_selftest-y := main.o probe.o scratch.o
bulkhead_selftest-y += descriptors.o jump.o jumps.o mappings.o nmi.o ordinary.o patches.o
bulkhead_selftest-y += jit.o journal.o reads.o registers.o routes.o sealing.o stores.o
bulkhead_selftest-y += frames.o restart.o secrets.o sweep.o
bulkhead_selftest-$(CONFIG_INTEL_IOMMU) += devices.o
bulkhead_selftest-$(CONFIG_BULKHEAD_CREDENTIALS) += credentials.o
bulkhead_selftest-$(CONFIG_SECURITY_YAMA) += hooks.o
