"""The compartments of a guest that runs the companion kernel."""

from collections.abc import Iterable
from dataclasses import dataclass

from bulkhead_verify.vm.guest import Guest
from support.kernels import companion

# Others look these up by name as they load, which modules.dep does not show.
FIRST = ("crc32c_generic", "nls_cp932", "nls_koi8_u")


@dataclass(frozen=True)
class Compartment:
    """A line of /sys/kernel/bulkhead/compartments."""

    key: int | None  # None while it is parked
    group: int
    action: str
    sealed: bool
    entries: int
    exits: int
    stores: int
    pages: int
    stacks: int
    violations: int
    checked: bool
    lookups: int


def in_tree_names() -> list[str]:
    """The modules that `make kernel` confined, but for the self-tests. For `boot(modules=...)`."""
    names = (path.stem.replace("-", "_") for path in companion.policies().glob("*.policy"))
    return sorted(name for name in names if not name.startswith("bulkhead"))


def load_all(guest: Guest, names: Iterable[str] | None = None) -> dict[str, Compartment]:
    """Load these, or all of in_tree_names(). Each must have become a compartment."""
    wanted = in_tree_names() if names is None else list(names)
    wanted.sort(key=lambda name: name not in FIRST)
    guest.check(f"load {' '.join(wanted)}", timeout=900)
    loaded = read(guest)
    assert not (unconfined := set(wanted) - loaded.keys()), f"no compartment: {sorted(unconfined)}"
    return loaded


def read(guest: Guest) -> dict[str, Compartment]:
    """By module. The core and the monitor are left out."""
    found = {}
    for line in guest.check("cat /sys/kernel/bulkhead/compartments").splitlines():
        name, *pairs = line.split()
        fields = dict(pair.split("=") for pair in pairs)
        if name not in ("core", "monitor"):
            key, action, sealed = fields.pop("key"), fields.pop("action"), fields.pop("sealed")
            found[name] = Compartment(
                key=None if key == "parked" else int(key),
                action=action,
                sealed=sealed == "1",
                checked=fields.pop("checked") == "1",
                **{field: int(value) for field, value in fields.items()},
            )
    return found


def settled(guest: Guest) -> dict[str, Compartment]:
    """The same, once init sections and the pages that wait for a shootdown have gone."""
    companion.wait_for_init_sections(guest)
    last = None
    for _ in range(60):
        now = read(guest)
        if now == last:
            return now
        last = now
        guest.check("sleep 0.3")
    raise AssertionError(f"still changing: {last}")


def violations(guest: Guest) -> list[str]:
    return guest.check("cat /sys/kernel/bulkhead/log").splitlines()
