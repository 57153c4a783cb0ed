#!/bin/sh
# @NOTICE@
set -e
program=@PROGRAM@

# The order of hooks comes from their prerequisites and not from their names. Any other may add a
# module, so all come first.
if [ "${1-}" = prereqs ]; then
	for hook in "${0%/*}"/*; do
		case ${hook##*/} in
		"${0##*/}" | *[![:alnum:]._-]*) ;;
		*) if [ -f "$hook" ] && [ -x "$hook" ]; then echo "${hook##*/}"; fi ;;
		esac
	done
	exit 0
fi

# Later releases only queue modules, and would copy them after the hooks.
# shellcheck source=/dev/null
. /usr/share/initramfs-tools/hook-functions
if command -v apply_add_modules >/dev/null; then
	set +e
	apply_add_modules
fi

exec "$program" run-hook initramfs-tools --script "$0" -- "${version:?}" "${DESTDIR:?}"
