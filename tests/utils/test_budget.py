"""The memory budget, and preparations that start again after a wait."""

import asyncio
import random
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spanwise.core.errors import InvalidInputError
from spanwise.engine.preparer import Preparer
from spanwise.utils import preparation
from spanwise.utils.budget import FREE_BYTES, Budget

MIB = 1 << 20


def held(budget, size, settled=True):
    claim = budget.claim()
    assert claim.try_resize(size)
    if settled:
        claim.settle()
    return claim


@settings(max_examples=150)
@given(st.lists(st.lists(st.integers(0, 70 * MIB), min_size=1, max_size=4), min_size=2, max_size=60), st.integers())
def test_claims_that_grow_in_steps_all_finish_and_never_pass_the_budget(requests, seed):
    budget, chance, claims = Budget(100 * MIB), random.Random(seed), []

    async def pause():
        assert sum(max(0, claim.size - FREE_BYTES) for claim in claims) <= budget.size
        for _ in range(chance.randrange(4)):
            await asyncio.sleep(0)

    async def live(sizes):
        with budget.claim() as claim:
            claims.append(claim)
            claim.expected = chance.choice([0, sizes[-1]])
            for size in sizes:
                await claim.resize(size >> chance.choice([0, 0, 3, 6]))
                await pause()
            claim.settle()
            await pause()

    async def main():
        tasks = [asyncio.create_task(live(sizes)) for sizes in requests]
        for task in chance.sample(tasks, len(tasks) // 4):
            await pause()
            task.cancel()
        async with asyncio.timeout(60):
            outcomes = await asyncio.gather(*tasks, return_exceptions=True)
        assert not [outcome for outcome in outcomes if isinstance(outcome, Exception)]

    asyncio.run(main())
    assert (budget.used, budget.waiting) == (0, 0)


@pytest.mark.parametrize("settled", [False, True])
def test_large_claims_leave_room_for_smaller_ones(settled):
    budget = Budget(100 * MIB)
    while (claim := budget.claim()).try_resize(4 * MIB):
        claim.settle() if settled else None
    assert held(budget, MIB)


@pytest.mark.parametrize("size", [1, 9, 11, 15, 19, 40])
def test_a_large_slow_upload_shuts_out_no_request_that_fits_beside_it(size):
    budget = Budget(100 * MIB)
    held(budget, 18 * MIB, settled=False)
    assert held(budget, size * MIB)


def test_a_small_claim_fits_a_full_budget_and_a_huge_one_is_refused_by_name():
    budget = Budget(MIB)
    while (claim := budget.claim()).try_resize(FREE_BYTES + 100):
        claim.settle()
    assert held(budget, FREE_BYTES)
    with pytest.raises(InvalidInputError, match="--request-memory-bytes") as refusal:
        budget.claim().try_resize(MIB, "logprobs")
    assert refusal.value.field == "logprobs"
    assert held(Budget(MIB, refuses=False), 99 * MIB)


def test_a_preparation_waits_for_room_and_for_slow_work_without_a_thread():
    budget, fetches, threads = Budget(100 * MIB), [], []

    async def fetch(claim):
        fetches.append(await claim.resize(claim.size + MIB))
        return "fetched"

    def work():
        threads.append(threading.current_thread().name)
        assert preparation.once(lambda: len(threads)) == 1
        preparation.hold(2 * MIB, "first")
        result = preparation.awaited("key", lambda: pytest.fail("it blocked"), fetch)
        with preparation.scratch(50 * MIB, "second"):
            preparation.hold(3 * MIB, "third")
        return result

    async def main():
        other, claim = held(budget, 60 * MIB), budget.claim()
        task = asyncio.create_task(Preparer().run(claim, work))
        while not budget.waiting:
            await asyncio.sleep(0.001)
        assert claim.size == MIB  # only what was fetched
        other.close()
        assert await task == "fetched"
        return claim.size

    assert asyncio.run(main()) == 5 * MIB
    assert len(fetches) == 1
    assert ["large" in name for name in threads] == [False, False, True]


def test_a_claim_outlasts_a_cancelled_preparation_until_its_thread_stops():
    budget, entered, release, went_on = Budget(100 * MIB), threading.Event(), threading.Event(), []

    def work():
        preparation.hold(MIB, "first")
        entered.set()
        release.wait(60)
        preparation.hold(1, "second")
        went_on.append(True)

    async def prepare():
        with budget.claim() as claim:
            await Preparer().run(claim, work)

    async def main():
        task = asyncio.create_task(prepare())
        await asyncio.to_thread(entered.wait, 60)
        task.cancel()
        await asyncio.wait([task])
        assert budget.used
        release.set()
        async with asyncio.timeout(60):
            while budget.used:
                await asyncio.sleep(0.001)

    asyncio.run(main())
    assert not went_on
