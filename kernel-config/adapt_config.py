"""adapt_config.py FILE SOURCE OBJECTS: make OBJECTS/.config from a user's, with the monitor on.

It prints what had to change, and why. The reasons come from the monitor's Kconfig.
"""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NoReturn

HERE = Path(__file__).resolve().parent
KCONFIG = HERE / "overlay/arch/x86/bulkhead/Kconfig"
OFF = "n"

Options = dict[str, str]


def fail(message: str) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(2)


def read_options(path: Path) -> Options:
    """Read a .config or a fragment. The names lack their CONFIG_."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError):
        fail(f"{path}: not readable as UTF-8 text; unpack it, or save it as that")
    options = {}
    for number, line in enumerate(map(str.strip, text.splitlines()), start=1):
        if found := re.fullmatch(r"CONFIG_(\w+)=(.+)|# CONFIG_(\w+) is not set", line):
            options[found[1] or found[3]] = found[2] or OFF
        elif line and not line.startswith("#"):
            fail(f"{path}:{number}: not CONFIG_NAME=VALUE; give a kernel's .config")
    return options


def forbidden() -> dict[str, str]:
    """Map each option that the monitor cannot host to the reason."""
    reasons, reason = {}, ""
    monitor = KCONFIG.read_text().partition("\thelp\n")[0]
    for line in map(str.strip, monitor.splitlines()):
        if line.startswith("#"):
            reason = line.removeprefix("# ")
        elif line.startswith("depends on"):
            reasons |= {a or b: reason for a, b in re.findall(r"!(\w+)|(\w+)=n", line)}
    return reasons


def selectors(source: Path) -> dict[str, set[str]]:
    """Map each option to those that may select it."""
    found: dict[str, set[str]] = {}
    for path in source.rglob("Kconfig*"):
        name = ""
        text = path.read_text(errors="replace") if path.is_file() else ""
        for word, symbol in re.findall(r"^\s*(menuconfig|config|select)\s+(\w+)", text, re.M):
            if word == "select":
                found.setdefault(symbol, set()).add(name)
            else:
                name = symbol
    return found


def resolve(options: Options, source: Path, objects: Path) -> Options:
    """Write the options, have Kconfig settle them, and return those that are on."""
    objects.mkdir(exist_ok=True)
    lines = (
        f"# CONFIG_{name} is not set\n" if value == OFF else f"CONFIG_{name}={value}\n"
        for name, value in options.items()
    )
    (objects / ".config").write_text("".join(lines))
    environment = {name: os.environ[name] for name in os.environ if not name.startswith("MAKE")}
    command = ["make", "-s", "-C", str(source), f"O={objects}", "olddefconfig"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        fail(f"{done.stderr}{objects}/.config: Kconfig failed; see above")
    return {name: v for name, v in read_options(objects / ".config").items() if v != OFF}


def main(file: Path, source: Path, objects: Path) -> None:
    """Turn off what is forbidden, and then whatever turns that on again."""
    own, needed = read_options(file), read_options(HERE / "config/monitor.config")
    if own.get("X86_64", own.get("64BIT")) != "y" or "ARM64" in own:
        fail(f"{file}: does not set CONFIG_X86_64=y; give the whole .config of an x86-64 kernel")
    before = resolve(own, source, objects)

    # The package must not take the place of a distribution's.
    suffix = own.get("LOCALVERSION", "").strip('"').removesuffix("-bulkhead")
    own = {name: value for name, value in own.items() if name not in needed}
    own |= needed | {"LOCALVERSION": f'"{suffix}-bulkhead"'}
    reasons, selected_by = forbidden(), selectors(source)
    while True:
        after = resolve(own | dict.fromkeys(reasons, OFF), source, objects)
        more = {
            selector: f"It selects CONFIG_{name}."
            for name in reasons.keys() & after.keys()
            for selector in selected_by.get(name, set()) & after.keys() - reasons.keys()
            if selector not in ("X86", "X86_64")
        }
        if not more:
            break
        reasons |= more
    if missing := sorted(needed.keys() - after.keys()):
        culprits = " ".join(sorted(reasons.keys() & after.keys())) or "what it depends on"
        fail(f"{file}: Kconfig drops CONFIG_{missing[0]}; look at {culprits}")

    lost = before.keys() - after.keys()
    for name in sorted(lost & reasons.keys()):
        print(f"Turned off CONFIG_{name}. {reasons[name]}")
    if rest := sorted(lost - reasons.keys()):
        print(f"These {len(rest)} went with them, or need mappings that the monitor lacks:")
        print(textwrap.fill(" ".join(rest), 100, initial_indent="  ", subsequent_indent="  "))
    for name in sorted(needed.keys() - before.keys()):
        print(f"Turned on CONFIG_{name}.")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
