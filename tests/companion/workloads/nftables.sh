# shellcheck shell=dash source-path=SCRIPTDIR
# nf_tables and nfnetlink: each hook, expression and kind of set, changed while packets pass.
# shellcheck source=common.sh
. /etc/common.sh

rules() {
	cat <<-'END'
		table ip6 learning {
			comment "every expression that nf_tables.ko has"
			counter seen { }
			set hosts { type ipv6_addr; elements = { fd00:1::1, fd00:1::2, fd00:2::2 }; }
			set few { type inet_service; size 8; elements = { 7, 9, 19 }; }
			set protocols { type inet_proto; size 4; policy performance; elements = { tcp, udp }; }
			set marks { type mark; size 16; elements = { 1, 2, 3 }; }
			set networks { type ipv6_addr; flags interval; counter; elements = { fd00::/16, ::1 }; }
			set pairs {
				type ipv6_addr . inet_service; flags interval
				elements = { fd00::/16 . 1024-65535, ::1 . 1-9 }
			}
			set exact { type ipv6_addr . inet_proto; elements = { fd00:1::2 . tcp }; }
			set recent { type ipv6_addr . inet_service; flags dynamic, timeout; timeout 1s; gc-interval 1s; }
			set brief { type inet_service; flags interval, timeout; timeout 1s; elements = { 1-5 }; }
			map marking { type inet_proto : mark; elements = { tcp : 1, udp : 2 }; }
			map counting { type inet_proto : counter; elements = { tcp : "seen" }; }
			chain streams {
				tcp flags & (syn | ack) == syn counter
				tcp option maxseg size > 500 counter
				tcp option timestamp exists counter
				tcp flags syn tcp option maxseg size set 1200
				tcp dport @few counter drop
				tcp sport 1024-65535 tcp dport != 22 counter return
				ip6 saddr . tcp sport @pairs counter
			}
			chain datagrams {
				udp dport { 7, 9, 100-200 } counter drop
				update @recent { ip6 saddr . udp sport counter }
				udp length > 100 counter goto last
			}
			chain last { counter accept comment "the end"; }
			chain before {
				type filter hook prerouting priority -300
				exthdr frag exists counter
				hbh nexthdr icmpv6 counter
				iif lo counter
				iifname "left*" meta pkttype host counter
				meta mark set meta l4proto map @marking
				meta mark @marks meta l4proto @protocols counter
			}
			chain in {
				type filter hook input priority 0; policy drop
				ip6 saddr @hosts ip6 daddr @networks counter
				ip6 saddr . meta l4proto @exact counter
				ip6 saddr . th dport @pairs counter
				meta l4proto vmap { tcp : jump streams, udp : jump datagrams }
				icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert } ip6 hoplimit 255 accept
				meta length 0-100 meta cpu 0 counter
				accept
			}
			chain through {
				type filter hook forward priority 10
				oifname != "lo" ip6 dscp set cs1 counter
				meta l4proto tcp jump streams
			}
			chain rerouted {
				type route hook output priority -150
				meta l4proto udp meta mark set meta mark | 0x10 meta priority set 1:2
			}
			chain out {
				type filter hook output priority 0
				meta skuid 0 rt mtu > 1000 counter
				rt ip6 nexthop fd00:1::2 counter
				ip6 daddr fd00:1::dead drop
				tcp dport 9 counter drop
				icmpv6 type echo-request meta nftrace set 1
				meta l4proto tcp ip6 flowlabel set 5 jump streams
			}
			chain after {
				type filter hook postrouting priority 100
				oif != lo meta l4proto != icmpv6 ip6 hoplimit set 33 counter
				udp dport 5 udp dport set 6
			}
		}
	END
}

# Run in the namespace $1.
changes() {
	for command in "list ruleset" "-a list table ip6 learning" "reset counters" "list sets" \
		"add element ip6 learning hosts { fd00:5::1, fd00:5::2 }" \
		"get element ip6 learning hosts { fd00:5::1 }" \
		"delete element ip6 learning hosts { fd00:5::1 }" \
		"add element ip6 learning networks { 2001:db8::/32 }" \
		"get element ip6 learning networks { 2001:db8::1 }" \
		"delete element ip6 learning networks { 2001:db8::/32 }" \
		"add element ip6 learning pairs { 2001:db8::/32 . 80 }" "flush set ip6 learning pairs" \
		"delete element ip6 learning few { 9 }" "flush set ip6 learning marks" \
		"insert rule ip6 learning in meta l4proto 99 counter drop" \
		"add rule ip6 learning in index 1 jump { counter; }" \
		"replace rule ip6 learning datagrams handle 1000 counter" \
		"add chain ip6 learning spare; add rule ip6 learning spare counter" \
		"rename chain ip6 learning spare other" "list chain ip6 learning other" \
		"flush chain ip6 learning other; delete chain ip6 learning other" \
		"add chain ip6 learning in { policy accept; }" \
		"add table ip6 learning { flags dormant; }" "add table ip6 learning" \
		"add rule ip6 learning last jump datagrams" "delete chain ip6 learning streams" \
		"create table ip6 learning" "delete set ip6 learning hosts" "add table ip absent" \
		"add rule ip6 learning in ct state new accept" "add rule ip6 learning in limit rate 1/second" \
		"-c add rule ip6 learning in tcp dport { 1, 2 } counter" \
		"list counter ip6 learning seen" "add counter ip6 learning more" \
		"delete counter ip6 learning more" "add table ip6 owned { flags owner; }"; do
		# shellcheck disable=SC2086 # Options and words.
		may_fail inside "$1" nft $command
	done
	handle=$(inside "$1" nft -ae add rule ip6 learning last counter | sed -n 's/.*# handle //p')
	inside "$1" nft replace rule ip6 learning last handle "$handle" counter return
	inside "$1" nft delete rule ip6 learning last handle "$handle"
	# Enough to make a hash table grow, and a dump take several messages.
	inside "$1" nft "add element ip6 learning hosts { $(seq -s , 300 | sed 's/[0-9]\+/fd09::&/g') }"
	inside "$1" nft list set ip6 learning hosts >/dev/null
}

traffic() {
	sockets all /run/netns/far fd00:2::2
	sockets scatter fd00:1::dead
	sockets scatter fd00:dd::2
	may_fail ping -c 2 -i 0.1 -s 3000 fd00:1::2
}

load crc32c_generic nf_tables ipv6 dummy
ip netns add router
ip netns add far
inside router sysctl -qw net.ipv6.conf.all.forwarding=1
rules >/tmp/rules
nft -f /tmp/rules
inside far nft -f /tmp/rules
together "join '' router 1" "join router far 2"
ip route add default via fd00:1::2
ip -n far route add default via fd00:2::1
ip address add fd00:dd::1/64 dev dummy0 nodad
ip link set dummy0 up
inside router nft -f /tmp/rules

nft monitor >/dev/null &
monitor=$!
nsenter -n/run/netns/far nft monitor >/dev/null &
far_monitor=$!
together traffic "changes far"
# A monitor that falls behind ends by itself.
may_fail kill $monitor $far_monitor
together "sockets all /proc/self/ns/net ::1" "sockets stream /run/netns/router fd00:1::2 900000"
together "inside far sockets all /proc/$$/ns/net fd00:1::1" "changes router"
sleep 3
nft list ruleset >/dev/null
nft flush table ip6 learning
nft delete table ip6 learning
inside router nft flush ruleset
# A closing socket may keep this namespace, and so its rules and their module.
inside far nft flush ruleset
ip netns delete far
sleep 3
may_fail rmmod nf_tables nfnetlink libcrc32c crc32c_generic

for _ in 1 2; do
	load crc32c_generic nf_tables
	nft -f /tmp/rules
	ping -c 1 ::1 >/dev/null
	nft flush ruleset
	# The rules hold their module until a work item has freed them.
	timeout 60 sh -c 'until grep -qx 0 /sys/module/nf_tables/refcnt; do sleep 0.2; done'
	rmmod nf_tables nfnetlink
done
ip netns delete router
sleep 3
