"""Finds Q8_0 tensors in GGUF files, which the gguf package parses."""

import difflib
import functools
import math
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from latentia._q8_matrix import BLOCK, BLOCK_BYTES

_MAGIC = b"GGUF"
_PART_NAME = re.compile(r"(?P<model>.*)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)


class _Entry(NamedTuple):
    kind: int  # a GGMLQuantizationType, or one that the gguf package does not know yet
    shape: tuple[int, ...]  # slowest first
    offset: int


class _Listing(NamedTuple):
    tensors: dict[str, _Entry]
    parts: int  # of the model that this file belongs to


class _PastTheEndError(Exception):
    pass


class _Reader(gguf.GGUFReader):
    """Tells a short file from a damaged one, and leaves the tensors alone so that one of a new type harms no other."""

    entries: dict[str, _Entry]

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> np.ndarray[Any, Any]:
        item = np.dtype(dtype).newbyteorder(override_order or self.byte_order)
        if offset + item.itemsize * int(count) > self.data.size:
            raise _PastTheEndError
        return np.frombuffer(self.data, item, int(count), offset)

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        self.entries = {}
        for field in fields:
            dims, kind, offset = field.parts[3:]
            if field.name in self.entries:
                raise ValueError(f"two tensors are named {field.name}")
            if offset[0] % self.alignment != 0:
                raise ValueError(f"{field.name} has the offset {offset[0]}, which is no multiple of {self.alignment}")
            self.entries[field.name] = _Entry(
                int(kind[0]), tuple(dims.tolist()[::-1]), int(start_offs) + int(offset[0])
            )


def read_q8_blocks(path: str | os.PathLike[str], name: str) -> np.ndarray[Any, Any]:
    """The bytes of a tensor, as `[rows, row bytes]` or `[experts, rows, row bytes]`."""
    if not isinstance(name, str):
        raise TypeError(f"name is {name!r}; it must be a string")
    file, entry = _find(Path(path).expanduser(), name)
    if entry.kind != gguf.GGMLQuantizationType.Q8_0:
        kind = next((known.name for known in gguf.GGMLQuantizationType if known == entry.kind), str(entry.kind))
        hint = "; Q8Matrix.quantize converts floats" if kind in ("F32", "F16", "BF16") else ""
        raise ValueError(f"{name} in {file} has type {kind}; it must be Q8_0{hint}")
    if len(entry.shape) not in (2, 3):
        raise ValueError(
            f"{name} in {file} has shape {list(entry.shape)}; it must be one matrix, or one for each expert"
        )
    *leading, cols = entry.shape
    if cols % BLOCK != 0:
        raise ValueError(f"{name} in {file} has {cols} columns; Q8_0 needs a multiple of {BLOCK}")
    shape = (*leading, cols // BLOCK * BLOCK_BYTES)
    return np.fromfile(file, np.uint8, math.prod(shape), offset=entry.offset).reshape(shape)


def _find(path: Path, name: str) -> tuple[Path, _Entry]:
    own = _listing(path)
    if name in own.tensors:
        return path, own.tensors[name]
    parts = _parts(path, own.parts, name)
    names = list(own.tensors)
    for part in filter(Path.exists, parts):
        tensors = _listing(part).tensors
        if name in tensors:
            return part, tensors[name]
        names += tensors
    if missing := [part.name for part in parts if not part.exists()]:
        raise FileNotFoundError(f"{name} is in no part of {path} that is here; missing are {', '.join(missing)}")
    near = difflib.get_close_matches(name, names, n=5, cutoff=0.3)
    known = f"the nearest names are {', '.join(near)}" if near else f"its names begin with {', '.join(names[:5])}"
    raise ValueError(f"{path} has no tensor named {name!r}; {known if names else 'it holds no tensors'}")


def _parts(path: Path, count: int, name: str) -> list[Path]:
    """The other files of a split model."""
    if count <= 1:
        return []
    match = _PART_NAME.fullmatch(path.name)
    if match is None:
        raise ValueError(
            f"{name} is not in {path}, which is one of {count} parts; to find the others, it must be named like "
            f"model-00001-of-{count:05}.gguf"
        )
    names = (f"{match['model']}-{number:05}-of-{match['count']}{match['suffix']}" for number in range(1, count + 1))
    return [path.with_name(part) for part in names if part != path.name]


def _listing(path: Path) -> _Listing:
    status = path.stat()
    return _parsed(path, status.st_size, (status.st_dev, status.st_ino, status.st_mtime_ns, status.st_ctime_ns))


@functools.lru_cache(maxsize=64)
def _parsed(path: Path, size: int, version: tuple[int, ...]) -> _Listing:
    """A model's vocabulary takes seconds to parse, so that happens once for each version of a file."""
    with path.open("rb") as file:
        start = file.read(48)
    if not _MAGIC.startswith(start[: len(_MAGIC)]):
        raise ValueError(f"{path} is not a GGUF file: it starts with {start!r}")
    if size == 0:
        raise ValueError(f"{path} is empty")
    try:
        reader = _Reader(path)
    except _PastTheEndError:
        raise ValueError(f"{path} is truncated or damaged: its {size} bytes end within its header") from None
    except (KeyError, ValueError) as error:
        raise ValueError(f"{path} has a header that cannot be read: {error}") from None
    if reader.byte_order != "I":
        raise ValueError(f"{path} is big-endian; convert it with gguf-convert-endian")

    needed = max((entry.offset + _size_of(entry) for entry in reader.entries.values()), default=0)
    if needed > size:
        raise ValueError(
            f"{path} is truncated: it has {size} bytes, and its tensors need {needed}; finish its download, "
            "or join its pieces if it came as part1of2 and so on"
        )
    parts = reader.get_field(gguf.Keys.Split.LLM_KV_SPLIT_COUNT)
    return _Listing(reader.entries, 1 if parts is None else int(parts.contents()))


def _size_of(entry: _Entry) -> int:
    """0 for a type that the gguf package does not know."""
    sizes: dict[Any, tuple[int, int]] = gguf.GGML_QUANT_SIZES
    block, block_bytes = sizes.get(entry.kind, (1, 0))
    return math.prod(entry.shape) // block * block_bytes
