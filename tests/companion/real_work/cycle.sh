#!/bin/sh
# cycle ROUNDS: load, use and unload every module that can be unloaded. ipv6 must be loaded.
set -e

expected=$(sha256sum </payloads/medium)
for _ in $(seq "$1"); do
	load crc32c_generic dummy brd loop minix nf_tables

	# minix over loop over brd.
	losetup /dev/loop3 /dev/ram9
	mkfs.minix /dev/loop3 300 >/dev/null
	mount -t minix /dev/loop3 /mnt
	cp /payloads/medium /mnt
	umount /mnt
	mount -t minix /dev/loop3 /mnt
	[ "$(sha256sum </mnt/medium)" = "$expected" ]
	umount /mnt
	losetup -d /dev/loop3

	nft 'add table ip6 t; add chain ip6 t c { type filter hook output priority 1; }
		add rule ip6 t c ip6 daddr { 2001:db8::2, 2001:db8::3 } counter'
	/bin/ip -batch - <<-END
		link set dummy0 up
		address add 2001:db8::1/64 dev dummy0 nodad
	END
	ping -c 1 -W 1 2001:db8::2 | grep -q '^1 packets transmitted, 0 packets received'
	nft list ruleset | grep -q 'counter packets 1 '
	[ "$(cat /sys/class/net/dummy0/statistics/tx_packets)" -gt 0 ]
	nft flush ruleset

	# The rules hold their module until a work item has freed them.
	until [ "$(cat /sys/module/nf_tables/refcnt)" = 0 ]; do
		sleep 0.05
	done
	rmmod minix loop brd dummy nf_tables nfnetlink libcrc32c crc32c_generic
done
