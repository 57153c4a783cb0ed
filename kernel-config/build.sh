#!/bin/sh
# build.sh [OPTION...] DIR [CONFIG_NAME...]: build the companion kernel.
# Run again, it redoes only what changed.
#
#   DIR/bzImage, DIR/vmlinux, DIR/lib/modules/VERSION/   rewritten, and the modules confined
#   DIR/unrewritten/vmlinux, DIR/unrewritten/modules/    as they were linked, with BTF for DWARF
#   DIR/policies/                                        the policies of the confined modules
#   DIR/policy                                           for /etc/bulkhead/policy in the initramfs
#
# By default the configuration is config/server/ with config/testing/, and every module that
# config/unconfined does not name is confined, with the action kill.
#
#   --server          leave out config/testing/, and confine no module
#   --config FILE     start from this .config, list what has to be off, and confine no module
#   --confine         confine those modules, each with the action that its coverage supports
#   --policies DIR    confine the modules that have a stored policy there, by those rules alone;
#                     with --confine, add those rules to the derived ones
#   --configure-only  stop once DIR/objects/.config is written
#   --stock           apply no patch, which makes the same kernel without the monitor
#
# A CONFIG_NAME is turned off. That also makes a kernel to compare with: DIR/bzImage alone.
#
# BULKHEAD_REWRITE names the rewriter; by default, the one that `make setup` installs.
set -eu

fail() {
	echo "$*" >&2
	exit 2
}

here=$(dirname "$(realpath "$0")")
checkout=$(dirname "$here")
usage="usage: $0 [--server | --config FILE] [--confine] [--policies DIR] [--configure-only] [--stock] DIR [CONFIG_NAME...]"
profile=testing own_config='' confine='' policies='' configure_only='' stock=''
while [ $# -gt 0 ]; do
	case $1 in
	--server) profile=server ;;
	--configure-only) configure_only=y ;;
	--confine) confine=y ;;
	--stock) stock=y ;;
	--config)
		[ -f "${2-}" ] || fail "${2-}: not a file; give --config a kernel's .config"
		profile=own own_config=$(realpath -- "$2")
		shift
		;;
	--policies)
		[ -d "${2-}" ] || fail "${2-}: not a directory; give --policies one that holds NAME.policy files"
		policies=$(realpath -- "$2")
		shift
		;;
	-*) fail "$usage" ;;
	*) break ;;
	esac
	shift
done
[ -n "${1-}" ] || fail "$usage"
action=
[ $profile != testing ] || [ -n "$confine$policies" ] || confine=y action=kill
out=$(realpath -m -- "$1")
source=$out/source
objects=$out/objects
package=linux-source-6.12
outputs="bzImage vmlinux lib unrewritten policies policy"
shift
without=$*

# The options of the fragments. Where two set the same option, the later one counts.
fragments() {
	{
		cat "$here"/config/server/*.config
		[ $profile = server ] || cat "$here"/config/testing/*.config
		cat "$here/config/monitor.config"
	} | tac | awk -F= '/^CONFIG_/ && !seen[$1]++' | tac
}

if [ $profile = own ] && [ -n "$without$stock" ]; then
	fail "--config takes neither --stock nor a CONFIG_NAME; change the file instead"
fi
for option; do
	fragments | cut -d= -f1 | grep -qxFe "$option" ||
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
	[ -n "$offered" ] || fail "apt does not offer $package; use Debian 12 or 13, and run apt-get update"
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
	if [ -z "$stock" ]; then
		for patch in "$here"/patches/*.patch; do
			patch -s -f -p1 --fuzz=0 --no-backup-if-mismatch -d "$staged" <"$patch" ||
				fail "$patch: does not apply to this $package; update the patch"
		done
		cp -r "$here/overlay/." "$staged"
		mkdir "$staged/arch/x86/bulkhead/gate-stubs"
		cp "$here"/../gate-stubs/*.h "$staged/arch/x86/bulkhead/gate-stubs"
	fi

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
	edits=${stock:+/^CONFIG_BULKHEAD/d;}
	for option in $without; do
		edits="$edits s/^$option=.*/# $option is not set/;"
	done
	fragments | sed "$edits"
}

configure_from_fragments() {
	# Start from nothing, as tinyconfig does, but in one step: each one rebuilds what it touches.
	wanted_options >"$out/wanted.config"
	kbuild KCONFIG_ALLCONFIG="$out/wanted.config" allnoconfig
	# Kconfig drops an option without a word when its dependencies are not met.
	if dropped=$(wanted_options | grep '^CONFIG_' | grep -v '=n$' | grep -vxFf "$objects/.config"); then
		fail "$here/config: Kconfig dropped $(echo "$dropped" | xargs); add what they depend on"
	fi
	for option in $without; do
		! grep -q "^$option=" "$objects/.config" ||
			fail "$option: Kconfig kept it on; also name what selects it"
	done
}

configure() {
	inputs=$({
		wanted_options
		[ -n "$stock" ] || cat "$source/arch/x86/bulkhead/Kconfig"
		[ -z "$own_config" ] || cat "$own_config" "$here/adapt_config.py"
	} | cksum)
	if ! is_current config "$inputs" || [ ! -f "$objects/.config" ]; then
		rm -f "$out/config.sum" "$out/config.changes"
		if [ -n "$own_config" ]; then
			python3 "$here/adapt_config.py" "$own_config" "$source" "$objects" >"$out/config.changes"
		else
			configure_from_fragments
		fi
		finished config "$inputs"
	fi
	[ -z "$own_config" ] || cat "$out/config.changes"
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
		\( -name policy -o -name 'confin*' -o -name imports.toml -o -name objects.toml \
		-o -name interfaces.toml -o -name types.toml \) -prune -o)"
	if [ -z "$stock" ] && ! is_current rewriter "$inputs"; then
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

built_modules() {
	sed 's/\.o$/.ko/' "$objects/modules.order"
}

# Keep a copy of each module without DWARF, and its types beside it as NAME.btf.
describe() {
	command -v pahole >/dev/null || fail "pahole: not found; run make setup"
	# shellcheck disable=SC2016 # The inner shell expands these.
	(cd "$objects" && built_modules | xargs -r -n 8 -P "$(nproc)" sh -ec '
		for module; do
			copy=$0/$module
			[ ! -f "$copy" ] || [ -z "$(find "$copy" -newer "$module")" ] || continue
			mkdir -p "${copy%/*}"
			pahole --btf_encode_detached="${copy%.ko}.btf" "$module"
			strip --strip-debug -o "$copy.new" "$module"
			mv "$copy.new" "$copy"
		done' "$out/described") || fail "cannot make the modules' BTF; see above"
}

have_outputs() {
	for output in $outputs; do
		[ -e "$out/$output" ] || return 1
	done
}

loaded_bytes() {
	objcopy -O binary "$1" "$new/loaded" && cksum <"$new/loaded" && rm "$new/loaded"
}

# DWARF stays in the build tree. It would make each image ten times as large. `verify` refuses an
# image that was stripped after its rewrite, so the stripped one is rewritten again.
publish_kernel() {
	cp "$objects/arch/x86/boot/bzImage" "$new"
	strip --strip-debug -o "$new/unrewritten/vmlinux" "$objects/vmlinux.unrewritten"
	"$rewriter" rewrite "$new/unrewritten/vmlinux" -o "$new/vmlinux" >/dev/null
	packed=$(loaded_bytes "$objects/vmlinux.rewritten")
	[ "$(loaded_bytes "$new/vmlinux")" = "$packed" ] ||
		fail "$new/vmlinux: differs from the kernel in the bzImage; remove $objects/vmlinux and build again"
	if grep -q '^CONFIG_DEBUG_INFO_BTF=y' "$objects/.config"; then
		objcopy -O binary --only-section=.BTF "$new/vmlinux" "$new/unrewritten/modules/vmlinux.btf"
	fi
}

# Make all outputs under another name, so that nothing is left to fail once the first is replaced.
publish() {
	inputs=$(cd "$objects" && {
		cat "$out/rewriter.sum"
		contents_of rewriter patterns
		echo "$confine $action"
		cat "$here/config/unconfined"
		[ ! -d "$policies" ] || contents_of "$policies"
		built_modules | xargs cksum arch/x86/boot/bzImage vmlinux "$source/scripts/Makefile.modinst"
	} | cksum)
	if is_current outputs "$inputs" && have_outputs; then
		return
	fi
	new=$out/new
	rm -rf "$new" "$out/old" "$out/outputs.sum"
	mkdir -p "$new/unrewritten/modules" "$new/policies" "$out/old" "$out/described"
	describe
	built_modules | sed 'p; s/\.ko$/.btf/' |
		(cd "$out/described" && xargs -r cp --parents -t "$new/unrewritten/modules")
	publish_kernel
	bound=
	[ -z "$policies" ] || [ -n "$(find "$policies" -name '*.policy')" ] || policies=
	if [ -n "$confine" ]; then
		bound=$new/policies
		"$rewriter" policy generate "$new/unrewritten/modules" -o "$bound" --kernel "$new/vmlinux" \
			--exclude "$(sed '/^#/d' "$here/config/unconfined" | xargs | tr ' ' ,)" \
			${policies:+--from "$policies"} ${action:+--action $action} >"$out/actions"
	elif [ -n "$policies" ]; then
		bound=$new/policies
		"$rewriter" policy generate "$new/unrewritten/modules" -o "$bound" \
			--from "$policies" --only-stored >/dev/null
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

	trap '' HUP INT TERM
	for output in $outputs; do
		[ ! -d "$out/$output" ] || mv "$out/$output" "$out/old"
		mv "$new/$output" "$out"
	done
	finished outputs "$inputs"
	rm -r "$new" "$out/old"
}

publish_image_alone() {
	cp "$objects/arch/x86/boot/bzImage" "$out/bzImage.new"
	mv "$out/bzImage.new" "$out/bzImage"
	# A later build with every option must not take this image for its own.
	rm -f "$out/outputs.sum"
}

lock
fetch
apply
configure
if [ -n "$configure_only" ]; then
	echo "$objects/.config is up to date"
elif [ -n "$without" ]; then
	compile bzImage
	publish_image_alone
	echo "$out/bzImage is up to date, without $without"
elif [ -n "$stock" ]; then
	compile bzImage modules
	if [ ! -d "$out/lib" ] || ! is_current stock "$(cat "$out/objects.sum")"; then
		rm -rf "${out:?}/lib"
		kbuild INSTALL_MOD_PATH="$out" INSTALL_MOD_STRIP=1 modules_install
		publish_image_alone
		finished stock "$(cat "$out/objects.sum")"
	fi
	echo "$out/bzImage and $out/lib/modules are up to date, without the monitor"
else
	compile bzImage modules
	publish
	echo "$out/bzImage, $out/lib/modules and $out/policy are up to date"
fi
