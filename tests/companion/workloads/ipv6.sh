# shellcheck shell=dash source-path=SCRIPTDIR
# ipv6 and dummy: hosts, a router, and all that can go wrong between them.
# shellcheck source=common.sh
. /etc/common.sh

dump() {
	inside "$1" find /proc/net/ -type f -exec cat {} +
	may_fail inside "$1" sysctl net.ipv6
	for object in address route "route show table all" "route show cache" neigh maddress link \
		addrlabel netconf ntable; do
		# shellcheck disable=SC2086 # Some are several words.
		ip -n "$1" -6 -s -d $object
	done
} >/dev/null

dummies() {
	ip -n "$1" -batch - <<-END
		link add void type dummy
		link set void address 02:00:00:00:00:07 mtu 1400 multicast on
		link set void up
		address add fd00:d::1/64 dev void nodad
		address add 10.9.0.1/24 dev void
		link set void carrier off
		link set void carrier on
		link set void promisc on
	END
	inside "$1" sockets scatter fd00:d::2
	inside "$1" sockets scatter 10.9.0.2
	may_fail inside "$1" ping -c 2 -i 0.1 -W 1 fd00:d::3
	dump "$1"
	ip -n "$1" -batch - <<-END
		link set void down
		link set void name renamed mtu 1000
		link set renamed mtu 9000 up
		link delete renamed
		link add left-behind up type dummy
	END
}

routes() {
	ip -n far -force -batch - <<-END || true
		route add fd00:a::/48 via fd00:2::1 metric 5 mtu 1300 expires 2
		route add fd00:a:0:1::/64 via fd00:2::1 hoplimit 9 initcwnd 4
		route replace fd00:a:0:1::/64 dev right2
		route add fd00:b::/64 nexthop via fd00:2::1 nexthop via fd00:2::9
		route append fd00:b::/64 via fd00:2::8
		route add unreachable fd00:c::/64
		route add blackhole fd00:e::/64
		route add prohibit fd00:f::/64
		route add fd00:f::/64 via fd00:99::1
		route get fd00:b::1
		route get fd00:c::1
		address add fd00:2::77/64 dev right2 valid_lft 3 preferred_lft 1
		address add fd00:2::1/64 dev right2
		address add fd00:2::78 peer fd00:2::79 dev right2
		address change fd00:2::2/64 dev right2 preferred_lft 1000 valid_lft 2000
		neigh add fd00:2::55 lladdr 02:00:00:00:00:55 dev right2
		neigh add proxy fd00:2::56 dev right2
		addrlabel add prefix fd00:a::/48 label 77
	END
	for address in a::1 b::1 c::1 e::1 f::1 2::55 2::66; do
		inside far sockets scatter fd00:$address
	done
	dump far
	sleep 4
	ip -n far -force -batch - <<-END || true
		route delete fd00:b::/64
		route delete fd00:c::/64
		route flush cache
		address delete fd00:2::1/64 dev right2
		address delete fd00:2::78 peer fd00:2::79 dev right2
		neigh delete proxy fd00:2::56 dev right2
		neigh flush all
		addrlabel delete prefix fd00:a::/48 label 77
	END
} >/dev/null 2>&1

pings() {
	for size in 0 56 1400 5000; do
		may_fail ping -c 2 -i 0.1 -W 2 -s $size "$1"
	done
}

ip netns add router
load dummy
ip link set dummy0 up
load ipv6 sch_netem
ip netns add far
ip netns add near
inside router sysctl -qw net.ipv6.conf.all.forwarding=1 net.ipv4.ip_forward=1
inside far sysctl -qw net.ipv6.conf.default.use_tempaddr=2
together "join '' router 1" "join router far 2" "join near router 3"
ip route add default via fd00:1::2
ip route add default via 10.0.1.2
ip -n near route add default via fd00:3::2
ip -n far route add default via fd00:2::1
ip -n far route add default via 10.0.2.1
sysctl -qw net.ipv4.ping_group_range="0 0" net.ipv4.tcp_fastopen=3
# So that neighbours go stale, are probed and are collected while we watch.
sysctl -qw net.ipv6.neigh.left1.base_reachable_time_ms=700 net.ipv6.neigh.left1.gc_stale_time=1 \
	net.ipv6.neigh.left1.delay_first_probe_time=1 net.ipv6.neigh.default.gc_thresh1=0 \
	net.ipv6.route.gc_interval=1

here=/proc/self/ns/net far=/run/netns/far router=/run/netns/router
sockets all $here ::1
sockets all $far ::ffff:10.0.2.2
together "taskset 1 sockets all $router fd00:1::2" "inside near taskset 2 sockets all $far fd00:2::2"
together "pings fd00:1::2" "pings fd00:2::2" "pings ::1" "pings ff02::1%left1" "pings fd00:2::bad"
link_local=$(ip -n router -6 -o address show dev right1 scope link | sed 's/.*inet6 //; s,/.*,,')
pings "$link_local%left1"
may_fail traceroute6 -n -q 1 -w 1 -m 3 fd00:2::2
inside router sockets advertise right1
inside router sockets advertise left2
together routes "dummies near" "dummies router"
ip address add fd00:dd::1/64 dev dummy0
sockets scatter fd00:dd::2

# A narrow link, then a bad one.
ip -n router link set left2 mtu 1280
# At both ends: veth drops without a word what is too long for its peer, and TCP would wait for ever.
ip -n far link set right2 mtu 1280
together "sockets stream $far fd00:2::2 300000" "pings fd00:2::2"
inside near sockets all $far fd00:2::2
tc qdisc add dev left1 root netem delay 5ms 3ms loss 8% duplicate 3% corrupt 3% reorder 10%
tc -n router qdisc add dev right1 root netem loss 8%
together "sockets stream $router fd00:1::2 400000" "sockets stream $far fd00:2::2 200000" \
	"pings fd00:1::2" "sockets scatter fd00:1::2" "sockets storm $router fd00:1::2"
tc qdisc delete dev left1 root
tc -n router qdisc delete dev right1 root

# Let the long timers fire: reassembly, time-wait, router solicitations, reports.
dump router
sleep 62
sockets stream $router fd00:1::2 1000
sysctl -qw net.ipv6.conf.left1.disable_ipv6=1
sysctl -qw net.ipv6.conf.left1.disable_ipv6=0
inside router sysctl -qw net.ipv6.conf.all.forwarding=0
ip -n near link set left3 down
ip -n near link set left3 up
ip -n near link set left3 netns far
inside far sockets stream $here ::1 5000
drop_caches
for namespace in far near router; do
	ip netns delete $namespace
done
ip link set lo down
rmmod dummy
for _ in 1 2 3; do
	load dummy
	ip link set dummy0 up
	unshare -n sh -c '/bin/ip link set lo up; ping -c 1 ::1' >/dev/null
	rmmod dummy
done
sleep 5
