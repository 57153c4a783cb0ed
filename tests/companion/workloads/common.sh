# shellcheck shell=dash
# For the workloads, which run in a guest.

# The shell would take busybox's applets, which can do less.
ip() { /bin/ip "$@"; }
tc() { /bin/tc "$@"; }
losetup() { /bin/losetup "$@"; }

# For a command that is here for its error path.
may_fail() { "$@" >/dev/null 2>&1 || true; }

inside() {
	local namespace="$1"
	shift
	nsenter "-n/run/netns/$namespace" "$@"
}

# Join the namespaces $1 and $2 by the network $3, where they are hosts 1 and 2.
# An empty name is the first namespace. The devices are left$3 and right$3.
# Two queues are for sch_multiq.
join() {
	ip link add "left$3" ${1:+netns "$1"} numtxqueues 2 type veth peer name "right$3" netns "$2"
	ip ${1:+-n "$1"} -batch - <<-END
		link set lo up
		address add 10.0.$3.1/24 dev left$3
		address add fd00:$3::1/64 dev left$3
		link set left$3 up
	END
	ip -n "$2" -batch - <<-END
		link set lo up
		address add 10.0.$3.2/24 dev right$3
		address add fd00:$3::2/64 dev right$3
		link set right$3 up
	END
	settle "$1"
	settle "$2"
}

# Wait for duplicate address detection.
settle() {
	while ip ${1:+-n "$1"} -6 address show tentative -dadfailed | grep -q inet6; do
		sleep 0.5
	done
}

# Run the commands at once, and fail if one does.
together() {
	local job jobs=
	for job; do
		eval "$job" &
		jobs="$jobs $!"
	done
	for job in $jobs; do
		wait "$job"
	done
}

modules_like() {
	for file in /modules/*.ko; do
		file=${file##*/}
		echo "${file%.ko}"
	done | grep -E "$1" | grep -v ^bulkhead
}

# /proc/modules lists a module before those that it uses.
unload_all() {
	cut -d ' ' -f 1 /proc/modules | while read -r module; do
		may_fail rmmod "$module"
	done
}

drop_caches() { echo 3 >/proc/sys/vm/drop_caches; }

mkdir -p /run/netns
