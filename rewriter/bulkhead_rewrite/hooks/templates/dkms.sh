#!/bin/sh
# @NOTICE@
# DKMS calls this in place of sign-file, with: HASH KEY CERTIFICATE MODULE
set -u
program=@PROGRAM@

"$program" run-hook dkms --script "$0" -- "$@" && exit 0

# DKMS ignores our status and would install the module as it is. So stop it.
echo "bulkhead-rewrite: stopping DKMS, so that $4 is not installed" >&2
tree=$4
until [ -L "$tree/source" ] && [ -d "$tree/build" ]; do
	[ "$tree" != "${tree%/*}" ] || exit 2
	tree=${tree%/*}
done
# It has begun to record this build as done, and would refuse to try again.
find "$tree" -mindepth 3 -maxdepth 3 -type d -name module -newercc "$tree/build/dkms.conf" |
	while read -r begun; do
		if [ -f "${begun%/*}/log/make.log" ]; then
			rm -r "${begun%/*}"
		fi
	done
rm -f "$4"
if grep -q dkms "/proc/$PPID/cmdline"; then
	kill "$PPID"
fi
exit 2
