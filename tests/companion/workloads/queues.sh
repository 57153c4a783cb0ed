# shellcheck shell=dash disable=SC2046 source-path=SCRIPTDIR
# Every queueing discipline, with and without a backlog.
# shellcheck source=common.sh
. /etc/common.sh

# A discipline, then the options of its class 1:1 if it needs one. The sockets ask for that class.
# The timer of fq_pie calls sch_pie for each flow: with the usual 1024, it would never catch up.
disciplines() {
	cat <<-END
		cbs idleslope 20000 sendslope -980000 hicredit 3000 locredit -3000 offload 0
		choke limit 40 min 5 max 15 avpkt 1000 burst 9 bandwidth 10mbit ecn
		codel limit 30 target 1ms interval 10ms ecn
		drr | quantum 900
		ets bands 3 strict 1 quanta 900 600
		fq limit 60 flow_limit 20 maxrate 20mbit
		fq_codel limit 30 target 1ms interval 10ms ce_threshold 1ms
		fq_pie limit 30 flows 4 target 1ms tupdate 50ms ecn
		gred setup vqs 2 default 1
		hfsc default 1 | sc rate 8mbit ul rate 10mbit
		hhf limit 30
		htb default 1 | rate 5mbit ceil 10mbit
		multiq
		netem limit 50 delay 2ms 1ms loss 2% duplicate 2% corrupt 2% reorder 5% rate 20mbit
		pie limit 30 target 1ms tupdate 5ms ecn
		prio
		qfq | weight 2 maxpkt 16384
		red limit 40000 min 5000 max 15000 avpkt 1000 burst 9 bandwidth 10mbit adaptive ecn
		sfb limit 30 max 10 target 5 rehash 200 db 100
		sfq limit 30 perturb 1
		skbprio limit 20
		tbf rate 10mbit burst 8k limit 30k peakrate 20mbit mtu 2k
	END
}

# traffic NETWORK SERVER
traffic() {
	together "sockets stream $far $2 40000" "sockets scatter 10.0.$1.2"
}

# attach NETWORK PLACE DISCIPLINE CLASS
# shellcheck disable=SC2086 # Lists of options.
attach() {
	tc qdisc add dev "left$1" $2 handle 1: $3
	kind=${3%% *}
	if [ -n "$4" ]; then
		tc class add dev "left$1" parent 1: classid 1:1 $kind $4
		tc class add dev "left$1" parent 1: classid 1:2 $kind $4
		tc class change dev "left$1" parent 1: classid 1:2 $kind $4
		tc qdisc add dev "left$1" parent 1:2 pfifo
	elif [ $kind = gred ]; then
		tc qdisc change dev "left$1" handle 1: gred limit 40000 min 5000 max 15000 avpkt 1000 \
			burst 9 bandwidth 10mbit vq 1
	fi
	if [ "$1" = 1 ]; then traffic 1 fd00:1::2; else traffic 2 10.0.2.2; fi
	may_fail tc -s -d -force -batch - <<-END
		qdisc show dev left$1
		class show dev left$1
		qdisc change dev left$1 $2 handle 1: $3
		qdisc replace dev left$1 parent 1:1 pfifo
		class delete dev left$1 classid 1:2
	END
	tc qdisc delete dev "left$1" root
}

at_the_root() {
	disciplines | while IFS='|' read -r discipline class; do
		attach 1 root "$discipline" "$class"
	done
	tc qdisc add dev left1 root plug limit 10000
	sockets scatter 10.0.1.2
	for action in block release release_indefinite; do
		tc qdisc change dev left1 root plug $action
	done
	traffic 1 10.0.1.2
	tc qdisc replace dev left1 root teql0
	ip link set teql0 up
	ip address add 10.8.0.1/24 dev teql0
	sockets scatter 10.8.0.2
	traffic 1 10.0.1.2
	tc qdisc delete dev left1 root
}

# veth is never busy, so only a shaper above makes a queue grow.
behind_a_shaper() {
	disciplines | while IFS='|' read -r discipline class; do
		tc qdisc add dev left2 root handle 9: tbf rate 600kbit burst 4k limit 100k
		attach 2 "parent 9:1" "$discipline" "$class"
	done
}

# The first message of a dump is in a kmalloc object, and the later, larger ones are in pages.
long_dumps() {
	{ disciplines && disciplines; } | cut -d '|' -f 1 | awk '{
		print "link add spare" NR " numtxqueues 2 type dummy" >"/tmp/links"
		print "qdisc add dev spare" NR " root " $0
	}' >/tmp/disciplines
	ip -batch /tmp/links
	tc -batch /tmp/disciplines
	tc -s -d qdisc
	load sch_teql
	ip -s -d link
} >/dev/null

load dummy $(modules_like ^sch_ | grep -v teql)
long_dumps
rmmod dummy
load ipv6
ip netns add far
far=/run/netns/far
together "join '' far 1" "join '' far 2"
sysctl -qw net.ipv4.tcp_ecn=1
together at_the_root behind_a_shaper
ip netns delete far
sleep 3
unload_all
