"""Results as Markdown tables, which read well in a terminal and paste into the docs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    HEADING = ("Measure", "Value", "At most", "")

    name: str
    value: float
    limit: float
    unit: str = "x"

    @property
    def is_met(self) -> bool:
        return self.value <= self.limit

    def row(self) -> tuple[str, ...]:
        value, limit = (
            f"{n:.3g} {self.unit}" if n < 1000 else f"{n:,.0f} {self.unit}"
            for n in (self.value, self.limit)
        )
        return self.name, value, limit, "met" if self.is_met else "MISSED"


def render(heading, rows) -> str:
    cells = [[str(cell) for cell in row] for row in (heading, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)
