"""The arguments that each entry borrows from its caller for the length of the call.

A parameter that points to writable memory is lent, unless it is one of the kernel's long-lived
objects, which are granted by field. What a pointer inside an argument leads to is lent only if the
module is seen to store to such a thing.
"""

from collections.abc import Iterator

from . import homes
from .analysis.types import Pointee
from .analysis.values import Kind
from .model import REGISTER_ARGUMENTS, Clause, Remarks
from .survey import Survey

BY_PROTOTYPE = "prototype"
REST = 0
_MOST_HOPS = 2
_LARGEST_REQUEST = 256  # bytes
# A pointer to one of these is to one value. A pointer to any other scalar may be to an array.
_SINGLE = ("int", "_Bool", "long long int", "long int")


class Loans:
    """Works out the `lend` clauses of one module's entries."""

    def __init__(self, survey: Survey) -> None:
        self._survey, self._types = survey, survey.types
        self._never, self._embedded = homes.listed("never_lent"), homes.listed("embedded")
        self._whole = {it for each in survey.interfaces for it in each.fields if "." not in it}
        stores = [s.pointer for s in survey.analysis.sites if s.deed == "store"]
        stores = [pointer for pointer in stores if not pointer.is_own]
        typed = [pointer for pointer in stores if pointer.kind is Kind.STRUCTURE]
        self._written = {pointer.name for pointer in typed} - self._embedded
        self._overrun = {
            it.name for it in typed if it.is_indexed or it.offset >= self._types.size(it.name)
        }
        self._listed = {path for each in survey.interfaces for path in each.lends}
        self._followed = {pointer.origin for pointer in stores} | self._listed
        self.lent: set[str] = set()  # the structures and the members of all loans so far

    def of(self, entry: str) -> list[Clause]:
        """Return an entry's clauses. Each has a note that says what it lends."""
        found: dict[Clause, None] = {}
        for function in self._survey.prototypes(entry):
            stacked = (it._replace(place=REGISTER_ARGUMENTS + it.place) for it in function.stacked)
            for position, name, pointee, _ in (*function.arguments, *stacked):
                for path, numbers in self._through(pointee, name, ()):
                    notes = Remarks(notes=(path,))
                    loan = Clause("lend", position, numbers, remarks=notes, origin=BY_PROTOTYPE)
                    found.setdefault(loan)
        return list(found)

    def _through(
        self, pointee: Pointee, path: str, hops: tuple[int, ...], is_wanted: bool = True
    ) -> Iterator[tuple[str, tuple[int, ...]]]:
        is_structure, name = pointee.kind == "struct", pointee.name
        if pointee.kind == "function" or name in self._never:
            return
        is_lasting = is_structure and homes.has_home(name)
        if is_wanted and not pointee.is_const and (not is_lasting or self._is_whole(name, hops)):
            self.lent.add(name if is_structure else "")
            yield path, (self._length(pointee), *hops)
        if not is_structure or len(hops) == _MOST_HOPS or (hops and is_lasting):
            return
        # Only the caller's description of its request is followed, not the web of kernel objects.
        is_request = not is_lasting and self._types.size(name) <= _LARGEST_REQUEST
        for slot in self._types.slots(name):
            if slot.name.partition(".")[0] in self._embedded:
                continue
            is_followed = slot.name in self._followed and not self._is_its_own(slot.pointee)
            is_written = slot.pointee.kind == "struct" and slot.pointee.name in self._written
            if slot.name in self._listed or (is_request and not self._is_its_own(slot.pointee)):
                inner = f"{path}->{slot.name.rpartition('.')[2]}", (*hops, slot.place)
                for found in self._through(slot.pointee, *inner, is_followed or is_written):
                    self.lent.add(slot.name)
                    yield found

    def _is_its_own(self, pointee: Pointee) -> bool:
        name = pointee.name
        return name in self._survey.analysis.allocated or self._types.is_private(name)

    def _is_whole(self, structure: str, hops: tuple[int, ...]) -> bool:
        """An object that is granted whole may also lie where no table knows of."""
        return not hops and structure in self._whole

    def _length(self, pointee: Pointee) -> int:
        if pointee.kind == "data":
            return pointee.size if pointee.name in _SINGLE else REST
        name = pointee.name
        is_open = name in self._overrun or name in self._whole or self._types.is_open_ended(name)
        return REST if is_open else self._types.size(name)
