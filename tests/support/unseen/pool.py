"""The modules from which some are drawn, each with a workload for its kind."""

import random
from dataclasses import dataclass

SEED = "unseen"
DRAWN = 10


@dataclass(frozen=True)
class Candidate:
    """`sources` are globs in Linux's tree. `helpers` are the same for modules that it needs."""

    name: str
    sources: str
    workload: str  # a function of workloads.sh, with its arguments
    needs: str = ""  # modules of the companion kernel
    helpers: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()
    defines: str = ""


def _card(name: str, sources: str, device: str, *helpers: str) -> Candidate:
    return Candidate(name, sources, "card", "", helpers, (f"{device},netdev=n,romfile=",))


def _adapter(name: str, sources: str, device: str, needs: str = "sd_mod") -> Candidate:
    return Candidate(name, sources, "disk", needs, devices=(device, "scsi-hd,drive=d"))


def _cipher(name: str, key_size: int) -> Candidate:
    return Candidate(
        name, f"crypto/{name}.c", f"cipher {name} {key_size}", "ecb cbc algif_skcipher"
    )


def _expression(name: str, rule: str) -> Candidate:
    return Candidate(name, f"net/netfilter/{name}.c", f"rule {rule}", "crc32c_generic nf_tables")


_NET, _MII = "drivers/net/ethernet", "drivers/net/mii.c"
POOL = (
    _card("e1000e", f"{_NET}/intel/e1000e/*.c", "e1000e"),
    _card("8139cp", f"{_NET}/realtek/8139cp.c", "rtl8139", _MII),
    _card("pcnet32", f"{_NET}/amd/pcnet32.c", "pcnet", _MII),
    _card("ne2k_pci", f"{_NET}/8390/ne2k-pci.c", "ne2k_pci", f"{_NET}/8390/8390.c"),
    _card("e100", f"{_NET}/intel/e100.c", "i82557b", _MII),
    _adapter("virtio_scsi", "drivers/scsi/virtio_scsi.c", "virtio-scsi-pci", "sd_mod virtio_pci"),
    _adapter("vmw_pvscsi", "drivers/scsi/vmw_pvscsi.c", "pvscsi"),
    Candidate(
        "macvlan",
        "drivers/net/macvlan.c",
        "stacked macvlan mode bridge",
        "ipv6",
        defines="-DCONFIG_MACVLAN_MODULE=1",
    ),
    Candidate("nlmon", "drivers/net/nlmon.c", "monitor"),
    Candidate("sch_cake", "net/sched/sch_cake.c", "queue cake bandwidth 20mbit"),
    Candidate("ext2", "fs/ext2/[bdfins]*.c", "writable ext2 /bin/mke2fs -Fq -t ext2", "loop"),
    Candidate("msdos", "fs/fat/namei_msdos.c", "writable msdos mkdosfs", "loop nls_cp437"),
    Candidate("bfs", "fs/bfs/*.c", "flat bfs mkfs.bfs", "loop"),
    Candidate("isofs", "fs/isofs/[deinru]*.c", "read_only iso9660", "loop"),
    _cipher("anubis", 16),
    _cipher("khazad", 16),
    _cipher("seed", 16),
    _cipher("tea", 16),
    _expression("nft_quota", "quota until 1 mbytes"),
    _expression("nft_hash", "jhash ip saddr mod 1 == 0"),
    _expression("nft_numgen", "numgen inc mod 1 == 0"),
)


def drawn() -> list[Candidate]:
    """Two draws. The second was first tried after the failures of the first had been mended."""
    chance = random.Random(SEED)
    first = chance.sample(POOL, DRAWN)
    return first + chance.sample([it for it in POOL if it not in first], DRAWN)
