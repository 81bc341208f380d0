"""The calls that benchmarks/measure.py times, which it leaves to these tests to check."""

import argparse
import shlex

import pytest
from conftest import GPU

from benchmarks.measure import COMMANDS, MORE_CASES
from latentia.bench.cases import GPU_CASES, read_cases
from latentia.bench.labels import label
from latentia.bench.machines import QUICK
from latentia.bench.runner import Options, run_case
from latentia.cli import bench
from latentia.cli.timing import choose_cases, open_machine


def measured_calls():
    parser = argparse.ArgumentParser()
    bench.configure(parser)
    for file, commands in COMMANDS.items():
        for given in (parser.parse_args(shlex.split(options)) for options in commands):
            options = Options(kernel=given.kernel, batch_invariant=given.batch_invariant, variants=True)
            for case in [] if given.draw else choose_cases(given.cases, given.group, "cuda"):
                name = " ".join(filter(None, [file, case.group, label(case), given.kernel]))
                yield pytest.param(case, options, id=name.replace(" ", "_"))


def test_the_commands_cover_every_listed_case():
    covered = {(call.values[0].group, call.values[0].shape) for call in measured_calls()}
    assert covered == {(case.group, case.shape) for path in (GPU_CASES, MORE_CASES) for case in read_cases(path)}


@pytest.mark.parametrize(("case", "options"), list(measured_calls()))
def test_each_measured_case_is_right_alone_and_in_its_graph(case, options, gpu_memory):
    result = run_case(case, open_machine(GPU, QUICK), [], options)
    gpu_memory.torch.cuda.empty_cache()  # other workers share the card
    if result.skipped:
        pytest.skip(result.skipped)
    assert result.error is None
