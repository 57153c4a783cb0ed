#!/bin/sh
# @NOTICE@
# Called with: add VERSION ENTRY_DIR IMAGE [INITRD...]
set -eu
program=@PROGRAM@

[ "$1" = add ] || exit 0
version=$2
shift 3
exec "$program" run-hook kernel-install --script "$0" -- "$version" "$@"
