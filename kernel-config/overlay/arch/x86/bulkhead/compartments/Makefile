# SPDX-License-Identifier: GPL-2.0-only

# For the layout of a slab, and the loader's lookup of exports.
ccflags-y := -I$(srctree)/mm -I$(srctree)/kernel

obj-y += access.o allocators.o bounds.o calls.o crossing.o emulate.o heap.o learn.o load.o
obj-y += loans.o policy.o ranges.o report.o stacks.o switch_gates.o symbols.o tags.o targets.o
obj-y += unwind.o
obj-y += $(addprefix checked/,calls.o checks.o gates.o pool.o shortcuts.o verdicts.o)
obj-$(CONFIG_BULKHEAD_SELFTEST:m=y) += probe.o checked/probe.o
