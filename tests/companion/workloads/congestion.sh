# shellcheck shell=dash disable=SC2046 source-path=SCRIPTDIR
# Every congestion control, on a clear path, one that loses packets and one that marks them.
# shellcheck source=common.sh
. /etc/common.sh

load ipv6 sch_netem $(modules_like ^tcp_)
ip netns add far
far=/run/netns/far
together "join '' far 1" "join '' far 2"
sysctl -qw net.ipv4.tcp_ecn=1
# Here a server refuses ECN, and dctcp has to fall back.
ip netns add plain
ip -n plain link set lo up
inside plain sysctl -qw net.ipv4.tcp_ecn=0
tc qdisc add dev left1 root netem delay 2ms 1ms loss 7%
tc qdisc add dev left2 root netem delay 2ms loss 20% ecn

for control in $(sysctl -n net.ipv4.tcp_available_congestion_control); do
	together "sockets stream $far 10.0.1.2 120000 $control" \
		"sockets stream $far fd00:2::2 30000 $control" \
		"sockets stream /proc/self/ns/net 127.0.0.1 1500000 $control" \
		"inside plain sockets stream /run/netns/plain 127.0.0.1 9000 $control reno" \
		"inside plain sockets stream /run/netns/plain ::1 9000 $control reno"
done
ip netns delete far
sleep 3
unload_all
