"""Far more compartments than keys, and work on both CPUs that goes round them."""

import hashlib
import hmac
import random
import re
import zlib
from dataclasses import dataclass
from pathlib import Path

import pytest

from bulkhead_verify.vm import host
from support.kernels import companion
from support.pks import compartments, trials
from support.process import run

pytestmark = [pytest.mark.kernel, pytest.mark.companion]

# Two ticks passed while it dequeued one packet.
SLOW_QDISC = "^htb: too many events!"
WORK = Path(__file__).parent / "many_work"
MESSAGE, KEY = (random.Random(seed).randbytes(1024) for seed in ("message", "key"))
SHARED_KEYS = 9
SOCKETS = ["algif_skcipher"]  # by which the worker reaches the ciphers


@dataclass(frozen=True)
class Job:
    """A line for worker.c, and the modules without which it would have no result."""

    kind: str
    name: str
    modules: str
    first: int = 0
    second: int = 0


HASHES = [
    Job("hash", "md4", "md4"),
    Job("hash", "md5", "md5"),
    Job("hash", "sha1", "sha1_generic"),
    Job("hash", "sha384", "sha512_generic"),
    Job("hash", "sha3-256", "sha3_generic"),
    Job("hash", "rmd160", "rmd160"),
    Job("hash", "sm3", "sm3_generic sm3"),
    Job("hash", "blake2b-512", "blake2b_generic"),
    Job("hash", "streebog256", "streebog_generic"),
    Job("hash", "wp384", "wp512"),
    Job("hash", "xxhash64", "xxhash_generic"),
    Job("hash", "crc32", "crc32_generic"),
    Job("hash", "crc32c", "crc32c_generic"),
    Job("hash", "crct10dif", "crct10dif_generic crct10dif_common"),
    Job("hash", "poly1305", "poly1305_generic libpoly1305"),
    Job("hash", "michael_mic", "michael_mic", 8),
    Job("hash", "ghash", "ghash_generic gf128mul", 16),
    Job("hash", "hmac(sha512)", "hmac sha512_generic", 77),
    Job("hash", "cmac(aes-fixed-time)", "cmac aes_ti libaes", 32),
    Job("hash", "xcbc(camellia)", "xcbc camellia_generic", 16),
]
CIPHERS = [
    Job("skcipher", "cbc(aes-generic)", "cbc aes_generic", 24, 16),
    Job("skcipher", "ctr(aria)", "ctr aria_generic", 32, 16),
    Job("skcipher", "ecb(blowfish)", "ecb blowfish_generic blowfish_common", 13),
    Job("skcipher", "cbc(cast5)", "cbc cast5_generic", 11, 8),
    Job("skcipher", "ctr(cast6)", "ctr cast6_generic", 28, 16),
    Job("skcipher", "pcbc(fcrypt)", "pcbc fcrypt", 8, 8),
    Job("skcipher", "cts(cbc(sm4))", "cts cbc sm4_generic sm4", 16, 16),
    Job("skcipher", "xts(serpent)", "xts serpent_generic", 64, 16),
    Job("skcipher", "lrw(twofish)", "lrw twofish_generic twofish_common", 48, 16),
    Job("skcipher", "cbc(des3_ede)", "cbc des_generic libdes", 24, 8),
    Job("skcipher", "chacha20", "chacha_generic", 32, 16),
]
CONTROLS = "bbr bic cdg cubic dctcp highspeed htcp hybla illinois lp nv scalable vegas veno"
CONNECTIONS = [Job("tcp", name, f"tcp_{name}") for name in [*CONTROLS.split(), "westwood", "yeah"]]
# The options of each, and after a bar those of its class.
DISCIPLINES = {
    "choke": "limit 500 min 50 max 150 avpkt 600 burst 90 bandwidth 100mbit",
    "codel": "target 1s interval 20s",
    "drr": "| quantum 300",
    "ets": "bands 4",
    "fq": "quantum 700",
    "fq_codel": "flows 64 target 1s interval 20s",
    "fq_pie": "flows 8 tupdate 500ms",
    "hfsc": "default 1 | ls m2 50mbit",
    "hhf": "quantum 600",
    "htb": "default 1 | rate 1mbit",
    "multiq": "",
    "netem": "delay 300us",
    "pie": "limit 200 tupdate 200ms",
    "prio": "bands 4",
    "qfq": "| weight 7",
    "red": "limit 300000 min 30000 max 90000 avpkt 600 burst 90 bandwidth 100mbit",
    "sfb": "",
    "sfq": "divisor 256",
    "skbprio": "",
    "tbf": "rate 700kbit burst 1600 latency 2s",
}
QUEUES = [Job("queue", name, f"sch_{name}", number) for number, name in enumerate(DISCIPLINES)]
ALGORITHMS = HASHES + CIPHERS
JOBS = ALGORITHMS + CONNECTIONS + QUEUES

ON_THE_HOST = {
    **{
        name: lambda data, name=name: hashlib.new(name, data).digest()
        for name in ("md5", "sha1", "sha384", "sha3-256", "sm3")
    },
    "blake2b-512": lambda data: hashlib.blake2b(data).digest(),
    "hmac(sha512)": lambda data: hmac.digest(KEY[:77], data, "sha512"),
    # The kernel's starts from 0, and inverts nothing.
    "crc32": lambda data: (zlib.crc32(data, 0xFFFFFFFF) ^ 0xFFFFFFFF).to_bytes(4, "little"),
}


def message(round_number: int) -> bytes:
    return MESSAGE[: 48 + 80 * round_number % 960]


def work(guest, rounds: int, *orders: list[Job]) -> list[dict[tuple[Job, int], bytes]]:
    """Run each list of jobs on a CPU of its own, at once. The results are by job and round."""
    script = ""
    for cpu, jobs in enumerate(orders):
        lines = "".join(f"{job.kind} {job.name} {job.first} {job.second}\n" for job in jobs)
        script += f"worker {cpu} {rounds} >/tmp/results{cpu} <<'END' &\n{lines}END\npid{cpu}=$!\n"
    guest.check(script + "".join(f"wait $pid{cpu}\n" for cpu in range(len(orders))), 60 * rounds)
    return [
        {
            (jobs[int(job)], int(number)): bytes.fromhex(result)
            for number, job, result in map(
                str.split, guest.check(f"cat /tmp/results{cpu}").splitlines()
            )
        }
        for cpu, jobs in enumerate(orders)
    ]


def modules_of(jobs: list[Job]) -> set[str]:
    return {module for job in jobs for module in job.modules.split()}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    worker = tmp_path_factory.mktemp("many") / "worker"
    run("gcc", "-O2", "-Wall", "-Werror", "-static", WORK / "worker.c", "-o", worker)
    scripts = {"/bin/worker": worker, "/bin/queues": WORK / "queues.sh"}
    return scripts | {"/message": MESSAGE, "/key": KEY}


def expected_results(files, rounds: int) -> dict[tuple[Job, int], bytes]:
    """Algorithms as the same kernel computes them unconfined, and as the host does if it can."""
    names, tree = [*SOCKETS, *sorted(modules_of(ALGORITHMS))], companion.unconfined_modules()
    with companion.boot(modules=names, files=files, tree=tree, policy=None) as guest:
        guest.check(f"load {' '.join(names)}")
        assert compartments.read(guest) == {}
        (expected,) = work(guest, rounds, ALGORITHMS)
    for number in range(1, rounds + 1):
        for name, compute in ON_THE_HOST.items():
            (job,) = (job for job in HASHES if job.name == name)
            assert expected[job, number] == compute(message(number)), name
        expected |= {(job, number): message(number) for job in CONNECTIONS + QUEUES}
    assert len(expected) == rounds * len(JOBS)
    return expected


@pytest.mark.parametrize("enforce", trials.ENFORCEMENTS)
@pytest.mark.parametrize("rounds", [3, pytest.param(24, marks=pytest.mark.accept)])
def test_both_cpus_go_round_the_compartments_and_get_the_right_results(files, rounds, enforce):
    expected = expected_results(files, rounds)
    orders = [random.Random(cpu).sample(JOBS, len(JOBS)) for cpu in range(2)]
    links = "".join(f"{job.first} {job.name} {DISCIPLINES[job.name]}\n" for job in QUEUES)
    programs = map(host.program, ("ip", "tc"))
    with companion.boot(
        modules=compartments.in_tree_names(),
        files=files,
        programs=programs,
        **companion.held_by(enforce),
    ) as guest:
        assert companion.status(guest)["state"] == "protected"
        quiet = guest.log()
        compartments.load_all(guest)
        # The links are for IPv4. Twenty of them announcing themselves would only add time.
        guest.check("sysctl -qw net.ipv6.conf.default.disable_ipv6=1")
        guest.check(f"queues <<'END'\n{links}END")
        before, rebinds = compartments.read(guest), int(companion.status(guest)["rebinds"])
        results = work(guest, rounds, *orders)
        after, status = compartments.read(guest), companion.status(guest)
        queues = guest.check("/bin/tc -statistics qdisc")
        assert not (log := compartments.violations(guest)), "\n".join(log)
        assert guest.log().warnings_beyond(quiet, expected=[SLOW_QDISC]) == []

    entered = {name for name in after if after[name].entries}
    exercised = modules_of(JOBS)
    rebinds = int(status["rebinds"]) - rebinds
    print(f"loaded {len(after)}, entered {len(entered)}, exercised {len(exercised)}, {rebinds=}")
    assert results == [expected, expected]
    assert len(after) == int(status["compartments"]) >= 160
    assert {compartment.action for compartment in after.values()} == {"kill"}
    assert len(exercised) >= 40
    idle = {name for name in exercised if after[name].entries - before[name].entries < 2 * rounds}
    assert idle == set()
    packets = dict(re.findall(r"qdisc (\w+) 1: .*?Sent \d+ bytes (\d+) pkt", queues, re.DOTALL))
    assert packets.keys() == DISCIPLINES.keys()
    assert min(map(int, packets.values())) >= 2 * rounds
    assert {compartment.checked for compartment in after.values()} == {enforce == "checks"}
    assert rebinds >= rounds * (len(exercised) - SHARED_KEYS) if enforce == "keys" else not rebinds
