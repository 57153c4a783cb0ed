# SPDX-License-Identifier: GPL-2.0-only

obj-y += boot.o call.o check.o fault.o gates.o journal.o lockdown.o log.o module.o patching.o
obj-y += pgtable.o placement.o pool.o registers.o sysfs.o veneer_slots.o veneers.o walk.o
obj-y += compartments/ monitor/

obj-$(CONFIG_BULKHEAD_CREDENTIALS) += credentials.o
obj-$(CONFIG_BULKHEAD_SELFTEST) += selftest/
