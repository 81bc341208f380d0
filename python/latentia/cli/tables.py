"""The look of the command line's tables."""

from rich import box
from rich.console import Console
from rich.table import Column, Table

_PIPE_WIDTH = 200


def new_console(*, stderr: bool = False) -> Console:
    """Prints text as it is given, and does not squeeze a table that goes to a file."""
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    return console


def new_table(headers: list[str], numeric: tuple[str, ...] = ()) -> Table:
    columns = [
        Column(name, justify="right", no_wrap=True) if name in numeric else Column(name, overflow="fold")
        for name in headers
    ]
    return Table(*columns, box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
