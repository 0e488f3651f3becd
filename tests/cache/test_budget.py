import time

from tensorquay.cache._budget import Budget
from tests.support.cached_origin import PATIENCE, in_thread


def used_while_holding(budget, nbytes):
    with budget.reserve(nbytes):
        return budget.used


def gets_spare(budget, nbytes):
    with budget.reserve_spare(nbytes, timeout=0) as got:
        return got


def test_a_reservation_waits_for_room_and_prefetching_does_not_overtake_it():
    budget = Budget(100)
    with budget.reserve(10):
        waiting = in_thread(used_while_holding, budget, 95)
        while not (budget._waiting or waiting.done()):
            time.sleep(0)
        assert not gets_spare(budget, 1)
    assert waiting.result(PATIENCE) == 95
    assert budget.used == 0


def test_raising_the_limit_admits_a_waiting_reservation():
    budget = Budget(100)
    with budget.reserve(100):
        waiting = in_thread(used_while_holding, budget, 50)
        budget.resize(150)
        assert waiting.result(PATIENCE) == 150


def test_an_oversized_or_nested_reservation_is_admitted():
    budget = Budget(100)
    with budget.reserve(500):
        assert used_while_holding(budget, 500) == 1000


def test_prefetching_leaves_half_of_the_budget_free():
    budget = Budget(100)
    with budget.reserve(10):
        assert gets_spare(budget, 40)
        assert not gets_spare(budget, 41)
