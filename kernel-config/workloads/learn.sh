#!/bin/sh
# learn.sh DIR [WORKLOAD...]: add to ../policies what the workloads need on the kernel in DIR.
# Rules are only ever added. To start a module afresh, delete its rules and build the kernel first.
#
# BULKHEAD_REWRITE names the rewriter, and POLICIES another directory of policies.
set -eu

if [ $# -lt 1 ]; then
	echo "usage: $0 DIR [WORKLOAD...]" >&2
	exit 2
fi
here=$(dirname "$(realpath "$0")")
rewriter=${BULKHEAD_REWRITE:-$here/../../.venv/bin/bulkhead-rewrite}
policies=${POLICIES:-$here/../policies}
kernel=$1
shift
[ $# -gt 0 ] || set -- modules disks ipv6 nftables crypto queues congestion

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
for source in "$here"/programs/*.c; do
	gcc -O2 -Wall -Werror -o "$scratch/$(basename "$source" .c)" "$source"
done

# A boot each: ipv6 cannot unload, and its first load must be seen in several surroundings.
for workload; do
	echo "Learning from $workload"
	"$rewriter" policy learn "$policies" --linked "$kernel/unrewritten/modules" \
		--kernel "$kernel/bzImage" --modules "$kernel"/lib/modules/* --policy "$kernel/policy" \
		--workload "$here/$workload.sh" --file "/etc/common.sh=$here/common.sh" --timeout 1800 \
		--program "$scratch/algorithms" --program "$scratch/files" --program "$scratch/sockets" \
		--program ip --program tc --program nft --program losetup --program mkfs.minix
done
