"""Building a candidate, confining it with `confine` alone, and running its workload."""

import hashlib
import random
import shutil
from pathlib import Path

from bulkhead_verify.vm import host
from support.cache import BUILD, CHECKOUT, filled
from support.installed import COMMAND
from support.kernels import companion
from support.pks import compartments, health
from support.process import run
from support.unseen.pool import Candidate

PAYLOAD = random.Random("unseen").randbytes(100_000)
_PROGRAMS = ("ip", "tc", "nft", "ethtool", "mke2fs", "mkfs.bfs")


def linked(candidate: Candidate) -> list[Path]:
    """The candidate and its helpers, as Kbuild links them with debug information."""
    source = companion.objects() / "source"

    def fill(directory):
        helpers = {Path(helper).stem: helper for helper in candidate.helpers}
        lines = [f"ccflags-y := -w -I$(src)/{candidate.name} {candidate.defines}"]
        for name, pattern in {candidate.name: candidate.sources, **helpers}.items():
            files, place = sorted(source.glob(pattern)), directory / name
            place.mkdir()
            # Some include the sources beside them.
            for file in files[0].parent.glob("*.[ch]"):
                shutil.copy(file, place)
            objects = " ".join(f"{name}/{file.stem}.o" for file in files)
            lines += f"obj-m += {name}.o", f"{name}-y := {objects}"
        (directory / "Kbuild").write_text("\n".join([*lines, ""]))
        companion.make_external(directory, "CFLAGS_MODULE=-g", "modules")

    digest = hashlib.sha256((companion.objects() / ".config").read_bytes()).hexdigest()[:12]
    return sorted(filled(BUILD / "unseen" / digest / candidate.name, fill).glob("*.ko"))


def confine(candidate: Candidate, output: Path) -> str:
    kernel = "--kernel", companion.bzimage(), "--modules", companion.modules()
    options = "--with", companion.policies(), "--action", "kill"
    return run(COMMAND, "confine", *linked(candidate), *kernel, *options, "-o", output)


def run_workload(candidate: Candidate, directory: Path, is_confined: bool = True) -> None:
    """Raises an error unless it passes with no violation."""
    output = directory / "output"
    if is_confined:
        print(confine(candidate, output))
        kernel = {"policy": output / "policy"}
    else:
        plain = directory / "linked"
        plain.mkdir()
        for module in linked(candidate):
            shutil.copy(module, plain)
        output.mkdir()
        run(COMMAND, "rewrite", plain, "-o", output / "modules", "--kernel", companion.vmlinux())
        kernel = {"policy": None, "tree": companion.unconfined_modules()}

    needs = candidate.needs.split()
    modules = [*needs, *(output / "modules").glob("*.ko")]
    with companion.boot(modules=modules, **kernel, **_surroundings(candidate, directory)) as guest:
        script = f"load {candidate.needs} {candidate.name}; . /workloads.sh; {candidate.workload}"
        result = guest.run(script, 120)
        assert not (log := compartments.violations(guest)), "\n".join(log)
        assert result.status == 0, result.output + guest.console()[-3000:]
        if is_confined:
            compartment = compartments.read(guest)[candidate.name]
            assert compartment.action == "kill" and compartment.entries > 2


def _surroundings(candidate: Candidate, directory: Path) -> dict:
    disk, image = directory / "disk", directory / "image.iso"
    (directory / "payload").write_bytes(PAYLOAD)
    disk.write_bytes(bytes(1 << 20))
    run("bsdtar", "--format=iso9660", "-cf", image, "payload", cwd=directory)
    worker = health.compiled(CHECKOUT / "tests/companion/many_work/worker.c", directory)
    files = {"/www/payload": PAYLOAD, "/message": PAYLOAD[:1024], "/key": PAYLOAD[-1024:]}
    files |= {"/image.iso": image, "/workloads.sh": Path(__file__).with_name("workloads.sh")}
    # The network has no route out. Its router answers pings.
    options = ["-netdev", "user,id=n,restrict=on", "-drive", f"if=none,id=d,format=raw,file={disk}"]
    options += (word for device in candidate.devices for word in ("-device", device))
    programs = [worker, *map(host.program, _PROGRAMS)]
    return {"files": files, "programs": programs, "qemu_options": options}
