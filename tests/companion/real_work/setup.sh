#!/bin/sh
# A server with minix on brd, a client with minix on loop, and this namespace as their gateway.
set -e

mkdir -p /run/netns /mnt/server /mnt/client
dd if=/dev/zero of=/client.img bs=1k count=0 seek=6000 2>/dev/null
losetup /dev/loop5 /client.img
mkfs.minix -3 /dev/ram7 >/dev/null
mkfs.minix -2 -n 30 /dev/loop5 >/dev/null
mount -t minix /dev/ram7 /mnt/server
mount -t minix /dev/loop5 /mnt/client

sysctl -qw net.ipv6.conf.all.forwarding=1
for side in server:5 client:c; do
	name=${side%:*} network=2001:db8:${side#*:}
	/bin/ip -batch - <<-END
		netns add $name
		link add to-$name mtu 1460 up type veth peer name eth0 mtu 1460 netns $name
		address add $network::1/64 dev to-$name nodad
	END
	/bin/ip -n "$name" -batch - <<-END
		link set eth0 up
		address add $network::17/64 dev eth0 nodad
		route add default via $network::1
	END
done
/bin/ip link set dummy0 up
/bin/ip route add 2001:db8:dead::/48 dev dummy0
nft -f /rules.nft

mkdir -p /mnt/server/www /mnt/server/incoming
cp /payloads/* /mnt/server/www
# What is served must come from the disk.
umount /mnt/server
mount -t minix /dev/ram7 /mnt/server
nsenter -n/run/netns/server httpd -p '[::]:8080' -h /mnt/server/www
# Each side answers once the link-local addresses have passed duplicate detection.
for name in server client; do
	until [ -z "$(/bin/ip -6 address show tentative; /bin/ip -n $name -6 address show tentative)" ]; do
		sleep 0.3
	done
done
