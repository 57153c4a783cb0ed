# shellcheck shell=dash source-path=SCRIPTDIR
# What administrators do every day, and no test of a single module thinks of.
# shellcheck source=common.sh
. /etc/common.sh

load ipv6 dummy sch_htb sch_fq_codel crc32c_generic nf_tables brd loop minix overlay ext4
ip netns add names
join '' names 1
echo 'root:x:0:0::/:/bin/sh' >/etc/passwd
inside names dnsmasq --no-resolv --no-hosts --user=root --pid-file= --host-record=a.test,fd00:9::9
nslookup -type=aaaa a.test fd00:1::2 | grep fd00:9::9
# Sorting addresses connects a socket to each, as a daemon's start does.
getent ahosts :: >/dev/null
sysctl -qw net.ipv4.ping_group_range='0 0'
/bin/ping -c 1 fd00:1::2

ethtool -i dummy0
ethtool -k dummy0 >/dev/null
tc -batch - <<-END
	qdisc add dev left1 root handle 1: htb default 7
	class add dev left1 parent 1: classid 1:7 htb rate 5mbit
	qdisc add dev left1 parent 1:7 fq_codel
END
sockets stream /run/netns/names fd00:1::2 20000
may_fail nft 'add table inet t; add flowtable inet t f { hook ingress priority 0; devices = { lo }; }'
nft add table inet other

mkfs.minix -3 /dev/ram0 >/dev/null
mount -t minix /dev/ram0 /mnt
truncate -s 2M /mnt/image
busybox mke2fs -F /mnt/image >/dev/null
mkdir /inner /merged
mount -t ext4 -o loop /mnt/image /inner
busybox losetup -a
mkdir /inner/upper /inner/work
mount -t overlay -o lowerdir=/etc,upperdir=/inner/upper,workdir=/inner/work overlay /merged
echo changed >>/merged/passwd
mv /merged/passwd /merged/renamed
rm /merged/common.sh
ls -l /merged
umount /merged /inner
