# SPDX-License-Identifier: GPL-2.0-only
#
# The Makefile above adds credentials.o and identity.o, which are linked after the monitor.

obj-y += boot.o call.o check.o cpus.o instruction_gates.o journal.o landings.o lockdown.o log.o
obj-y += module.o patching.o pgtable.o placement.o pool.o registers.o restart.o roots.o
obj-y += signers.o sites.o sysfs.o text.o veneer_slots.o veneers.o walk.o
obj-$(CONFIG_INTEL_IOMMU) += iommu.o
obj-$(CONFIG_SECRETMEM) += secrets.o
obj-$(CONFIG_BPF_JIT) += jit.o
obj-$(CONFIG_X86_MCE) += user_access.o
