#!/bin/sh
# round_trip CPU NAME...: the client downloads each file to its disk, and sends it back from there.
set -e

server=2001:db8:5::17
port=$((4000 + $1))
taskset -p $((1 << $1)) $$ >/dev/null
shift

for name; do
	nsenter -n/run/netns/client wget -q -O "/mnt/client/$name.part" "http://[$server]:8080/$name"
	mv "/mnt/client/$name.part" "/mnt/client/$name"

	nsenter -n/run/netns/server nc -l -p $port -e dd "of=/mnt/server/incoming/$name" bs=3000 \
		status=none &
	until nsenter -n/run/netns/server netstat -ltn | grep -q ":$port "; do
		sleep 0.1
	done
	nsenter -n/run/netns/client nc $server $port <"/mnt/client/$name"
	wait $!
done
