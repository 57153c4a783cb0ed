#!/bin/sh
# Runs the hooks that make the initramfs and the boot menu, as Debian's own kernels do.
set -e

release=@RELEASE@
script=@SCRIPT@

case $script:$1 in
postinst:configure) depmod "$release" ;;
preinst:install | preinst:upgrade | prerm:remove | postrm:*) ;;
*) exit 0 ;;
esac

if [ -d "/etc/kernel/$script.d" ]; then
	DEB_MAINT_PARAMS="$*" run-parts --report --exit-on-error --arg="$release" \
		--arg="/boot/vmlinuz-$release" "/etc/kernel/$script.d"
fi

# What depmod wrote belongs to no package.
if [ "$script:$1" = postrm:remove ]; then
	rm -f "/usr/lib/modules/$release"/modules.*
	rmdir "/usr/lib/modules/$release" 2>/dev/null || true
fi
