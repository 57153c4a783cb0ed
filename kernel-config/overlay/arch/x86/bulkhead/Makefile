# SPDX-License-Identifier: GPL-2.0-only
#
# core/		the kernel's side of the monitor: boot, lock-down and requests
# compartments/	the kernel's side of confined modules
# monitor/	the monitor, which alone runs with every key open
# shared/	headers that the monitor and the kernel both include
# selftest/	a module that tries what the monitor should stop

obj-y += core/ compartments/ monitor/

obj-$(CONFIG_BULKHEAD_CREDENTIALS) += core/credentials.o core/identity.o
obj-$(CONFIG_BULKHEAD_SELFTEST) += selftest/
