#!/bin/sh
# build.sh DIR [CONFIG_NAME...]: build the companion kernel.
# Run again, it redoes only what changed.
#
#   DIR/bzImage, DIR/vmlinux, DIR/lib/modules/VERSION/   rewritten; confined, if in policies/
#   DIR/unrewritten/vmlinux, DIR/unrewritten/modules/    as they were linked, with BTF for DWARF
#   DIR/policies/                                        policies/, bound to these modules
#   DIR/policy                                           for /etc/bulkhead/policy in the initramfs
#
# Options that are named are turned off. That makes a kernel to compare with: DIR/bzImage alone.
#
# BULKHEAD_REWRITE names the rewriter; by default, the one that `make setup` installs.
set -eu

fail() {
	echo "$*" >&2
	exit 2
}

if [ $# -lt 1 ] || [ -z "$1" ]; then
	fail "usage: $0 DIR [CONFIG_NAME...]"
fi
here=$(dirname "$(realpath "$0")")
checkout=$(dirname "$here")
out=$(realpath -m -- "$1")
source=$out/source
objects=$out/objects
package=linux-source-6.1
outputs="bzImage vmlinux lib unrewritten policies policy"
shift
without=$*

for option; do
	cat "$here"/config/*.config | sed -n 's/^\(CONFIG_[^=]*\)=.*/\1/p' | grep -qxFe "$option" ||
		fail "$option: not set in $here/config; name an option that is"
done
case $out in
*[[:space:]:%]*) fail "$out: Kbuild cannot use a path with a space, : or %; choose another" ;;
esac
rewriter=${BULKHEAD_REWRITE:-$checkout/.venv/bin/bulkhead-rewrite}
found=$(command -v "$rewriter") || fail "$rewriter: not found; run make setup"
case $found in
*/*) rewriter=$(realpath -s "$found") ;; # Kbuild runs in another directory.
esac

# The options of the make that runs us must not reach Kbuild.
kbuild() {
	env -u MAKEFLAGS -u MFLAGS -u MAKELEVEL \
		make -s -j"$(nproc)" -C "$source" O="$objects" BULKHEAD_REWRITE="$rewriter" \
		CFLAGS_MODULE=-g "$@"
}

# Whether the step $1 last finished with the inputs $2. If not, it is to be done again.
is_current() {
	[ "$(cat "$out/$1.sum" 2>/dev/null)" = "$2" ] && return
	rm -f "$out/$1.sum"
	return 1
}

finished() {
	echo "$2" >"$out/$1.sum"
}

# Children inherit the lock, so it also outlasts a compiler that survives us.
lock() {
	mkdir -p "$out" 2>/dev/null || fail "$out: cannot make this directory; choose another"
	exec 9>>"$out/lock"
	flock -n 9 && return
	echo "Waiting for another build in $out"
	flock 9
}

fetch() {
	offered=$(LC_ALL=C apt-cache policy $package | sed -n 's/^ *Candidate: \([0-9]\)/\1/p')
	have=$(cat "$out/source.version" 2>/dev/null) || have=
	if [ -d "$source" ] && [ -n "$have" ] && dpkg --compare-versions "$offered" le "$have"; then
		return
	fi
	[ -n "$offered" ] || fail "apt does not offer $package; use Debian 12, and run apt-get update"
	echo "Fetching $package $offered"
	rm -rf "$out/fetch"
	mkdir -p "$out/fetch/source"
	(cd "$out/fetch" && apt-get -qq -o Acquire::Retries=3 download "$package=$offered") ||
		fail "cannot download $package $offered; run apt-get update"
	dpkg-deb --fsys-tarfile "$out"/fetch/*.deb | tar -xO ./usr/src/$package.tar.xz |
		tar -x -I 'xz -T0' -C "$out/fetch/source" --strip-components=1
	# The new files are dated before the old objects, which make would therefore keep.
	rm -rf "$out/source.version" "$source" "$out/pristine" "$out/applied" "$objects"
	mv "$out/fetch/source" "$source"
	echo "$offered" >"$out/source.version"
	rm -r "$out/fetch"
}

# Patch copies of the original files, and touch in the tree only those that come out
# different: a newer pgtable.h alone would rebuild everything.
apply() {
	mkdir -p "$out/pristine" "$out/applied"
	sed -n 's|^--- a/||p' "$here"/patches/*.patch | while read -r file; do
		[ -f "$out/pristine/$file" ] || (cd "$source" && cp --parents "$file" "$out/pristine")
	done
	staged=$out/staged
	rm -rf "$staged"
	cp -r "$out/pristine" "$staged"
	for patch in "$here"/patches/*.patch; do
		patch -s -f -p1 --fuzz=0 --no-backup-if-mismatch -d "$staged" <"$patch" ||
			fail "$patch: does not apply to this $package; update the patch"
	done
	cp -r "$here/overlay/." "$staged"
	mkdir "$staged/arch/x86/bulkhead/gate-stubs"
	cp "$here"/../gate-stubs/*.h "$staged/arch/x86/bulkhead/gate-stubs"

	(cd "$out/applied" && find . -type f) | while read -r file; do
		[ -f "$staged/$file" ] || rm -f "$source/$file"
	done
	(cd "$staged" && find . -type f) | while read -r file; do
		cmp -s "$staged/$file" "$source/$file" || (cd "$staged" && cp --parents "$file" "$source")
	done
	rm -r "$out/applied"
	mv "$staged" "$out/applied"
}

wanted_options() {
	edits=
	for option in $without; do
		edits="$edits s/^$option=.*/# $option is not set/;"
	done
	sed "$edits" "$here"/config/*.config
}

configure() {
	inputs=$(wanted_options | cat - "$source/arch/x86/bulkhead/Kconfig" | cksum)
	if is_current config "$inputs" && [ -f "$objects/.config" ]; then
		return
	fi
	rm -f "$out/config.sum"
	# Start from nothing, as tinyconfig does, but in one step: each one rebuilds what it touches.
	wanted_options | cat "$source/kernel/configs/tiny-base.config" - >"$out/wanted.config"
	kbuild KCONFIG_ALLCONFIG="$out/wanted.config" allnoconfig
	# Kconfig drops an option without a word when its dependencies are not met.
	if dropped=$(wanted_options | grep '^CONFIG_' | grep -vxFf "$objects/.config"); then
		fail "$here/config: Kconfig dropped $(echo "$dropped" | xargs); add what they depend on"
	fi
	for option in $without; do
		! grep -q "^$option=" "$objects/.config" ||
			fail "$option: Kconfig kept it on; also name what selects it"
	done
	finished config "$inputs"
}

dates_in() {
	find "$1" -type f -printf '%T@ %p\n' | cksum
}

# The arguments are for find: where to look, and then what to leave out.
contents_of() {
	(cd "$checkout" && find "$@" -name __pycache__ -prune -o -type f -print0 |
		LC_ALL=C sort -z | xargs -0 cksum | cksum)
}

# The arguments are Kbuild's targets.
compile() {
	# Kbuild does not know what the rewriter is made of. Policies have no bearing on vmlinux.
	inputs="$rewriter $(contents_of rewriter patterns gate-stubs \
		\( -name policy -o -name confine -o -name imports.toml -o -name objects.toml \) -prune -o)"
	if ! is_current rewriter "$inputs"; then
		rm -f "$objects/vmlinux"
		finished rewriter "$inputs"
	fi
	# Nor is it quick to see that there is nothing to do.
	inputs="$(dates_in "$source") $({ gcc --version && ld --version; } | cksum)"
	if is_current objects "$inputs $(dates_in "$objects")"; then
		return
	fi
	echo "Building in $objects"
	kbuild "$@"
	finished objects "$inputs $(dates_in "$objects")"
}

# Keep a copy of each module without DWARF, and its types beside it as NAME.btf.
describe() {
	command -v pahole >/dev/null || fail "pahole: not found; run make setup"
	# shellcheck disable=SC2016 # The inner shell expands these.
	(cd "$objects" && xargs -r -n 8 -P "$(nproc)" sh -ec '
		for module; do
			copy=$0/$module
			[ ! -f "$copy" ] || [ -z "$(find "$copy" -newer "$module")" ] || continue
			mkdir -p "${copy%/*}"
			pahole --btf_encode_detached="${copy%.ko}.btf" "$module"
			strip --strip-debug -o "$copy.new" "$module"
			mv "$copy.new" "$copy"
		done' "$out/described" <modules.order) || fail "cannot make the modules' BTF; see above"
}

have_outputs() {
	for output in $outputs; do
		[ -e "$out/$output" ] || return 1
	done
}

# Make all outputs under another name, so that nothing is left to fail once the first is replaced.
publish() {
	inputs=$(cd "$objects" && {
		cat "$out/rewriter.sum"
		contents_of rewriter patterns kernel-config -path 'kernel-config/*' \
			! -path 'kernel-config/policies*' -prune -o
		xargs cksum arch/x86/boot/bzImage vmlinux "$source/scripts/Makefile.modinst" <modules.order
	} | cksum)
	if is_current outputs "$inputs" && have_outputs; then
		return
	fi
	new=$out/new
	rm -rf "$new" "$out/old" "$out/outputs.sum"
	mkdir -p "$new/unrewritten/modules" "$new/policies" "$out/old" "$out/described"
	describe
	sed 'p; s/\.ko$/.btf/' "$objects/modules.order" |
		(cd "$out/described" && xargs -r cp --parents -t "$new/unrewritten/modules")
	bound=
	if [ -n "$(find "$here" -path "$here/policies/*.policy")" ]; then
		bound=$new/policies
		"$rewriter" policy generate "$new/unrewritten/modules" -o "$bound" \
			--from "$here/policies" --only-stored >/dev/null
	fi
	kbuild INSTALL_MOD_PATH="$new" INSTALL_MOD_STRIP=1 BULKHEAD_POLICY="$bound" modules_install
	installed=$new/lib/modules/$(cat "$objects/include/config/kernel.release")
	# Without depmod, Kbuild only warns.
	[ -f "$installed/modules.dep" ] || fail "depmod made no modules.dep; install kmod"
	if [ -n "$bound" ]; then
		"$rewriter" policy compile "$bound" --modules "$installed" -o "$new/policy"
	else
		echo "bulkhead-policy 1" >"$new/policy"
	fi
	cp "$objects/arch/x86/boot/bzImage" "$objects/vmlinux" "$new"
	cp "$objects/vmlinux.unrewritten" "$new/unrewritten/vmlinux"

	trap '' HUP INT TERM
	for output in $outputs; do
		[ ! -d "$out/$output" ] || mv "$out/$output" "$out/old"
		mv "$new/$output" "$out"
	done
	finished outputs "$inputs"
	rm -r "$new" "$out/old"
}

lock
fetch
apply
configure
if [ -n "$without" ]; then
	compile bzImage
	cp "$objects/arch/x86/boot/bzImage" "$out/bzImage.new"
	mv "$out/bzImage.new" "$out/bzImage"
	# A later build with every option must not take this image for its own.
	rm -f "$out/outputs.sum"
	echo "$out/bzImage is up to date, without $without"
	exit
fi
compile bzImage modules
publish
echo "$out/bzImage, $out/lib/modules and $out/policy are up to date"
