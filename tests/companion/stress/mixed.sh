#!/bin/sh
# mixed SECONDS: repeat every kind of work at once, and print the rounds that each has done.
# It leaves no process, mount or module behind. ipv6, which cannot unload, must be loaded.
# shellcheck disable=SC2317 # repeat calls the functions
set -e

processes() { stress processes "$1"; }
memory() { stress memory "$1"; }
tmpfs() { stress files "$1" /mnt/tmpfs; }
minix() { stress files "$1" /mnt/minix; }
ipv4() { stress tcp "$1" 4; }
ipv6() { stress tcp "$1" 6; }

modules() {
	echo $(($1 * 1237 * 4096)) >/sys/module/bulkhead/parameters/module_offset
	load dummy nf_tables hidden
	ip link set dummy0 up
	[ "$(cat /sys/class/net/dummy0/carrier)" = 1 ]
	echo "$1" >/sys/module/hidden/parameters/input
	[ "$(cat /sys/module/hidden/parameters/result)" = $(($1 ^ 0x7a300f11)) ]
	rmmod dummy nf_tables hidden
}

veneers() {
	load retargeted
	cd /sys/module/retargeted/parameters
	echo 0x300f >aim_site
	[ "$(cat by_site)" = $(($(cat sled_end) - $(cat target))) ]
	cd /
	rmmod retargeted
}

# Wait for $1 seconds, or until the work is to stop.
rest() {
	end=$(($(date +%s) + $1))
	until [ -e /tmp/stop ] || [ "$(date +%s)" -ge $end ]; do
		sleep 1
	done
}

# A switch patches hundreds of static calls, and keeps modules from loading meanwhile.
preemption() {
	mode=$(echo voluntary full none | cut -d ' ' -f $(($1 % 3 + 1)))
	started=$(date +%s)
	echo "$mode" >/sys/kernel/debug/sched/preempt
	grep -qF "($mode)" /sys/kernel/debug/sched/preempt
	rest $((2 * ($(date +%s) - started)))
}

repeat() {
	round=0
	trap '[ $? = 0 ] || { echo "$work failed in round $round"; touch /tmp/stop; }' EXIT
	# A worker that gets no turn before the end still does one round.
	until [ $round -gt 0 ] && [ -e /tmp/stop ]; do
		round=$((round + 1))
		"$work" $round
	done
	echo "$work $round"
}

rm -f /tmp/stop
ip link set lo up
mkdir -p /mnt/tmpfs /mnt/minix
load brd minix
mkfs.minix /dev/ram0 >/dev/null
mount -t minix /dev/ram0 /mnt/minix
mount -t tmpfs tmpfs /mnt/tmpfs
mount -t debugfs debugfs /sys/kernel/debug

workers=
for work in processes memory tmpfs minix ipv4 ipv6 modules veneers preemption; do
	repeat &
	workers="$workers $!"
	# These spend their share spinning until the other CPU answers, and would hardly get round.
	case $work in modules | veneers | preemption) renice -n -15 -p $! ;; esac
done
rest "$1"
touch /tmp/stop
status=0
for worker in $workers; do
	wait "$worker" || status=1
done

umount /mnt/minix /mnt/tmpfs /sys/kernel/debug
rmmod minix brd
exit $status
