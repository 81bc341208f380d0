"""Other libraries' kernels for the same job. Each adapter module imports its library, and has `FORMS`."""

import dataclasses
import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from latentia.bench.attention import AttentionWorkload
from latentia.bench.dense import QuantisedDenseWorkload
from latentia.bench.workload import Contender, Workload

# By back end: the peer's name in case files and reports, which is also its adapter's, and the module that it needs.
_LIBRARIES = {
    "cpu": {"pytorch": "torch", "ggml": "ggml"},
    "cuda": {
        "flashmla": "flash_mla",
        "fa3": "flash_attn_interface",
        "fa3_bf16_cache": "flash_attn_interface",
        "cudnn": "torch",
        "cublas_bf16": "torch",
    },
}
_LACK_SINKS = ("fa3", "cudnn")


@dataclass(frozen=True)
class Peer:
    name: str
    forms_by_operator: Mapping[str, Callable[[Any], Iterable[Contender]]]  # each takes that operator's workload

    def forms(self, work: Workload) -> Iterable[Contender]:
        """None if the peer does not serve the workload."""
        forms = self.forms_by_operator.get(work.shape.operator)
        return forms(work) if forms and not isinstance(work, QuantisedDenseWorkload) else ()


def _forms_without_sinks(peer: Peer, work: AttentionWorkload) -> Iterator[Contender]:
    if work.shape.has_sinks:
        plain = work.without_sinks()
        yield from (dataclasses.replace(form, simpler_work=plain) for form in peer.forms(plain))


def installed_peers(backend: str) -> list[Peer]:
    """A peer that has no sinks also enters the cases that do, under another name, and leaves their sinks out."""
    peers = [
        Peer(name, importlib.import_module(f"{__name__}.{name}").FORMS)
        for name, library in _LIBRARIES[backend].items()
        if importlib.util.find_spec(library)
    ]
    return peers + [
        Peer(f"{peer.name}_without_sinks", {"attention": functools.partial(_forms_without_sinks, peer)})
        for peer in peers
        if peer.name in _LACK_SINKS
    ]
