#!/bin/busybox sh
# shellcheck shell=dash
# The guest's first process: run the steps that guest.py sends over the second serial port.
# A request is a script, and a reply its exit status and output; each is one line, in base64.
set -e

/bin/busybox --install -s /bin
export PATH=/bin
mkdir -p /dev /proc /sys /tmp /mnt
# On a root disk, the initramfs before us has mounted these.
if [ ! -e /proc/self ]; then
	mount -t devtmpfs devtmpfs /dev
	mount -t proc proc /proc
	mount -t sysfs sysfs /sys
fi
if [ -d /sys/kernel/tracing ]; then
	mount -t tracefs tracefs /sys/kernel/tracing
fi

exec 3<>/dev/ttyS1
stty raw -echo <&3
echo ready >&3

while read -r request <&3; do
	# When an orphan exits, `read` drops what it has read so far, and with that the opening dot.
	if [ "${request#.}" = "$request" ]; then
		echo again >&3
		continue
	fi
	echo "${request#.}" | base64 -d >/tmp/step
	status=0
	sh -e /tmp/step </dev/null >/tmp/output 2>&1 3>&- || status=$?
	echo "$status $(base64 -w 0 /tmp/output)" >&3
done
