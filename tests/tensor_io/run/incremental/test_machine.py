"""Whatever happens to an incremental run, no step is lost or mixed with another."""

import os

import pytest

from tests.tensor_io.run.incremental.machine import Machine

pytestmark = [pytest.mark.usefixtures("in_order"), pytest.mark.filterwarnings("ignore:.* is saved")]

SEEDS = range(*map(int, os.environ.get("TEST_SEEDS", "0:5").split(":")))
"""Set the variable to try others, as in 100:500."""


@pytest.mark.parametrize("seed", SEEDS)
def test_no_step_is_lost_or_mixed_on_a_local_disk(tmp_path, seed):
    Machine(tmp_path, seed).run(35)


@pytest.mark.parametrize("seed", SEEDS)
def test_without_faults_nothing_is_left_for_gc(tmp_path, seed):
    Machine(tmp_path, seed, has_faults=False).run(20)


@pytest.mark.parametrize("seed", SEEDS[1::5])
def test_no_step_is_lost_or_mixed_on_s3(s3, seed):
    Machine(s3.url, seed).run(14)
