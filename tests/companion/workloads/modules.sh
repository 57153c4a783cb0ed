# shellcheck shell=dash disable=SC2046,SC2086 source-path=SCRIPTDIR
# Every module comes and goes, in two orders: a registration writes to its neighbours in a list.
# shellcheck source=common.sh
. /etc/common.sh

# Others look these up by name as they load.
first='crc32c_generic nls_cp932 nls_koi8_u'

load $first $(modules_like . | grep -vx ipv6)
cat /proc/crypto /proc/modules /proc/devices /proc/filesystems /proc/partitions >/dev/null
# Each reader of a device's attributes has a frame of its own for the module to write to.
may_fail find /sys/devices/virtual/net /sys/devices/virtual/block/ram0 -type f -exec cat {} +
ip -s -d link >/dev/null
busybox ip link >/dev/null
cat /proc/net/dev >/dev/null
for cpu in 0 1; do
	taskset 1 dd if=/dev/cpu/$cpu/cpuid of=/dev/null bs=16 count=4
done
unload_all

ip netns add early
ip link set lo up
load $first $(modules_like . | sort -r)
ip netns add late
ip netns delete early
sleep 2
unload_all
