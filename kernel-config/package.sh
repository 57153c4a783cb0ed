#!/bin/sh
# package.sh DIR DESTINATION: make a Debian package of the kernel that build.sh left in DIR.
#
# With SECURE_BOOT_KEY and SECURE_BOOT_CERT, two PEM files, the image is signed for Secure Boot.
set -eu

fail() {
	echo "$*" >&2
	exit 2
}

[ $# -eq 2 ] || fail "usage: $0 DIR DESTINATION"
templates=$(dirname "$(realpath "$0")")/package
kernel=$1
destination=$2
key=${SECURE_BOOT_KEY-}
certificate=${SECURE_BOOT_CERT-}

for file in bzImage policy source.version objects/.config; do
	[ -f "$kernel/$file" ] || fail "$kernel/$file: not found; run build.sh on $kernel"
done
if [ -n "$key$certificate" ]; then
	[ -r "$key" ] || fail "SECURE_BOOT_KEY=$key: cannot be read; name the key's PEM file"
	[ -r "$certificate" ] || fail "SECURE_BOOT_CERT=$certificate: cannot be read; name the certificate's PEM file"
fi
release=$(cat "$kernel/objects/include/config/kernel.release")
# With the time in its version, apt takes a new policy or configuration for an upgrade.
version=$(cat "$kernel/source.version")+$(date -u -d "@${SOURCE_DATE_EPOCH:-$(date +%s)}" +%Y%m%d%H%M%S)
name=linux-image-$(echo "$release" | tr 'A-Z_' 'a-z-')

mkdir -p "$destination" 2>/dev/null || fail "$destination: cannot make this directory; choose another"
work=$(mktemp -d "$(realpath "$destination")/.package-XXXXXX")
trap 'rm -rf "$work"' EXIT
trap 'exit 2' HUP INT TERM
root=$work/root
umask 022

# fill TEMPLATE MODE PLACE
fill() {
	sed "s/@NAME@/$name/g; s/@RELEASE@/$release/g; s/@VERSION@/$version/g; s/@SCRIPT@/${3##*/}/g" \
		"$templates/$1" >"$work/filled"
	install -D -m "$2" "$work/filled" "$root/$3"
}

modules=$root/usr/lib/modules/$release
mkdir -p "$root/boot" "$modules"
if [ -n "$key" ]; then
	sbsign --key "$key" --cert "$certificate" --output "$root/boot/vmlinuz-$release" \
		"$kernel/bzImage" >"$work/said" 2>&1 || fail "$key: sbsign says: $(head -n 1 "$work/said")"
else
	cp "$kernel/bzImage" "$root/boot/vmlinuz-$release"
fi
cp "$kernel/objects/.config" "$root/boot/config-$release"
(cd "$kernel/lib/modules/$release" && cp -r kernel modules.order modules.builtin modules.builtin.modinfo "$modules")
cp "$kernel/policy" "$modules/bulkhead.policy"
chmod -R u=rwX,go=rX "$root"

# Each release has hooks of its own, so that several can be installed.
fill initramfs-tools.sh 755 "usr/share/initramfs-tools/hooks/bulkhead-policy-$release"
fill dracut.sh 755 "usr/lib/dracut/modules.d/90bulkhead-policy-$release/module-setup.sh"
size=$(du -sk "$root" | cut -f1)
fill control 644 DEBIAN/control
echo "Installed-Size: $size" >>"$root/DEBIAN/control"
for script in preinst postinst prerm postrm; do
	fill maintainer-script.sh 755 DEBIAN/$script
done

package=$destination/${name}_${version}_amd64.deb
dpkg-deb --root-owner-group --build "$root" "$work/package.deb" >/dev/null
mv "$work/package.deb" "$package"
echo "$package"
[ -n "$key" ] || echo "Its image is not signed. For Secure Boot, set SECURE_BOOT_KEY and SECURE_BOOT_CERT." >&2
! grep -q '^CONFIG_BULKHEAD_SELFTEST=' "$kernel/objects/.config" ||
	echo "It has the self-test and bulkhead.weaken=, and is not for production." >&2
