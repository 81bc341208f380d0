"""Seeded random calls of every operator. `--random-cases` and `--random-seed` choose them; a test's id has its seed."""

import pytest
from random_calls import ROTA, Draws


def pytest_generate_tests(metafunc):
    first, count = (metafunc.config.getoption(name) for name in ("--random-seed", "--random-cases"))
    seeds = range(first, first + count)
    metafunc.parametrize("seed", [pytest.param(seed, id=f"{ROTA[seed % len(ROTA)].__name__}-{seed}") for seed in seeds])


def test_random_call_matches_the_reference(memory, seed, record_property):
    draws = Draws(f"{seed} {memory.device}")
    memory.queues_writes = True
    try:
        record_property("kernels", ROTA[seed % len(ROTA)](draws, memory))
    except Exception as error:
        error.add_note("\n".join(draws.notes))
        raise
