#!/bin/sh
# filesystem TYPE MKFS...: write files, unmount, and read them back from the device.
# With busybox alone: `filesystem ext4 mke2fs`. Load `loop` and the file system first.
set -e
type=$1
shift

# Sparse, and just above the least that mkfs.xfs accepts.
truncate -s 320M /tmp/disk
losetup /dev/loop0 /tmp/disk
"$@" /dev/loop0 >/dev/null
mount -t "$type" /dev/loop0 /mnt
for size in 1 4095 70001 1000003; do
	head -c "$size" /dev/urandom | tee "/mnt/$size" | md5sum | sed "s|-|/mnt/$size|"
done >/tmp/sums
umount /mnt

mount -t "$type" /dev/loop0 /mnt
md5sum -c /tmp/sums
umount /mnt
losetup -d /dev/loop0
rm /tmp/disk
