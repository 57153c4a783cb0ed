"""Tables whose sites the kernel overwrites with constant bytes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar

from ..cells import Addresses
from .table import Entry, Form, Table, row_of

if TYPE_CHECKING:
    from ..draft import Draft
    from ..patterns import PatternSet


class FixedFormTable(Table):
    form: ClassVar[bytes]
    cause: ClassVar[str]

    def forms(self, entry: Entry, draft: Draft) -> Iterator[Form]:
        yield Form(entry.site, self.form, self.cause, entry=entry)

    def suspects(self, draft: Draft, patterns: PatternSet) -> Addresses:
        return self._suspect(patterns, self.live, row_of(*self.form))
