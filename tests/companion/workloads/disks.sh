# shellcheck shell=dash source-path=SCRIPTDIR
# brd, loop and minix: each format on each kind of device, until it is full.
# shellcheck source=common.sh
. /etc/common.sh

# use DEVICE MKFS_OPTION...
use() {
	local device="$1" place="/mnt/${1##*/}"
	shift
	mkdir -p "$place"
	mkfs.minix "$@" "$device" 1100 >/dev/null
	mount -t minix "$device" "$place"
	together "taskset 1 files $place/a 1" "taskset 2 files $place/b 2"
	sync
	drop_caches
	find "$place" -type f -exec cat {} + >/dev/null
	ls -lR "$place" >/dev/null
	df "$place" >/dev/null
	may_fail dd if=/dev/zero of="$place/full" bs=64k
	may_fail mkdir "$place/no-room"
	may_fail ln -s target "$place/no-room-either"
	may_fail fsfreeze --freeze "$place"
	may_fail fsfreeze --unfreeze "$place"
	mount -o remount,ro "$place"
	may_fail touch "$place/read-only"
	mount -o remount,rw "$place"
	umount "$place"

	mount -t minix -o ro "$device" "$place"
	tar -c -C "$place" . >/dev/null
	umount "$place"
	mount -t minix -o sync,dirsync "$device" "$place"
	rm -r "$place/full" "$place/a"
	mkdir "$place/c"
	head -c 20000 /bin/busybox >"$place/c/synchronous"
	mv "$place/c" "$place/b"
	umount "$place"
}

raw() {
	dd if=/dev/urandom of="$1" bs=4k count=20 conv=fsync
	dd if=/dev/urandom of="$1" bs=512 count=9 seek=333 oflag=direct
	dd if=/dev/zero of="$1" bs=512k count=2 seek=1 oflag=direct
	dd if="$1" of=/dev/null bs=64k count=30 iflag=direct
	blockdev --flushbufs "$1"
	dd if="$1" of=/dev/null bs=1k count=600
	may_fail blkdiscard -o 4096 -l 65536 "$1"
	may_fail blockdev --rereadpt "$1"
	may_fail mount -t minix "$1" /mnt
	may_fail dd if=/dev/zero of="$1" bs=1M seek=100 count=1
}

# Leave so little memory that cached files are reclaimed.
press_on_memory() {
	mkdir -p /mnt/ballast
	mount -t tmpfs -o size=100% tmpfs /mnt/ballast
	spare=$(awk '/MemFree/ { print $2 - 9000 }' /proc/meminfo)
	spare=$((spare - $(cat /proc/sys/vm/min_free_kbytes)))
	may_fail fallocate -l "${spare}k" /mnt/ballast/file
	may_fail dd if=/dev/ram0 of=/dev/null bs=64k
	may_fail dd if=/dev/ram5 of=/dev/null bs=64k
	find /mnt/ram1 -type f -exec cat {} + >/dev/null
	umount /mnt/ballast
}

load brd loop minix
raw /dev/ram0
use /dev/ram0 -1 -n 14
use /dev/ram1 -3
mkfs.minix -3 /dev/ram1 >/dev/null

mkdir /mnt/ramfs
mount -t ramfs ramfs /mnt/ramfs
truncate -s 3M /mnt/ramfs/image /tmp/image
losetup /dev/loop0 /mnt/ramfs/image
busybox losetup -o 8192 /dev/loop1 /tmp/image
together "raw /dev/loop0" "raw /dev/loop1"
together "use /dev/loop0 -2" "use /dev/loop1 -1 -n 30"
may_fail losetup /dev/loop0 /tmp/image
losetup --list >/dev/null
cat /sys/block/loop0/loop/* /sys/block/ram0/stat >/dev/null
truncate -s 4M /tmp/image
losetup --set-capacity /dev/loop1
losetup --detach-all

# A loop device over a disk, over a file of minix, and one that goes with its mount.
losetup --direct-io=on --sector-size 1024 /dev/loop2 /dev/ram2
raw /dev/loop2
losetup -d /dev/loop2
mount -t minix /dev/ram1 /mnt/ram1
truncate -s 2M /mnt/ram1/image
use "$(losetup --find --show /mnt/ram1/image)" -3
losetup --detach-all
mkdir /mnt/nested
mount -t minix -o loop /mnt/ram1/image /mnt/nested
cp /bin/sockets /mnt/nested
may_fail /mnt/nested/sockets
# Leave it to the flusher threads.
sysctl -qw vm.dirty_expire_centisecs=10 vm.dirty_writeback_centisecs=10
sleep 2
umount /mnt/nested
losetup --read-only --partscan /dev/loop20 /tmp/image
may_fail dd if=/dev/zero of=/dev/loop20 count=1
losetup -d /dev/loop20
press_on_memory
umount /mnt/ram1
# Idle workers of loop end after a minute.
losetup /dev/loop0 /tmp/image
raw /dev/loop0
sleep 62
losetup -d /dev/loop0
rmmod minix loop brd

insmod /modules/brd.ko rd_nr=1 rd_size=2000 max_part=4
insmod /modules/loop.ko max_loop=2 max_part=3
load minix
mknod /dev/ram-on-demand b 1 12
may_fail dd if=/dev/ram-on-demand of=/dev/null count=1
use /dev/ram0 -2 -i 64
rmmod brd loop minix
