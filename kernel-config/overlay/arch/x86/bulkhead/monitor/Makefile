# SPDX-License-Identifier: GPL-2.0-only
#
# The monitor is linked on its own first, to prove that it needs nothing else
# than its own bounds, and the bitmap in which it leaves word of an NMI.

monitor-parts := batch.o descriptors.o dispatch.o entry.o frames.o iommu.o journal.o keys.o
monitor-parts += log.o modules.o patch.o records.o roots.o rsa.o secrets.o sha256.o state.o
monitor-parts += stop.o switch.o tables.o text.o tlb.o traps.o

OBJECT_FILES_NON_STANDARD := y
GCOV_PROFILE := n
KCOV_INSTRUMENT := n
UBSAN_SANITIZE := n

ccflags-remove-y := $(RETPOLINE_CFLAGS) $(RETHUNK_CFLAGS) $(PADDING_CFLAGS) $(GCC_PLUGINS_CFLAGS)
ccflags-y := -ffreestanding -fno-stack-protector -fno-jump-tables -D__NO_FORTIFY
ccflags-y += -DDISABLE_BRANCH_PROFILING

quiet_cmd_monitor = LD      $@
      cmd_monitor = $(LD) $(KBUILD_LDFLAGS) -r -T $(real-prereqs) -o $@;		\
	if $(NM) -u $@ | grep -v -e __bulkhead_text_ -e bulkhead_deferred_nmis >&2; then	\
		echo "$@: the monitor must not use these symbols of the kernel" >&2;	\
		exit 1;									\
	fi

$(obj)/monitor.o: $(src)/monitor.lds $(addprefix $(obj)/,$(monitor-parts)) FORCE
	$(call if_changed,monitor)

targets += $(monitor-parts)
obj-y += monitor.o
