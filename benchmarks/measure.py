"""Repeats the H100 runs in one process: `python -m benchmarks.measure [FILE ...]`. Build all four sink modes first.

The reference would take longer than the timing, so test_benchmark_cases.py checks these cases, which it can do in
parallel.
"""

import contextlib
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path

from benchmarks.runs import RESULTS
from latentia import cli

MORE_CASES = RESULTS.with_name("cases.jsonl")
_MORE = f"--no-peers --cases {shlex.quote(str(MORE_CASES))}"
_MMA_SYNC_KERNELS = ("sm80_rows16", "sm80_rows32", "sm86_rows16", "sm75_rows16")

# For each file of results, the options of the `latentia bench` commands whose output it holds.
COMMANDS = {
    "h100_listed": [
        "--no-peers --foreign-kernel --host-time --group dense_small sparse_few_heads gqa_decode",
        "--no-peers --foreign-kernel --group dense_large dense_fp8 sparse_many_heads shared_prefix dual_path"
        " prefill_full prefill_window",
    ],
    "h100_more": [
        "--no-peers --group dense_formats",
        f"{_MORE} --group dense_more sparse_more dual_more attention_more without_sinks copies",
        *(f"{_MORE} --group mma_sync --kernel {kernel}" for kernel in _MMA_SYNC_KERNELS),
    ],
    "h100_batch_invariant": [
        "--no-peers --batch-invariant --group dense_small dense_large sparse_few_heads sparse_many_heads gqa_decode"
    ],
    "h100_drawn": ["--draw 200 --quick"],
    "h100_q8": [
        "--foreign-kernel --host-time --group q8_decode",
        "--foreign-kernel --group q8_prefill q8_more",
        "--no-peers --no-variants --group q8_experts",
    ],
}


def measure(files: Iterable[str], folder: Path = RESULTS) -> int:
    """Returns the worst exit status."""
    statuses = [0]
    for name in files:
        commands = COMMANDS[name]
        with (folder / f"{name}.jsonl").open("w", encoding="utf-8") as file, contextlib.redirect_stdout(file):
            statuses += [cli.main(["bench", "--json", "--no-check", *shlex.split(options)]) for options in commands]
    return max(statuses)


if __name__ == "__main__":
    if not COMMANDS.keys() >= set(sys.argv[1:]):
        sys.exit(f"the files are {', '.join(COMMANDS)}")
    sys.exit(measure(sys.argv[1:] or COMMANDS))
