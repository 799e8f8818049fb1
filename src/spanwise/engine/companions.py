"""Keeps a sequence and its companion in step.

Whichever has computed its last position first is parked until the other has. So it takes no place in the batch, and
gives up its blocks if they are needed: however little room there is, neither can keep the other from running.
"""

from spanwise.core.sequence import Companion, Sequence
from spanwise.engine.scheduler import Scheduler


def enqueue(sequence: Sequence, scheduler: Scheduler) -> None:
    """Queues a sequence, with its companion if it has one."""
    scheduler.add(sequence)
    if (companion := sequence.companion) is not None:
        companion.arrival, companion.group, companion.epoch = sequence.arrival, sequence.group, sequence.epoch
        scheduler.add(companion)
        _pace(sequence, companion, scheduler)


def follow_step(sequences: list[Sequence], scheduler: Scheduler) -> None:
    """Paces the pairs that these sequences of a step belong to, and drops the companions of those that ended."""
    for sequence in sequences:
        leader = sequence.leader() if isinstance(sequence, Companion) and sequence.leader else sequence
        if leader is None or (companion := leader.companion) is None:
            continue
        if leader.finish_reason is None:
            _pace(leader, companion, scheduler)
        else:
            scheduler.remove(companion)


def restart(scheduler: Scheduler) -> None:
    """Has every companion compute its last position again."""
    for sequence in [*scheduler.queue, *scheduler.parked]:
        if isinstance(sequence, Companion):
            sequence.newest = None
            scheduler.unpark(sequence)


def _pace(leader: Sequence, companion: Companion, scheduler: Scheduler) -> None:
    if companion.state is not None:
        scheduler.unpark(leader)
        scheduler.park(companion)
    else:
        scheduler.unpark(companion)
        if leader.num_computed == len(leader):
            scheduler.park(leader)
