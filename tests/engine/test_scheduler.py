"""The scheduler and block pool, on a stand-in for the model that checks every read of the cache."""

import math
import pickle
import random
from dataclasses import dataclass
from itertools import count

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spanwise.cache.block_pool import BlockPool
from spanwise.cache.layout import CacheGroup, CacheLayout
from spanwise.cache.recurrent import SNAPSHOT_INTERVAL
from spanwise.cache.specs import Full, Recurrent, Window
from spanwise.config import Capacity
from spanwise.core.sequence import Sequence
from spanwise.core.span import Encoded, Prompt, Tile, Tokens, Vectors
from spanwise.core.step import NULL_BLOCK
from spanwise.engine.scheduler import STEPS_PER_TURN, Scheduler
from spanwise.engine.step_plan import SECONDS_PER_ROW

CONTEXT, STATE_BLOCKS, UNCUT = 24, 2, 7
FULL, RECURRENT = Full(1, 1), Recurrent((1,))


def layout_of(block_size, *others):
    states = {group: STATE_BLOCKS for group, spec in enumerate(others, 1) if spec is RECURRENT}
    return CacheLayout(tuple(CacheGroup(spec, ()) for spec in (FULL, *others)), block_size, state_blocks=states)


@dataclass(frozen=True)
class Together(Tokens):
    """A bidirectional span. An id tells how many positions are left of it."""

    is_bidirectional = True

    def cut(self, start, stop):
        return Together(self.ids[start:stop])


def make_sequence(ids, arrival=0, priority=0, salt=None):
    """An id of -n stands for a bidirectional span of n positions."""
    spans = (Together(tuple(range(token, 0))) if token < 0 else Tokens((token,)) for token in ids)
    return Sequence(Prompt(tuple(spans), cache_salt=salt), [], priority=priority, arrival=arrival)


def next_token(history, index):
    return random.Random(repr((history, index))).randrange(2)


class Simulation:
    """A slot holds the whole history that led to it, so a wrong or stale block cannot go unseen."""

    def __init__(self, blocks, block_size, budget=100, seats=100, caching=True, draft_ids=(), others=(), **capacity):
        self.specs, layout = (FULL, *others), layout_of(block_size, *others)
        self.scheduler = Scheduler(Capacity(CONTEXT, blocks, layout, budget, seats, caching, **capacity))
        self.memory, self.size, self.computed, self.draft_ids = {}, block_size, 0, draft_ids
        self.goals, self.samples, self.finished, self.arrivals = {}, {}, [], count()

    def add(self, ids, tokens, samples=1, priority=0, group=0, salt=None):
        sequence = make_sequence(ids, next(self.arrivals), priority, salt)
        sequence.group = group
        self.goals[sequence.arrival], self.samples[sequence] = tokens, samples
        self.scheduler.add(sequence)
        return sequence

    def slot(self, blocks, position):
        return blocks[position // self.size], position % self.size

    def step(self):
        best, capacity = self.scheduler.queue.first(1)[0], self.scheduler.capacity
        for sequence in self.scheduler.queue:
            sequence.draft_ids = list(self.draft_ids[: CONTEXT - len(sequence)] if sequence.output_ids else ())
        holders = {sequence for sequence in self.scheduler.running if sequence.num_computed}
        step, sequences = self.scheduler.schedule()
        assert any(sequence.priority == best.priority for sequence in sequences), "the best priority starved"
        assert best.num_computed or best not in holders, "the first in the queue lost its blocks"
        assert sum(run.length for run in step.runs) <= capacity.max_rows
        for run in step.runs:
            assert run.spans[-1].ids[-1] >= -1, "a step ends within a bidirectional span"
            assert run.length <= capacity.max_num_batched_tokens or len(run.spans) == 1
        if not any(span.is_bidirectional for run in step.runs for span in run.spans):
            assert sum(run.length for run in step.runs) <= capacity.max_num_batched_tokens
        assert len(sequences) <= capacity.max_num_seqs
        for source, destination in step.copies:
            self.memory.update({(destination, at): self.memory.get((source, at)) for at in range(self.size)})
        runs, before = pickle.loads(pickle.dumps(step)).runs, dict(self.memory)
        histories = [self.write(run) for run in runs]
        for run, history in zip(runs, histories, strict=True):  # all that a layer reads, once all have written
            for group, (spec, table) in enumerate(zip(self.specs, run.block_tables, strict=True)):
                if spec is not RECURRENT:
                    first = max(0, run.start + 1 - spec.size) if isinstance(spec, Window) else 0
                    for position in range(first, len(history)):
                        assert self.memory[self.slot(table, position)] == (group, history[: position + 1])
                elif run.start:
                    for part, block in enumerate(dict(table)[run.start]):
                        assert before[block, 0] == self.memory[block, 0] == (group, part, history[: run.start])
            self.computed += run.length
        for sequence in sequences:
            self.read_out(sequence)
        self.check_holders()
        return sequences

    def write(self, run):
        history = self.memory[self.slot(run.block_tables[0], run.start - 1)][1] if run.start else ()
        history += tuple(token for span in run.spans for token in span.ids)
        for group, (spec, table) in enumerate(zip(self.specs, run.block_tables, strict=True)):
            for end in range(run.start + 1, len(history) + 1):
                if spec is not RECURRENT:
                    assert table[(end - 1) // self.size] != NULL_BLOCK
                    self.memory[self.slot(table, end - 1)] = group, history[:end]
                else:
                    for part, block in enumerate(dict(table).get(end, ())):
                        self.memory[block, 0] = group, part, history[:end]
        return history

    def read_out(self, sequence):
        known = (*sequence.prompt.token_ids, *sequence.output_ids)
        for position in range(sequence.num_computed):
            assert self.memory[self.slot(sequence.block_tables[0], position)] == (0, known[: position + 1])
        if sequence.num_computed < len(sequence):
            return
        for index in range(1, self.samples.pop(sequence, 1)):
            sequence.fork(index)
            self.scheduler.add(sequence.forks.pop())
        _, history = self.memory[self.slot(sequence.block_tables[0], len(known) - 1)]
        sequence.output_ids.append(next_token(history, sequence.index))
        if len(sequence.output_ids) == self.goals[sequence.arrival]:
            self.scheduler.remove(sequence)
            self.finished.append(sequence)
        elif sequence.draft_ids and sequence.draft_ids.pop(0) == sequence.output_ids[-1]:
            self.scheduler.confirm_draft_token(sequence)
            self.read_out(sequence)
        else:
            self.scheduler.rewind(sequence, sequence.num_computed)

    def check_holders(self):
        held = [block for sequence in self.scheduler.queue for block in self.scheduler.cache.blocks(sequence)]
        assert self.scheduler.pool.held == len(set(held))
        assert all(self.scheduler.pool.holders(block) == held.count(block) for block in held)

    def drain(self):
        for _ in range(20_000):
            if not self.scheduler.queue:
                return
            self.step()
        raise AssertionError("the scheduler makes no progress")


requests = st.tuples(
    st.lists(st.integers(0, 1), min_size=1, max_size=16)  # two tokens, so that prefixes are often shared
    | st.lists(st.sampled_from([0, 1, -3, -UNCUT]), min_size=1, max_size=5).filter(
        lambda ids: len(make_sequence(ids)) <= 16
    ),
    st.integers(1, 8),
    st.integers(1, 3),
    st.integers(-1, 1),
    st.integers(0, 3),
)


@settings(max_examples=600)
@given(
    events=st.lists(requests | st.sampled_from(["step", "step", "step", "abort", "forget"]), min_size=8, max_size=40),
    block_size=st.sampled_from([1, 2, 4, 8]),
    spare=st.integers(0, 6),
    budget=st.integers(1, 30),
    seats=st.integers(1, 6),
    caching=st.booleans(),
    draft_ids=st.lists(st.integers(0, 1), max_size=4),
    others=st.lists(st.just(RECURRENT) | st.integers(1, 9).map(lambda size: Window(1, 1, size)), max_size=3),
)
def test_no_leak_no_starvation_and_the_same_tokens_under_any_budget(
    events, block_size, spare, budget, seats, caching, draft_ids, others
):
    uncut = max([0, *(-token for event in events if isinstance(event, tuple) for token in event[0])])
    blocks = layout_of(block_size, *others).blocks_for(CONTEXT, max(budget, uncut)) + spare
    simulation = Simulation(blocks, block_size, budget, seats, caching, draft_ids, others, max_bidirectional_rows=uncut)
    scheduler, expected = simulation.scheduler, 0
    for event in events:
        if isinstance(event, tuple):
            simulation.add(*event)
            expected += event[2]
        elif event == "forget":
            scheduler.pool.forget()
        elif event == "step" and scheduler.queue:
            simulation.step()
        elif scheduler.queue:
            victim = list(scheduler.queue)[len(scheduler.queue) // 2]
            scheduler.remove(victim)
            expected -= simulation.samples.pop(victim, 1)
    simulation.drain()

    assert scheduler.pool.held == 0
    assert not scheduler.running
    assert len(simulation.finished) == expected
    for sequence in simulation.finished:
        history = tuple(sequence.prompt.token_ids)
        for token in sequence.output_ids:
            assert token == next_token(history, sequence.index)
            history = (*history, token)


@given(st.lists(st.tuples(st.sampled_from(["allocate", "publish", "share", "release", "forget"]), st.integers(0, 5))))
def test_the_pool_never_hands_out_a_held_block_or_finds_a_stale_one(operations):
    pool, held, content = BlockPool(4), [], {}
    for name, number in operations:
        digest = bytes([number])
        if name == "allocate" and pool.free:
            block = pool.allocate()
            assert block in set(range(4)) - set(held)
            held.append(block)
            content.pop(block, None)
        elif name == "publish" and held and held[-1] not in content:
            content[held[-1]] = digest
            pool.publish(held[-1], digest)
            assert pool.find(digest) is not None
        elif name == "share" and (block := pool.find(digest)) is not None:
            assert content[block] == digest
            pool.retain([block])
            held.append(block)
        elif name == "release" and held:
            pool.release([held.pop(number % len(held))])
        elif name == "forget":
            pool.forget()
        assert pool.free == 4 - len(set(held))


def test_the_least_recently_used_tail_is_evicted_first():
    pool = BlockPool(3)
    blocks = [pool.allocate() for _ in range(3)]
    for block in blocks:
        pool.publish(block, bytes([block]))
    pool.release(blocks[:2])
    pool.release(blocks[2:])
    assert [pool.allocate() for _ in range(3)] == [1, 0, 2]


@given(budget=st.integers(1, 60))
def test_requests_that_arrive_together_compute_a_shared_prefix_once(budget):
    simulation = Simulation(blocks=30, block_size=4, budget=budget)
    for ending in range(4):
        simulation.add([7] * 16 + [ending], tokens=1)
    simulation.drain()
    assert simulation.computed == 16 + 4


def test_forks_compute_the_prompt_once():
    simulation = Simulation(blocks=30, block_size=4)
    simulation.add([7] * 10, tokens=3, samples=4)
    simulation.drain()
    assert simulation.computed == 10 + 4 * 2


def test_a_wholly_cached_prompt_needs_no_forward_rows_unless_salted():
    simulation = Simulation(blocks=30, block_size=4)
    for salt, computed in ((None, 8), (None, 8), ("other tenant", 16), ("other tenant", 16)):
        simulation.add([7] * 8, tokens=1, salt=salt)
        simulation.drain()
        assert simulation.computed == computed


def test_a_window_holds_only_what_a_step_can_see_and_still_serves_the_prefix_cache():
    simulation = Simulation(blocks=99, block_size=4, budget=4, others=[Window(1, 1, 5)])
    sequence = simulation.add(range(80), tokens=9)
    while simulation.scheduler.queue:
        assert len(simulation.scheduler.cache.blocks(sequence)) <= math.ceil(len(sequence) / 4) + 3
        simulation.step()
    branch = simulation.add([*range(42), 0], tokens=1)
    simulation.drain()
    assert branch.num_cached == 40


def test_recurrent_state_is_resumed_wherever_prompts_part():
    simulation = Simulation(blocks=999, block_size=4, budget=50, others=[RECURRENT])

    def cached(ids, tokens=1):
        sequence = simulation.add(ids, tokens)
        simulation.drain()
        return sequence.num_cached, sequence.output_ids

    prompt = list(range(2, 303))
    _, answer = cached(prompt, tokens=30)
    assert cached([*prompt, *answer, 5])[0] == 328  # a generation's end
    assert cached([*prompt, 5])[0] == 300  # a prompt's end
    assert cached([*prompt[:298], 0])[0] == 296  # and just before it
    assert cached([*prompt[:270], 0])[0] == 4 * SNAPSHOT_INTERVAL
    assert [cached([*prompt[:102], *[ending] * 20])[0] for ending in (0, 1)] == [0, 100]  # a shared prefix's end


@pytest.mark.parametrize("spec", [RECURRENT, Window(1, 1, 2)])
@pytest.mark.parametrize("is_declared", [True, False])
def test_a_rewind_across_steps_resumes_if_it_was_declared_and_otherwise_starts_again(spec, is_declared):
    simulation = Simulation(blocks=99, block_size=2, caching=False, others=[spec])
    sequence = simulation.add([1] * 6, tokens=12)
    sequence.num_confirmed = 6 if is_declared else None
    for _ in range(8):
        simulation.step()
    simulation.scheduler.rewind(sequence, 7)
    assert sequence.num_computed == 7 * is_declared
    del sequence.output_ids[2:]
    simulation.drain()


def test_a_long_prompt_does_not_stall_a_running_stream():
    simulation = Simulation(blocks=30, block_size=4, budget=4)
    stream = simulation.add([1], tokens=8)
    simulation.step()
    simulation.add([0] * 20, tokens=1)
    for made in range(2, 7):
        simulation.step()
        assert len(stream.output_ids) == made


def test_a_bidirectional_span_may_overdraw_the_budget_and_resumes_from_a_hit_within_it():
    simulation = Simulation(blocks=99, block_size=4, budget=4, others=[Window(1, 1, 3)], max_bidirectional_rows=11)
    stream = simulation.add([1], tokens=8)
    simulation.step()
    sequence, computed = simulation.add([0, 0, -11, 0], tokens=1), []
    for _ in range(2):
        assert stream in simulation.step()
        computed.append(sequence.num_computed)
    assert computed == [2, 13]
    simulation.drain()
    other = simulation.add([0, 0, -11, 1], tokens=1)
    simulation.drain()
    assert other.num_cached == 12


def test_an_urgent_request_preempts_and_finishes_first():
    simulation = Simulation(blocks=6, block_size=4)
    patient = simulation.add([0] * 16, tokens=8)
    simulation.step()
    urgent = simulation.add([1] * 16, tokens=8, priority=-1)
    simulation.drain()
    assert simulation.finished == [urgent, patient]
    assert simulation.scheduler.preemptions == 1


@pytest.mark.parametrize("wide", ["samples", "prompts"])
@pytest.mark.parametrize("scarce", [{"seats": 4}, {"budget": 4}, {"blocks": 6}], ids=str)
def test_a_wide_group_does_not_shut_a_later_one_out(wide, scarce):
    simulation = Simulation(**{"blocks": 99, "block_size": 4} | scarce)
    for number in range(8 if wide == "prompts" else 1):
        simulation.add([number], tokens=20, samples=8 if wide == "samples" else 1)
    for _ in range(3):
        simulation.step()
    late = simulation.add([9] * 5, tokens=3, group=1)
    while not simulation.finished:
        simulation.step()
    assert simulation.finished == [late]
    simulation.drain()
    assert len(simulation.finished) == 9


def test_a_wide_group_finishes_though_others_keep_every_slot_wanted():
    simulation = Simulation(blocks=99, block_size=4, seats=2)
    simulation.add([1], tokens=3, samples=4)
    for group in range(1, 20):
        simulation.add([2], tokens=3, group=group)
        simulation.step()
    assert sum(sequence.group == 0 for sequence in simulation.finished) == 4


def test_an_earlier_groups_prompts_stall_neither_a_stream_nor_a_short_prompt():
    simulation = Simulation(blocks=999, block_size=4, budget=4)
    for number in range(30):
        simulation.add([number] * 16, tokens=1)
    stream = simulation.add([99] * 2, tokens=20, group=1)
    assert any(stream in simulation.step() for _ in range(5))
    assert all(stream in simulation.step() for _ in range(19))


def test_long_prompts_take_turns_and_still_compute_a_shared_prefix_once():
    simulation = Simulation(blocks=999, block_size=4, budget=4)
    long = [simulation.add([7] * 200 + [group], tokens=1, group=group) for group in range(3)]
    short = simulation.add([8] * 3, tokens=1, group=3)
    simulation.drain()
    assert simulation.finished[0] is short
    turns = len(long[0]) // (STEPS_PER_TURN * 4) + len(long)  # at each, part of a block may be computed twice
    assert simulation.computed < len(long[0]) + len(short) + turns * 4


@pytest.mark.parametrize("cause", ["attention", "overhead"])
def test_costly_rows_are_fewer_only_while_the_engine_is_shared(cause):
    simulation = Simulation(
        blocks=999, block_size=4, budget=40, attention_break_even=4 if cause == "attention" else 1e9
    )
    simulation.add([1] * 8, tokens=16, samples=30)
    simulation.step(), simulation.step()
    for sequence in simulation.scheduler.queue:
        sequence.overhead = 4 * SECONDS_PER_ROW * (cause == "overhead")
    assert len(simulation.step()) == 30
    stream = simulation.add([2], tokens=8, group=1)
    for _ in range(4):
        assert stream in (stepped := simulation.step())
        assert 2 < len(stepped) < 10


def test_preempting_many_sequences_looks_at_each_a_bounded_number_of_times(monkeypatch):
    looks, rank = [], Sequence.sort_key.fget
    simulation = Simulation(blocks=1000, block_size=4, budget=1000, seats=1000)
    simulation.add([1] * 4, tokens=9, samples=999)
    for _ in range(5):
        simulation.step()
    monkeypatch.setattr(Sequence, "sort_key", property(lambda sequence: looks.append(1) or rank(sequence)))
    simulation.step(), simulation.step()
    assert simulation.scheduler.preemptions > 400
    assert len(looks) < 5000


def test_encoder_prompts_take_no_blocks_and_are_never_cut():
    scheduler = Scheduler(Capacity(CONTEXT, 0, CacheLayout((), 4), 10, 8, prefix_caching=False))
    for arrival, length in enumerate([4, 5, 3, 20, 10, 1]):
        scheduler.add(Sequence(Prompt((Tokens((7,) * length),)), [], arrival=arrival, causal=False))
    steps = []
    while scheduler.queue:
        step, sequences = scheduler.schedule()
        steps.append([run.length for run in step.runs])
        for sequence in sequences:
            scheduler.remove(sequence)
    assert steps == [[4, 5], [3], [20], [10], [1]]


def test_digests_follow_content_and_not_how_it_was_cut():
    rows = np.arange(8, dtype=np.float32).reshape(4, 2)

    def digest(*spans, generated=()):
        return Sequence(Prompt(spans), [], output_ids=list(generated)).digest(0, 4)

    assert digest(Tokens((1, 2, 3, 4))) == digest(Tokens((1,)), Tokens((2, 3)), generated=[4])
    assert digest(Vectors(rows)) == digest(Vectors(rows[:1]), Vectors(rows[1:]))
    different = [
        digest(Tokens((0, 0, 0, 0))),
        digest(Vectors(rows * 0)),
        digest(Vectors(rows)),
        digest(Tokens((0, 0)), Vectors(rows[:2] * 0)),
        digest(Vectors(rows[:2] * 0), Tokens((0, 0))),
        *(digest(Encoded(Tile.of_pixels(np.zeros(shape, np.uint8)), range(4))) for shape in ((2, 8, 3), (8, 2, 3))),
        *(digest(Encoded(Tile(b""), range(4), np.int32(rows) * step)) for step in (1, 2)),
        *(digest(Encoded(Tile(b""), range(4), is_bidirectional=own)) for own in (True, False)),
    ]
    assert len(set(different)) == len(different)
