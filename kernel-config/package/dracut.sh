#!/bin/bash
# The kernel reads its policy from the initramfs, before init runs.

check() {
	[ "${kernel:?}" = "@RELEASE@" ]
}

install() {
	inst_simple "/usr/lib/modules/@RELEASE@/bulkhead.policy" /etc/bulkhead/policy
}
