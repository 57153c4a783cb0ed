# SPDX-License-Identifier: GPL-2.0-only
#
# The Makefile above adds credentials.o, which is linked after the monitor.

obj-y += boot.o call.o check.o cpus.o instruction_gates.o journal.o lockdown.o log.o module.o
obj-y += patching.o pgtable.o placement.o pool.o registers.o sysfs.o text.o veneer_slots.o
obj-y += veneers.o walk.o
obj-$(CONFIG_BPF_JIT) += jit.o
obj-$(CONFIG_X86_MCE) += user_access.o
