#!/bin/sh
# queues <LINES: a link to the echo for each line of NETWORK DISCIPLINE OPTIONS [| CLASS_OPTIONS].
set -e

# Neighbours are fixed, since drr and qfq drop what is in no class, as ARP is.
near=02:00:00:00:00:01 far=02:00:00:00:00:02

mkdir -p /run/netns
/bin/ip netns add echo
/bin/ip link set lo up
while IFS='|' read -r discipline class; do
	# shellcheck disable=SC2086 # To split it.
	set -- $discipline
	network=$1 kind=$2
	shift
	cat >>/tmp/near <<-END
		link add to$network address $near numtxqueues 3 up type veth peer name from$network address $far netns echo
		address add 172.20.$network.1/24 dev to$network
		neighbour add 172.20.$network.2 lladdr $far dev to$network
	END
	cat >>/tmp/far <<-END
		link set from$network up
		address add 172.20.$network.2/24 dev from$network
		neighbour add 172.20.$network.1 lladdr $near dev from$network
	END
	echo "qdisc add dev to$network root handle 1: $*"
	[ -z "$class" ] || echo "class add dev to$network classid 1:1 $kind $class"
done >/tmp/disciplines
/bin/ip -batch /tmp/near
/bin/ip -n echo -batch /tmp/far
/bin/tc -batch /tmp/disciplines
nsenter -n/run/netns/echo worker echo
