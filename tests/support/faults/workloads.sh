# shellcheck shell=dash
# Short workloads for the modules that get a fault.

prepare() {
	mkdir -p /www /small /long
	head -c 30000 /bin/busybox >/www/payload
	mkfs.minix -3 /dev/ram0 >/dev/null
	truncate -s 2M /tmp/image
	mkdosfs /tmp/image
	ip link set lo up
	ip address add 10.0.0.1/24 dev dummy0
	sysctl -qw net.ipv6.conf.dummy0.disable_ipv6=1
	ip link set dummy0 up
	httpd -h /www
	/bin/tc qdisc add dev dummy0 root handle 1: htb default 1
}

use_files() {
	mkdir "$1/a directory"
	cp /www/payload "$1/a directory/a file with a long name"
	mv "$1/a directory/a file with a long name" "$1/moved"
	rmdir "$1/a directory"
	ls -l "$1"
	cmp "$1/moved" /www/payload
	truncate -s 1500 "$1/moved"
	umount "$1"
}

small_files() {
	mount -t minix /dev/ram0 /small
	use_files /small
}

long_names() {
	mount -t vfat -o loop /tmp/image /long
	use_files /long
}

packets() {
	nft -f - <<-END
		table ip6 t {
			set hosts { type ipv6_addr; elements = { ::1, fd00::1 }; }
			chain c { type filter hook input priority 0; ip6 saddr @hosts tcp dport 80 counter; }
		}
	END
	ip address add fd00::1/64 dev lo
	wget -q -O - 'http://[::1]/payload' | cmp - /www/payload
	ping -c 1 -s 3000 fd00::1
}

queues() {
	/bin/tc -batch - <<-END
		class add dev dummy0 parent 1: classid 1:1 htb rate 1mbit
		qdisc add dev dummy0 parent 1:1 fq_codel limit 8
	END
	ping -c 1 -s 20000 -w 1 10.0.0.2 || true
	/bin/tc -s class show dev dummy0
	/bin/tc qdisc delete dev dummy0 root
}

# Give the workload $1 at most $2 seconds. Then see whether the rest of the machine still works.
attempt() {
	sh -ec ". /workloads.sh; $1; touch /tmp/worked" >/dev/null 2>&1 &
	timeout "$2" sh -c "while [ -e /proc/$!/exe ]; do usleep 20000; done" || true
	[ ! -e /tmp/worked ] || echo worked
	cp /bin/busybox /tmp/copy
	cmp /bin/busybox /tmp/copy
	cat /proc/slabinfo /proc/meminfo /proc/[0-9]*/stat >/dev/null 2>&1 || true
	echo alive
}
