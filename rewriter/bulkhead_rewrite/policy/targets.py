"""The names by which the kernel knows memory, and those that no policy may grant."""

import re
from collections.abc import Iterator

from .model import Policy, Rule, WriteRule

SYMBOL = r"[A-Za-z_$][\w.$]*(?:#\d+)?"
FUNCTION = re.compile(rf"(?:\w+:)?{SYMBOL}", re.ASCII)
FORMS = (
    "slab:CACHE, kmalloc:FUNCTION, vmalloc:FUNCTION, data:SYMBOL, percpu:SYMBOL, stack:FUNCTION, "
    "page:cache, page:anon, page:FUNCTION, memmap:page, alloc_percpu:FUNCTION, task:current, "
    "inode:any, type:STRUCTURE or heap:MODULE"
)
TARGET = re.compile(
    rf"slab:[!-~]+|(?:kmalloc|vmalloc|data|percpu|alloc_percpu|stack|page):{FUNCTION.pattern}"
    r"|memmap:page|task:current|inode:any|(?:heap|type):\w+",
    re.ASCII,
)
MEMBER = re.compile(r"\w+(?:\.\w+)+", re.ASCII)
UNTYPED_CODE = ("bpf:*", "unconfined:*")
CHANGE_CREDENTIALS = ("commit_creds", "override_creds", "prepare_kernel_cred")

_CREDENTIALS = ("slab:cred", "slab:cred_jar", "data:init_cred", "type:cred")  # 6.1: the second
_REFERENCE_COUNT = 8
_FORBIDDEN = {
    r"(?:data|percpu):_*bulkhead_[\w.]*": "it belongs to the monitor",
    r"data:(?:init_top_pgt|early_top_pgt|level\d_\w+_pgt)": "it is a page table",
    r"data:(?:idt_table|sys_call_table)|percpu:(?:gdt_page|cpu_tss_rw)": "it directs the CPU",
    r"data:(?:modprobe_path|core_pattern|poweroff_cmd|uevent_helper)": "root runs what it names",
}
# Policies that were learned may hold these. One that is derived may not.
_TOO_WIDE = {
    "page:other": "it is every page that has no other name",
    "percpu:dynamic": "it takes in the allocators' free lists",
    r"alloc_percpu:(?:setup_zone_pageset|setup_per_cpu_pageset)": "it is the page allocator's",
    r"slab:(?:kmalloc|dma-kmalloc|kmem_cache).*": "it takes in objects of every kind",
    r"\w+:alloc_large_system_hash": "it is every hash table of the core",
}
_FORBIDDEN_CALLS = {
    r"_*bulkhead_[\w.]*": "it belongs to the monitor",
    "|".join(CHANGE_CREDENTIALS): "it changes credentials",
}


def is_one_name(target: str) -> bool:
    """Tell whether a target is free of what a glob, a list or quoting leaves in a cache's name."""
    name = re.sub(r"(?<=\w)-\*\Z", "", target)  # slab:bio-* is one class of caches
    return not re.search(r"""[*?"']|[,;]\Z|[,;]slab:|\Aslab:[\[{]""", name)


def has_offsets(target: str) -> bool:
    """Tell whether the kernel knows where in an object of this target a store falls."""
    is_class = target == "percpu:dynamic" or target.endswith("*")
    return not target.startswith(("page:", "heap:")) and not is_class


def why_forbidden(write: WriteRule) -> str | None:
    """Say why no policy may hold this bound grant, or return None if one may."""
    if write.target in _CREDENTIALS:
        is_count = write.end <= _REFERENCE_COUNT
        return None if is_count else "it is a credential, beyond its reference count"
    return next((why for name, why in _FORBIDDEN.items() if re.fullmatch(name, write.target)), None)


def why_too_wide(target: str) -> str | None:
    """Say why no derived policy may name this target, or return None if one may."""
    return next((why for name, why in _TOO_WIDE.items() if re.fullmatch(name, target)), None)


def why_not_freed(target: str) -> str | None:
    """Say why no policy may let a module free this target, or return None if one may."""
    if target in _CREDENTIALS:
        return "it is a credential"
    return why_forbidden(WriteRule(target, 0, 1))


def why_not_called(function: str) -> str | None:
    """Say why no policy may allow a call to this function, or return None if one may."""
    return next(
        (why for name, why in _FORBIDDEN_CALLS.items() if re.fullmatch(name, function)), None
    )


def forbidden_rules(policy: Policy) -> Iterator[tuple[Rule, str]]:
    """Yield each rule that no policy may hold, with a message. The grants must be bound."""
    reasons: list[tuple[Rule, str, str | None]] = [
        *((write, f"write {write.target}", why_forbidden(write)) for write in policy.writes),
        *((rule, f"free {name}", why_not_freed(name)) for name, rule in policy.frees.items()),
        *((rule, f"call {name}", why_not_called(name)) for name, rule in policy.calls.items()),
    ]
    if policy.is_derived:
        reasons += ((it, f"write {it.target}", why_too_wide(it.target)) for it in policy.writes)
        reasons += ((rule, f"free {it}", why_too_wide(it)) for it, rule in policy.frees.items())
    for rule, deed, why in reasons:
        if why:
            yield rule, f"nothing may {deed}: {why}; remove the rule"


def owner(name: str, *, is_target: bool) -> str | None:
    """Return the module that a function's or a target's name is qualified with, if any."""
    parts = [] if name in UNTYPED_CODE else name.split(":")
    if is_target:
        kind, *parts = parts
        if kind in ("heap", "slab"):
            return parts[0] if kind == "heap" else None
    return parts[0] if len(parts) == 2 else None
