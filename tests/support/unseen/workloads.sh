# shellcheck shell=dash
# A workload for each kind of module. Each fails unless the module has done its work.

wait_for() { timeout 30 sh -c "until $1; do sleep 0.2; done"; }

# Fetch /payload from the host $1, and compare it.
fetch() { wget -q -O - "http://$1/payload" | cmp - /www/payload; }

# Put the device $1 into the namespace `far`, as 10.1.0.2, with a web server behind it.
serve_behind() {
	mkdir -p /run/netns
	/bin/ip netns add far
	/bin/ip link set "$1" netns far
	/bin/ip -n far address add 10.1.0.2/24 dev "$1"
	/bin/ip -n far link set "$1" up
	nsenter -n/run/netns/far httpd -h /www
}

card() {
	ip address add 10.0.2.15/24 dev eth0
	ip link set eth0 up
	wait_for 'ping -c 1 -W 1 10.0.2.2'
	ping -c 20 -i 0.05 -s 4000 10.0.2.2 | grep ' 0% packet loss'
	ethtool -i eth0
	cat /proc/net/dev
	ip link set eth0 down
}

disk() {
	wait_for '[ -b /dev/sda ]'
	dd if=/www/payload of=/dev/sda bs=16k conv=fsync
	echo 3 >/proc/sys/vm/drop_caches
	head -c "$(wc -c </www/payload)" /dev/sda | cmp - /www/payload
}

stacked() {
	/bin/ip link add lower up type veth peer name other
	ip link set other up
	/bin/ip link add near link lower up type "$@"
	/bin/ip link add away link lower type "$@"
	ip address add 10.1.0.1/24 dev near
	serve_behind away
	fetch 10.1.0.2
	/bin/ip link delete lower
}

monitor() {
	/bin/ip link add watch up type nlmon
	/bin/ip address
	[ "$(cat /sys/class/net/watch/statistics/rx_packets)" -gt 0 ]
	/bin/ip link delete watch
}

queue() {
	/bin/ip link add near up type veth peer name away
	ip address add 10.1.0.1/24 dev near
	serve_behind away
	/bin/tc -n far qdisc add dev away root "$@"
	fetch 10.1.0.2
	/bin/tc -n far -s qdisc show dev away | grep 'Sent [1-9]'
	/bin/tc -n far qdisc delete dev away root
}

flat() {
	local kind="$1"
	shift
	truncate -s 8M /tmp/image
	"$@" /tmp/image
	mount -t "$kind" -o loop /tmp/image /mnt
	cp /www/payload /mnt/one
	cp /mnt/one /mnt/two
	mv /mnt/two /mnt/three
	rm /mnt/one
	umount /mnt
	mount -t "$kind" -o loop /tmp/image /mnt
	cmp /mnt/three /www/payload
}

writable() {
	flat "$@"
	mkdir -p /mnt/a/b
	mv /mnt/three /mnt/a/b
	truncate -s 999 /mnt/a/b/three
	sync
	ls -lR /mnt
	rm -r /mnt/a
	umount /mnt
}

read_only() {
	mount -t "$1" -o loop,ro /image.iso /mnt
	cmp /mnt/payload /www/payload
	ls -lR /mnt
	umount /mnt
}

cipher() {
	echo "skcipher cbc($1) $2 $(awk -v name="$1" '$3 == name { found = 1 }
		found && $1 == "blocksize" { print $3; exit }' /proc/crypto)" | worker 0 4 | grep -c .
}

rule() {
	ip link set lo up
	httpd -h /www
	nft "add table ip t; add chain ip t c { type filter hook input priority 0; policy drop; }"
	nft "add rule ip t c $* counter accept"
	fetch 127.0.0.1
	nft list ruleset | grep 'packets [1-9]'
	nft flush ruleset
}
