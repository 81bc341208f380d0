"""Other libraries' kernels for the same job. Each adapter module has `forms(workload)`, and imports its library."""

import importlib
import importlib.util
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from latentia.bench.workload import Contender, Workload

# By back end: the peer's name in case files and reports, which is also its adapter's, and the module that it needs.
_LIBRARIES = {
    "cpu": {"pytorch": "torch", "ggml": "ggml"},
    "cuda": {"flashmla": "flash_mla", "fa3": "flash_attn_interface"},
}


@dataclass(frozen=True)
class Peer:
    name: str
    forms: Callable[[Workload], Iterable[Contender]]  # none if the peer does not serve the workload


def installed_peers(backend: str) -> list[Peer]:
    return [
        Peer(name, importlib.import_module(f"{__name__}.{name}").forms)
        for name, library in _LIBRARIES[backend].items()
        if importlib.util.find_spec(library)
    ]
