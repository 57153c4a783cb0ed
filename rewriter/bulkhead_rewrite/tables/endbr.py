""".ibt_endbr_seal: endbr64 that nothing branches to, so it is poisoned (apply_seal_endbr)."""

from .fixed_forms import FixedFormTable


class SealedEndbr(FixedFormTable):
    name = ".ibt_endbr_seal"
    longest_site = 4
    pins = "endbr64 marks the entry of its function"
    constant_forms = (bytes.fromhex("660f1f00"),)
    cause = "sealed endbr64"
