"""A self-contained page of paragraphs, tables and figures, and the SVG and CSV files that go beside it."""

import base64
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from accent_torch.evaluation.intervals import Estimate
from accent_torch.formats.files import write_csv, write_file

_INDEX = "index.csv"


class Share(float):
    """A fraction that a page shows in percent."""


def share(value: float | None) -> Share | None:
    return None if value is None or value != value else Share(value)


def percent(value: float | None) -> str:
    return "n/a" if value is None else f"{100 * value:.1f}%"


class Shaded(NamedTuple):
    """A cell with a colour behind it, from -1 (orange) to 1 (blue)."""

    value: Any
    shade: float


@dataclass
class Table:
    """The page shows the first `limit` rows, and the CSV file has them all, with fractions in place of percentages."""

    name: str
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    limit: int = 60

    def write(self, path: Path) -> None:
        ranged = {index for row in self.rows for index, cell in enumerate(row) if isinstance(cell, Estimate)}

        def cells(row: Sequence[Any]) -> Iterator[Any]:
            for index, cell in enumerate(row):
                if index in ranged:
                    yield from cell if isinstance(cell, Estimate) else (cell, None, None)
                else:
                    yield cell.value if isinstance(cell, Shaded) else cell

        ends = [("", " low", " high") if index in ranged else ("",) for index in range(len(self.header))]
        header = [name + end for name, own in zip(self.header, ends, strict=True) for end in own]
        write_csv(path, header, (list(cells(row)) for row in self.rows))


@dataclass
class Figure:
    """`numbers` gives it its name and its caption."""

    svg: str
    numbers: Table

    @property
    def least_width(self) -> int:
        """In pixels. Any narrower, and its labels could not be read."""
        return round(0.9 * float(found[1])) if (found := re.search(r'width="([\d.]+)pt"', self.svg)) else 0


class Notice(NamedTuple):
    text: str


class Listing(NamedTuple):
    summary: str
    text: str


class Part(NamedTuple):
    """A template of its own, which finds `values` under that name."""

    template: str
    values: Any


Block = str | Table | Figure | Notice | Listing | Part


@dataclass
class Section:
    title: str
    blocks: list[Block] = field(default_factory=list)


def data_url(content: str | bytes, media_type: str) -> str:
    content = content.encode() if isinstance(content, str) else content
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def files_folder(page: str) -> str:
    return f"{Path(page).stem}-files"


def write_page(path: Path, title: str, top: Sequence[Block], sections: Sequence[Section]) -> None:
    blocks = [*top, *(block for section in sections for block in section.blocks)]
    _write_files(path.with_name(folder := files_folder(path.name)), blocks)
    loader = jinja2.PackageLoader(__package__, "")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"percent": percent, "data_url": data_url, "kind": lambda value: type(value).__name__}
    page = environment.get_template("page.html").render(title=title, top=top, sections=sections, folder=folder)
    write_file(path, page)


def _write_files(folder: Path, blocks: Sequence[Block]) -> None:
    written: dict[str, str] = {}
    for block in blocks:
        if isinstance(table := block.numbers if isinstance(block, Figure) else block, Table):
            table.write(folder / f"{table.name}.csv")
            written[f"{table.name}.csv"] = table.caption
            if isinstance(block, Figure):
                write_file(folder / f"{table.name}.svg", block.svg)
                written[f"{table.name}.svg"] = table.caption
    write_csv(folder / _INDEX, ["file", "caption"], list(written.items()))
