"""Plans a program as a CUDA graph: which loops unroll, what runs side by side, and what may start early."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from hlo.backends.runtime.launcher.driver import Device
from hlo.backends.runtime.launcher.wire import Slots
from hlo.backends.runtime.program import Code, Conditional, Launch, Place, Program, Step, TritonCode, While

# An unrolled kernel costs about 1 µs to instantiate or update, and a trip of a while node 5 µs each time it runs.
UNROLLED_NODES = 1024  # the most that one counted loop may add to a graph in full
NODES_PER_TRIP = 128  # a longer one repeats its body up to this size inside a while node
LANES = 4  # chains of kernels that run side by side
ROOMY = 0.5  # of a multiprocessor: two kernels that take no more together start evenly spread
LITTLE_SHARED_BYTES = 8192  # leaves the L1 cache nearly whole; llama_decode is 13% slower without it
LOOK_BACK = 16  # a kernel is taken to need everything that is further back than this


class Steering(IntEnum):
    """How a condition is set. steer.ptx has the same numbers."""

    PREDICATE = 0
    INVERSE = 1
    INDEX = 2
    START_COUNT = 3
    COUNT_DOWN = 4


@dataclass(frozen=True)
class Steer:
    """Sets a condition from `place`, or from that condition's counter."""

    condition: int
    mode: Steering
    place: Place | None = None
    bound: int = 0


@dataclass(frozen=True)
class Control:
    condition: int
    loops: bool  # otherwise it runs the body that the condition numbers
    bodies: tuple[list[Node], ...]


Action = Launch | Steer | Control


class Node(NamedTuple):
    action: Action
    follows: tuple[int, ...]
    early: bool  # whether it starts before those end, and waits for them by itself


class Needs(NamedTuple):
    """What one program of a kernel occupies."""

    share: float  # of a multiprocessor, in whichever resource it takes most of
    shared_bytes: int


class Planner:
    def __init__(self, program: Program, device: Device, needs: Mapping[Code, Needs]) -> None:
        self._needs = needs
        self._slots = Slots(program)
        self._device = device
        self._written = range(len(program.parameter_bytes), self._slots.arena + 1)
        self._sizes: dict[int, int] = {}
        self._footprints: dict[int, _Footprint] = {}
        self.conditions = 0

    def plan(self, steps: Sequence[Step], *last: Action) -> list[Node]:
        return self._connect([*self._actions(steps), *last])

    def _actions(self, steps: Sequence[Step]) -> Iterator[Action]:
        for step in steps:
            match step:
                case Launch():
                    yield from [step] if step.code.grid else []
                case While(trip_count=int(trips)):
                    yield from self._counted_loop(step.body, trips)
                case While():
                    steer = Steer(self._new_condition(), Steering.PREDICATE, step.predicate)
                    yield from (*self._actions(step.condition), steer)
                    yield Control(steer.condition, True, (self.plan((*step.body, *step.condition), steer),))
                case Conditional():
                    condition = self._new_condition()
                    mode = Steering.INVERSE if step.is_pred else Steering.INDEX
                    yield Steer(condition, mode, step.selector, len(step.branches) - 1)
                    yield Control(condition, False, tuple(map(self.plan, step.branches)))

    def _counted_loop(self, body: tuple[Step, ...], trips: int) -> Iterator[Action]:
        rounds, copies, rest = self._split(body, trips)
        if rounds:
            condition = self._new_condition()
            yield Steer(condition, Steering.START_COUNT, bound=rounds)
            yield Control(condition, True, (self.plan(body * copies, Steer(condition, Steering.COUNT_DOWN)),))
        yield from self._actions(body * rest)

    def _split(self, body: tuple[Step, ...], trips: int) -> tuple[int, int, int]:
        """Trips of a while node, copies of the body inside it, and copies after it."""
        size = self._size(body)
        if size == 0:
            return 0, 0, 0
        if trips <= 1 or trips * size <= UNROLLED_NODES:
            return 0, 0, trips
        copies = max(1, NODES_PER_TRIP // size)
        return trips // copies, copies, trips % copies

    def _size(self, steps: tuple[Step, ...]) -> int:
        """How many nodes the steps become."""
        if id(steps) not in self._sizes:
            self._sizes[id(steps)] = sum(map(self._step_size, steps))
        return self._sizes[id(steps)]

    def _step_size(self, step: Step) -> int:
        match step:
            case Launch():
                return 1
            case While(trip_count=int(trips)):
                rounds, copies, rest = self._split(step.body, trips)
                return (copies + rest) * self._size(step.body) + (3 if rounds else 0)
            case While():
                return 2 * self._size(step.condition) + self._size(step.body) + 3
            case Conditional():
                return sum(map(self._size, step.branches)) + 2

    def _new_condition(self) -> int:
        self.conditions += 1
        return self.conditions - 1

    def _connect(self, actions: Sequence[Action]) -> list[Node]:
        """Deals the actions into lanes. Each follows the one before it in its lane, and what it needs of the others."""
        nodes: list[Node] = []
        tails = [-1] * LANES
        old_tails = [-1] * LANES  # the last node of each lane that is too far back to be examined
        lane_of: list[int] = []
        clocks: list[list[int]] = []  # for each node, the last node of each lane that is known to have ended by its end
        for index, action in enumerate(actions):
            recent = range(max(0, index - LOOK_BACK), index)
            if recent.start:
                old_tails[lane_of[recent.start - 1]] = recent.start - 1
            needs = [i for i in recent if self._ordered(actions[i], action)] + [i for i in old_tails if i >= 0]
            lane = _choose_lane(tails, _merge([clocks[i] for i in needs]))
            follows: list[int] = []
            clock = [-1] * LANES
            for earlier in sorted({*needs, tails[lane]} - {-1}, reverse=True):
                if clock[lane_of[earlier]] < earlier:
                    follows.append(earlier)
                    clock = _merge([clock, clocks[earlier]])
            tails[lane] = clock[lane] = index
            lane_of.append(lane)
            clocks.append(clock)
            early = self._may_start_early(action, [actions[i] for i in follows])
            nodes.append(Node(action, tuple(follows), early))
        return nodes

    def _ordered(self, first: Action, second: Action) -> bool:
        if not (isinstance(first, Launch) and isinstance(second, Launch) and first.sizes and second.sizes):
            return True
        # Two kernels that each fill the device gain nothing side by side, and would lose the early start.
        if min(first.code.grid, second.code.grid) >= self._device.units:
            return True
        if self._is_broad(first.code) or self._is_broad(second.code):
            return True
        return self._footprint(first).conflicts(self._footprint(second))

    def _is_broad(self, code: Code) -> bool:
        """Whether it takes shared memory on much of the device. Run beside others, those cost batch_decode 3%."""
        needs = self._needs.get(code)
        return bool(needs and needs.shared_bytes > LITTLE_SHARED_BYTES and 3 * code.grid > self._device.units)

    def _footprint(self, launch: Launch) -> _Footprint:
        if id(launch) not in self._footprints:
            self._footprints[id(launch)] = _Footprint(launch, self._slots)
        return self._footprints[id(launch)]

    def _may_start_early(self, action: Action, follows: Sequence[Action]) -> bool:
        if self._device.architecture < 90 or len(follows) > 1 or not all(map(_is_kernel, follows)):
            return False
        if not isinstance(action, Launch):
            return isinstance(action, Steer)
        # What it reads before it waits must be written by no kernel of this run, nor by one just before the run.
        unguarded = [place for place, argument in zip(action.arguments, action.code.arguments) if argument.early]
        if unguarded and not (follows and all(self._slots.of(place) not in self._written for place in unguarded)):
            return False
        if not (isinstance(action.code, TritonCode) and action.code.dependent_launch):
            return False
        before = follows[0] if follows else action  # the run before this one is likely to be of the same program
        assert isinstance(before, Launch)
        return not (self._loses_its_cache(action.code, before.code) or self._might_pile_up(action.code, before.code))

    def _loses_its_cache(self, code: Code, before: Code) -> bool:
        """Shared memory is taken from the L1 cache, and is given back only when a multiprocessor is empty."""
        return self._needs[before].shared_bytes > LITTLE_SHARED_BYTES >= self._needs[code].shared_bytes

    def _might_pile_up(self, code: Code, before: Code) -> bool:
        """Programs that start early go wherever there is room first, and stay there when the rest is free too.

        That made llama_decode 5% slower. It cannot happen where they would fill every multiprocessor anyway, and does
        not where both kernels together leave plenty of room.
        """
        own, earlier = (math.ceil(kernel.grid / self._device.units) for kernel in (code, before))
        if code.grid == 1 or (own + 1) * self._needs[code].share > 1:
            return False
        return own * self._needs[code].share + earlier * self._needs[before].share > ROOMY


def _is_kernel(action: Action) -> bool:
    return isinstance(action, Launch) and isinstance(action.code, TritonCode)


def _merge(clocks: Sequence[list[int]]) -> list[int]:
    return [max(column) for column in zip([-1] * LANES, *clocks)]


def _choose_lane(tails: list[int], ended: list[int]) -> int:
    """The most recent lane that the action has to wait out anyway, or else the one that has been idle longest."""
    free = [lane for lane in range(LANES) if tails[lane] <= ended[lane]]
    return max(free, key=tails.__getitem__) if free else min(range(LANES), key=tails.__getitem__)


class _Footprint:
    """The bytes that a launch may touch, by buffer."""

    def __init__(self, launch: Launch, slots: Slots) -> None:
        self._spans: dict[int, list[tuple[int, int, bool]]] = {}
        for place, size, argument in zip(launch.arguments, launch.sizes, launch.code.arguments, strict=True):
            self._spans.setdefault(slots.of(place), []).append((place.offset, place.offset + size, argument.written))

    def conflicts(self, other: _Footprint) -> bool:
        return any(
            (writes or other_writes) and start < other_end and other_start < end
            for slot in self._spans.keys() & other._spans.keys()
            for start, end, writes in self._spans[slot]
            for other_start, other_end, other_writes in other._spans[slot]
        )
