"""Every invariant holds for a fixed range of seeds. soak/simulate.py runs many more."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulation.faults import FAULTS
from tests.simulation.scenario import simulate

BATCH_SIZE = 80


@pytest.mark.parametrize("first_seed", range(0, 3 * BATCH_SIZE, BATCH_SIZE))
def test_invariants_hold_under_faults(first_seed):
    faults, reported_states = set(), set()
    for seed in range(first_seed, first_seed + BATCH_SIZE):
        scenario = simulate(seed)
        faults.update(scenario.injected_faults)
        messages = scenario.checker.messages.values()
        reported_states.update(message.reported.state for message in messages if message.reported)

    assert faults == set(FAULTS)
    assert reported_states >= {"answered", "failed", "expired", "cancelled"}


def test_seed_gives_the_same_trace_in_any_process():
    script = (
        "from tests.simulation.scenario import simulate\n"
        "for seed in range(10): print(simulate(seed).get_trace_digest())"
    )
    expected = [simulate(seed).get_trace_digest() for seed in range(10)]
    for hash_seed in ("1", "2"):
        output = subprocess.check_output(
            [sys.executable, "-c", script],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
            text=True,
        )
        assert output.split() == expected
