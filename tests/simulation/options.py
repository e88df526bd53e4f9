"""What distinguishes one kind of run from another."""

from dataclasses import dataclass

from tests.simulation.faults import FAULTS


@dataclass(frozen=True)
class ScenarioOptions:
    """A rate is the probability of that choice, each time that it can be made."""

    joiner_count: int
    faults: list[str]  # Only a few kinds, so that those few often coincide.
    retention_seconds: float
    guest_quota_bytes: int
    guest_rate: float
    worker_rate: float
    child_rate: float
    question_rate: float
    pool_rate: float
    has_room: bool
    has_long_absence: bool

    @classmethod
    def choose(cls, rng):
        return cls(
            joiner_count=rng.choice((1, 1, 1, 1, 1, 2, 2, 2, 2, 2, 3, 5)),
            faults=rng.sample(FAULTS, rng.randint(1, 6)),
            retention_seconds=rng.choice((0, 0.2)) if rng.random() < 0.3 else 30 * 86_400,
            guest_quota_bytes=rng.choice((5000, 2**30)),
            guest_rate=0.4,
            worker_rate=0.2,
            child_rate=rng.choice((0, 0, 0.1, 0.5, 0.9)),
            question_rate=rng.choice((0, 0, 0.3)),
            pool_rate=rng.choice((0, 0, 0.2, 0.9)),
            has_room=rng.random() < 0.25,
            has_long_absence=rng.random() < 0.15,
        )
