#!/bin/sh
# The kernel reads its policy from the initramfs, before init runs.
set -e

# mkinitramfs sets both variables, except when it asks for prerequisites.
[ "${1-}" != prereqs ] && [ "${version:?}" = "@RELEASE@" ] || exit 0
install -D -m 644 "/usr/lib/modules/@RELEASE@/bulkhead.policy" "${DESTDIR:?}/etc/bulkhead/policy"
