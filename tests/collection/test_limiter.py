import random

from hypothesis import given
from hypothesis import strategies as st

from dreamer.collection.limiter import Limiter
from dreamer.settings.algorithm import PrefillConfig


@given(
    st.floats(0.01, 2),
    st.sampled_from([0.02, 0.5, 0.98]),
    st.sampled_from([0, 128]),
    st.integers(0, 99),
)
def test_the_ratio_holds_whichever_side_is_faster(per_step, collector_share, lead, seed):
    limiter, chance = Limiter(per_step, lead, PrefillConfig(200, False, None)), random.Random(seed)
    steps = updates = under_way = 0
    while steps < 2000:
        while limiter.may_collect(under_way) and under_way < 128:
            under_way += 32
        assert under_way or limiter.may_update(), "deadlock"
        if under_way and (chance.random() < collector_share or not limiter.may_update()):
            steps, under_way = steps + 32, under_way - 32
            limiter.collected(32, steps, can_sample=True)
        else:
            limiter.updated()
            updates += 1
            assert steps >= 200
        assert updates <= steps * per_step + 1e-6
        if steps > 500:
            assert steps - (updates + 1) / per_step <= lead + 32 + 1e-6


def test_a_prefill_can_earn_a_fixed_number_of_updates_and_waits_for_a_window():
    limiter = Limiter(0.2, 0, PrefillConfig(2500, True, 100))
    limiter.collected(2500, 2500, can_sample=False)
    assert not limiter.may_update()
    limiter.collected(10, 2510, can_sample=True)
    assert limiter.owed == 102
