"""Reads Nsight Compute's CSV, a line at a time. The raw page has a row a launch, and the others a row a metric."""

import csv
import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from latentia.advisor import AdvisorError
from latentia.advisor.catalog import Metric

_HEADER = re.compile(r'(?:^|[,;\t])[ "]*Kernel Name[ "]*([,;\t])')
_BYTES = {f"{prefix}byte": 1e3**power for power, prefix in enumerate(("", "K", "M", "G", "T"))}
_SECONDS = {
    f"{prefix}{word}": 1e-3**power for power, prefix in enumerate(("", "m", "u", "n")) for word in ("s", "second")
}
_SCALES = {  # by a metric's unit, then by the file's
    "s": _SECONDS,
    "byte": _BYTES | {f"{unit}/block": scale for unit, scale in _BYTES.items()},
    "byte/s": {f"{size}/{time}": _BYTES[size] / _SECONDS[time] for size in _BYTES for time in _SECONDS},
    "%": {"%": 1.0},
}
_NO_VALUE = {"", "n/a", "N/A", "(!) n/a", "nan", "NaN", "-nan", "(!) nan", "no data"}

# ncu writes numbers as the locale does. Only a decimal comma can have other than three digits after it.
# A launch's numbers are matched together, each ending a line.
_DECIMAL_COMMA = re.compile(r",(\d{1,2}|\d{4,})\n")
_NOT_OF_A_COUNT = re.compile(r"[.,]00?$|\D")  # a spreadsheet's decimals, and marks between thousands
_SPACES = "\u00a0\u202f '\u2019"
_NUMBERS = r"(?:-?(?:\d+|[1-9]\d{{0,2}}(?:[{group}]\d{{2,3}})*[{group}]\d{{3}})(?:[{point}]\d+)?(?:[eE][-+]?\d+)?\n)*+"
_NOTATIONS = {  # by decimal mark: what numbers look like, and what turns them into Python's form
    name: (re.compile(_NUMBERS.format(group=group, point=point)), str.maketrans(point, ".", group))
    for name, point, group in (("point", ".", "," + _SPACES), ("comma", ",", "." + _SPACES))
}


class _Source(NamedTuple):
    """One of ncu's metrics in one unit, as the catalog knows it."""

    ours: str
    theirs: str
    rank: int  # of several for one of ours, the lowest counts
    scale: float | None  # None for a unit that cannot be converted
    unit: str


@dataclass
class Launch:
    id: str  # empty on a summary page, whose values are the means of `count` launches
    kernel: str
    grid: str
    block: str
    count: int = 1
    values: dict[str, float] = field(default_factory=dict)  # by the catalog's name, in seconds, bytes and per cent


class _Table:
    """The rows under one header. It holds one launch's cells until the next launch begins."""

    def __init__(self, header: list[str], delimiter: str, metrics: Mapping[str, Metric]) -> None:
        self.delimiter = delimiter
        self._metrics = metrics
        self._columns = {name: index for index, name in enumerate(header)}
        self._known: dict[str, list[tuple[str, int]]] = {}  # by ncu's name or label: our name, and its preference
        for ours, metric in metrics.items():
            for rank, theirs in enumerate((*metric.names, *metric.labels)):
                self._known.setdefault(theirs, []).append((ours, rank))
        if header[0] == "Kernel Name" and header[2:] == [""]:
            raise AdvisorError("this is ncu's source page; export its raw page, with --page raw")
        self._is_raw = "Metric Name" not in header
        self._sources = functools.lru_cache(1024)(self._find_sources)
        if self._is_raw:
            self._width = max(index for name, index in self._columns.items() if name) + 1
            self._set_units([""] * self._width)
        else:
            value = "Average" if "Average" in header else "Metric Value"
            for name in ("Metric Unit", value):
                if name not in header:
                    raise AdvisorError(f'the header has no "{name}" column')
            self._name, self._unit, self._value = (
                self._columns[name] for name in ("Metric Name", "Metric Unit", value)
            )
            self._width = max(self._name, self._unit, self._value, self._columns["Kernel Name"]) + 1
        keys = ("ID", "Process ID", "Kernel Name", "Grid Size", "Block Size")
        self._key_columns = [self._columns[name] for name in keys if name in self._columns]
        self._key: list[str] = []
        self._launch: Launch | None = None
        self._cells: dict[str, tuple[_Source, str, int]] = {}  # by our name, with the text and its line

    def add(self, row: list[str], line: int) -> Launch | None:
        """Returns the launch that this row ends, if any."""
        if len(row) < self._width:
            if len(row) > self._columns["Kernel Name"] + 3 and row[self._key_columns[0]].isdigit():
                raise AdvisorError(f"line {line} has {len(row)} of {self._width} columns; was the file cut short?")
            return None  # the program's own output, or one of a section's small tables
        if not row[self._columns["Kernel Name"]]:
            if self._is_raw and any(row):
                self._set_units(row)
            return None
        ended = None
        key = [row[index] for index in self._key_columns]
        if self._is_raw or key != self._key:
            ended = self.finish()
            self._key, self._launch = key, self._new_launch(row)
        if self._is_raw:
            self._keep(self._raw_sources, row, line)
        else:
            self._keep(self._sources(row[self._name], row[self._unit], self._value), row, line)
        return ended

    def finish(self) -> Launch | None:
        launch, cells = self._launch, list(self._cells.values())
        self._launch, self._cells = None, {}
        if launch is None:
            return None
        numbers = "".join([text + "\n" for _, text, _ in cells])
        mark = "comma" if _DECIMAL_COMMA.search(numbers) else "point"
        pattern, to_python = _NOTATIONS[mark]
        if not pattern.fullmatch(numbers):
            source, text, line = next(cell for cell in cells if not pattern.fullmatch(cell[1] + "\n"))
            raise AdvisorError(f'line {line}: {source.theirs} is "{text}", which is not a number with a decimal {mark}')
        for (source, _, line), number in zip(cells, numbers.translate(to_python).split(), strict=True):
            if source.scale is None:
                cause = f'has the unexpected unit "{source.unit}"' if source.unit else "has no unit"
                raise AdvisorError(f"line {line}: {source.theirs} {cause}; export the report again, with its units")
            launch.values[source.ours] = source.scale * float(number)
        return launch

    def _new_launch(self, row: list[str]) -> Launch:
        names = ("ID", "Kernel Name", "Grid Size", "Block Size", "Invocations")
        id_, kernel, grid, block, count = (row[self._columns[name]] if name in self._columns else "" for name in names)
        return Launch(id_, kernel, grid, block, int(_NOT_OF_A_COUNT.sub("", count) or 1))

    def _set_units(self, units: list[str]) -> None:
        # Only metrics' names have "__". The column "Grid Size" is not the metric that has that label.
        columns = [(name, units[index], index) for name, index in self._columns.items() if "__" in name]
        self._raw_sources = [source for column in columns for source in self._find_sources(*column)]

    def _find_sources(self, theirs: str, unit: str, column: int) -> list[tuple[_Source, int]]:
        theirs = " ".join(theirs.split())
        if theirs not in self._known:
            theirs = theirs.rpartition("(")[2].rstrip(")")  # "label (name)"
        sources = []
        for ours, rank in self._known.get(theirs, ()):
            metric = self._metrics[ours]
            scale = _SCALES[metric.unit].get(unit.strip()) if metric.unit in _SCALES else 1.0
            # Two metrics can have one label, and then only their units tell them apart.
            if scale is not None or theirs in metric.names:
                sources.append((_Source(ours, theirs, rank, scale, unit), column))
        return sources

    def _keep(self, sources: list[tuple[_Source, int]], row: list[str], line: int) -> None:
        cells = self._cells
        for source, column in sources:
            text = row[column].strip()
            if text not in _NO_VALUE and (source.ours not in cells or source.rank < cells[source.ours][0].rank):
                cells[source.ours] = source, text.partition(" (")[0], line  # a sum may be followed by its instances


def _why_no_table(line: str) -> str | None:
    if line.startswith("NVR\0"):
        return "this is ncu's own report; export it with: ncu --import REPORT --csv --page raw > profile.csv"
    if line.count("\0") > len(line) // 3:
        return "not UTF-8 text; save the file as UTF-8"
    if line.startswith(("==ERROR==", "==WARNING== No kernels")):
        return f"ncu profiled no kernel, and said: {line.strip()}"
    if "Metric Name" in line or "gpu__time_duration" in line:
        return 'there is no "Kernel Name" column; give ncu the option --csv'
    return None


def read_launches(lines: Iterable[str], metrics: Mapping[str, Metric]) -> Iterator[Launch]:
    """Passes over what ncu and the program print around the table. Several tables may follow each other."""
    table, cause = None, None
    for number, line in enumerate(lines, start=1):
        ended = None
        if "Kernel Name" in line and (header := _HEADER.search(line)):
            ended = table and table.finish()
            names = [name.strip() for name in _split(line.lstrip("\ufeff"), header[1])]
            try:
                table = _Table(names, header[1], metrics)
            except AdvisorError as error:
                raise AdvisorError(f"line {number}: {error}") from None
        elif table is None:
            cause = cause or _why_no_table(line)
        elif line.startswith('"') and line.count('"') % 2 and not line.endswith("\n"):
            raise AdvisorError(f"line {number} ends within a cell; was the file cut short?")
        elif not line.startswith("=="):
            ended = table.add(_split(line, table.delimiter), number)
        if ended:
            yield ended
    if table is None:
        raise AdvisorError(cause or 'found no table with a "Kernel Name" column, such as ncu --csv writes')
    if last := table.finish():
        yield last


def _split(line: str, delimiter: str) -> list[str]:
    """No cell of ncu's spans lines, so a stray quote in a log line cannot swallow the rows after it."""
    csv.field_size_limit(max(csv.field_size_limit(), len(line)))
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
