"""Decides which candidates are worth trying, builds them all at once, and remembers the winners."""

import itertools
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from hlo.backends.runtime import cache
from hlo.backends.runtime.activity import compiling
from hlo.backends.runtime.launcher import vendor
from hlo.backends.runtime.launcher.driver import get_device
from hlo.backends.runtime.launcher.library import start_building
from hlo.backends.runtime.program import Code, FusionCode, LibraryCode, MatmulCode, TritonCode
from hlo.backends.triton import cost
from hlo.backends.triton.libraries.convolutions import convolution_candidates
from hlo.backends.triton.libraries.matmuls import matmul_candidates
from hlo.backends.triton.targets import gpu_of
from hlo.backends.triton.toolchain import build, fitting
from hlo.backends.triton.tuning.trial import Outcome, Trial, index_limits, time_each
from hlo.errors import InternalError, OutOfMemoryError
from hlo.ir import Instruction
from hlo.kernel.analysis.structure import points
from hlo.kernel.loops.ir import LoopKernel
from hlo.passes.fusion import kinds
from hlo.passes.options import Options

Candidates = Callable[[Instruction, Options], Iterator[FusionCode]]

# The default mode's budget. Each extra kernel takes one worker up to a second to compile.
_EXTRA_KERNELS_PER_WORKER = 4
_EXTRA_IN_SECOND_ROUND = 2
_MOST_CANDIDATES = 7
_SMALLEST_SHARE = 0.005  # of the program's time, below which a fusion is not tuned
_SMALLEST_STAKE = 0.004  # likewise, for a fusion's time over the square of a candidate's rank
# Over 500 races on an H100, our runners-up gained 29% on a product with no library, 1 to 9% beside cuDNN or beside
# cuBLAS with an epilogue, and 0.1% beside cuBLAS alone.
_PROSPECT_BESIDE_A_LIBRARY = 0.25
_PROSPECT_BESIDE_CUBLAS_ALONE = 0.02
_MOST_LOADS_BY_LINES = 200_000  # Triton walks a kernel for each load; past this, each rival takes several seconds

_TOO_LITTLE_WORK = 1 << 18  # operations; a kernel with fewer cannot take much longer than its launch
_LONG_KERNEL = 300  # nodes; unless it has this many, which one thread may have to go through in turn

_LONG_LOOP = 0.01  # seconds
_WINNING_MARGIN = 0.99  # a later candidate must beat noise, so that choices seldom change between machines
_CACHED_SHARE = 0.75  # parameters that take more of the L2 cache in all are not in it when their kernel starts

_log = logging.getLogger("hlo")


@dataclass(eq=False)
class _Contest:
    fusion: Instruction
    seconds: float  # a rough figure, for all its uses
    further: Iterator[FusionCode]
    entrants: list[FusionCode]
    last_turn: int = -1  # when its last entrant was queued to be built
    is_timed_roughly: bool = False


class _Winner(NamedTuple):
    number: int
    seconds: float


def choose(
    uses: Mapping[Instruction, int], candidates: Candidates, options: Options, *, second_round: bool = False
) -> dict[Instruction, FusionCode]:
    """The fastest kernels for each distinct fusion, given how often each runs. Without tuning, the first.

    The context gets the time of every fusion that could matter, whether or not it had rivals. In the `second_round`,
    which is for slow fusions and their pieces, all are timed with care.
    """
    streams = {fusion: candidates(fusion, options) for fusion in uses}
    device = gpu_of(options).device
    if device is None:
        return {fusion: next(stream) for fusion, stream in streams.items()}
    start_building("cuda")
    chosen = {fusion: _started(next(stream), options) for fusion, stream in streams.items()}
    everything = [_Contest(f, uses[f] * expected_seconds(f, options), streams[f], [chosen[f]]) for f in uses]
    filled = _enter(everything, options, _EXTRA_IN_SECOND_ROUND if second_round else _EXTRA_KERNELS_PER_WORKER)
    contests = [c for c in filled if len(c.entrants) > 1 or second_round or _may_be_slow(c, options)]
    for contest in contests:
        contest.is_timed_roughly = len(contest.entrants) == 1 and not second_round
    cold = _parameter_bytes(uses) > _CACHED_SHARE * gpu_of(options).l2_bytes

    def settle(contest: _Contest, winner: int, seconds: float) -> None:
        chosen[contest.fusion] = contest.entrants[winner]
        options.context.record_time(contest.fusion, seconds)

    keys = {contest: _key(contest, device, cold) for contest in contests}
    for contest in contests:
        if stored := cache.read("tuning", keys[contest]):
            settle(contest, *json.loads(stored))
            del keys[contest]
    with compiling() as activity, activity.phase("tuning"):
        for contest, outcome in _checked_winners(list(keys), options, cold):
            cache.write("tuning", keys[contest], json.dumps(outcome).encode())
            settle(contest, *outcome)
        usable = _build(list(chosen.values()), options, checked=True)
        for fusion, code in chosen.items():
            if code not in usable or options.context.measured(fusion) is None:
                rivals = itertools.chain([code], candidates(fusion, options))
                if fit := fitting.best_fit(rivals, gpu_of(options)):
                    chosen[fusion] = fit
                else:
                    options.context.record_build_failure(fusion)
    return chosen


def _checked_winners(contests: list[_Contest], options: Options, cold: bool) -> Iterator[tuple[_Contest, _Winner]]:
    """Only a winner's machine code is checked. If it is refused, the others race again."""
    refused: set[FusionCode] = set()
    while contests:
        winners = {}
        for contest, winner in _winners(contests, refused, options, cold):
            winners[contest] = winner
            build.start_checks(_kernels([contest.entrants[winner.number]]), gpu_of(options).architecture)
        codes = {contest: contest.entrants[winner.number] for contest, winner in winners.items()}
        refused |= set(codes.values()) - _build(list(codes.values()), options, checked=True)
        yield from ((contest, winner) for contest, winner in winners.items() if codes[contest] not in refused)
        contests = [contest for contest, code in codes.items() if code in refused]


def _winners(
    contests: list[_Contest], refused: set[FusionCode], options: Options, cold: bool
) -> Iterator[tuple[_Contest, _Winner]]:
    """Each race begins once its own entrants are built."""

    def usable(codes: list[FusionCode]) -> set[FusionCode]:
        return _build(codes, options, checked=False) - refused

    # Fusions without rivals are many, so one run times them all. It is rough, but it shows which are slow.
    alone = {contest.fusion: contest.entrants[0] for contest in contests if contest.is_timed_roughly}
    built = usable(list(alone.values()))
    alone = {fusion: code for fusion, code in alone.items() if code in built}
    rough = time_each(alone, options, gpu_of(options).device or 0)
    with compiling() as activity:
        for done, contest in enumerate(sorted(contests, key=lambda contest: contest.last_turn)):
            activity.status = f"tuning kernels, {done} of {len(contests)}"
            if contest.fusion in rough:
                yield contest, _Winner(0, rough[contest.fusion])
            elif winner := _race(contest, usable(contest.entrants), options, cold):
                yield contest, winner


def _kernels(codes: Iterable[FusionCode]) -> list[TritonCode]:
    return [call.code for code in codes for call in code.calls if isinstance(call.code, TritonCode)]


def _started(code: FusionCode, options: Options) -> FusionCode:
    """Its kernels are built while the next ones are generated."""
    build.start(_kernels([code]), gpu_of(options).architecture)
    return code


def expected_seconds(fusion: Instruction, options: Options) -> float:
    """As measured, or else the roofline."""
    return options.context.measured(fusion) or cost.fusion_seconds(fusion, options)


def _may_be_slow(contest: _Contest, options: Options) -> bool:
    """Only a plain fusion has other forms."""
    if kinds.kind_of(contest.fusion) is not kinds.PLAIN:
        return False
    kernel = options.context.kernel(contest.fusion)
    return sum(points(node.axes) for node in kernel.nodes) >= _TOO_LITTLE_WORK or len(kernel.nodes) >= _LONG_KERNEL


def may_race(fusion: Instruction, options: Options) -> bool:
    """A race runs each entrant dozens of times, on random data, for which a loop might never end."""
    kernel = kinds.lowered(fusion, options)
    if not isinstance(kernel, LoopKernel):
        return True
    return kernel.is_counted and kernel.loop.axis.size * options.cost.trip_seconds(kernel, options.target) < _LONG_LOOP


def _parameter_bytes(uses: Mapping[Instruction, int]) -> int:
    return sum(
        count * operand.shape.nbytes
        for fusion, count in uses.items()
        for operand in fusion.operands
        if operand.opcode == "parameter"
    )


def _enter(contests: list[_Contest], options: Options, per_worker: int) -> list[_Contest]:
    """Adds candidates, in turns that favour the slowest fusions, until the mode's budget is spent."""
    # Timings vary, and another choice may sum in another order, so strict numerics rule out tuning.
    if options.mode == "fast-compile" or options.strict:
        return []
    contests = [contest for contest in contests if may_race(contest.fusion, options)]
    is_exhaustive, total = options.mode == "max-autotune", sum(contest.seconds for contest in contests)
    large = [contest for contest in contests if is_exhaustive or contest.seconds >= _SMALLEST_SHARE * total]
    offers = {c: [*matmul_candidates(c.fusion, options), *convolution_candidates(c.fusion, options)] for c in large}
    library_codes = list(itertools.chain.from_iterable(offers.values()))
    helpers = Trial.helpers([*(contest.entrants[0] for contest in contests), *library_codes])
    build.start([*helpers, *_kernels(library_codes)], gpu_of(options).architecture)
    if is_exhaustive:
        for contest in contests:
            contest.entrants += (_started(entrant, options) for entrant in contest.further)
    else:
        stakes = {c: c.seconds * _prospect(offers[c]) for c in large if not _builds_slowly(c.entrants[0])}
        turns = [(stake / rank**2, c) for c, stake in stakes.items() for rank in range(1, _MOST_CANDIDATES)]
        budget = per_worker * build.worker_count()
        for turn, (stake, contest) in enumerate(sorted(turns, key=lambda turn: -turn[0])):
            for entrant in itertools.islice(contest.further, int(budget > 0 and stake >= _SMALLEST_STAKE * total)):
                known = {call.code for earlier in contest.entrants for call in earlier.calls}
                budget -= sum(call.code not in known for call in entrant.calls)
                contest.entrants.append(_started(entrant, options))
                contest.last_turn = turn
    for contest in large:
        contest.entrants = list(dict.fromkeys([*contest.entrants, *offers[contest]]))
    return contests


def _prospect(offers: list[FusionCode]) -> float:
    """What our runners-up are likely to gain beside these calls of a library, as a share of their gain without."""
    if not offers:
        return 1
    # cuBLAS is slow on some layouts of TF32 operands.
    is_cublas_alone = all(isinstance(call.code, MatmulCode) and not call.code.tf32 for call in offers[0].calls)
    return _PROSPECT_BESIDE_CUBLAS_ALONE if is_cublas_alone else _PROSPECT_BESIDE_A_LIBRARY


def _builds_slowly(code: FusionCode) -> bool:
    sources = (kernel.source for kernel in _kernels([code]))
    return any(source.count("tl.load(") * source.count("\n") > _MOST_LOADS_BY_LINES for source in sources)


def _key(contest: _Contest, ordinal: int, cold: bool) -> str:
    device = get_device(ordinal)
    codes = (call.code for entrant in contest.entrants for call in entrant.calls)
    libraries = [vendor.path(code.library) for code in codes if isinstance(code, LibraryCode)]
    machine = f"{device.name} {device.driver_version} {libraries} {build.toolchain()}"
    return cache.key("winner and seconds", machine, repr(cold), repr(contest.entrants))


def _build(codes: list[FusionCode], options: Options, checked: bool) -> set[FusionCode]:
    """Those that compile and fit the device."""
    kernels = _kernels(codes)
    outcomes = build.try_build(kernels, gpu_of(options).architecture, checked=checked)
    unfit = {
        kernel
        for kernel, outcome in zip(kernels, outcomes)
        if isinstance(outcome, InternalError) or outcome.shared_bytes > options.target.local_bytes
    }
    return {code for code in codes if unfit.isdisjoint(call.code for call in code.calls)}


def _race(contest: _Contest, usable: set[FusionCode], options: Options, cold: bool) -> _Winner | None:
    """None if this device cannot tell now."""
    entrants = [entrant for entrant in contest.entrants if entrant in usable]
    if not entrants:
        return None
    try:
        outcomes = _outcomes(contest.fusion, entrants, options, cold)
        if len(entrants) > 2 and not any(outcome.agrees for outcome in outcomes[1:]):
            others = _outcomes(contest.fusion, entrants[1:], options, cold)
            if all(outcome.agrees for outcome in others):
                _log.info("the first candidate for %s disagrees with all others, and is dropped", contest.fusion.name)
                entrants, outcomes = entrants[1:], others
    except OutOfMemoryError:
        return None
    except InternalError as error:  # a library may turn out to have no algorithm for it
        ours = {entrant for entrant in entrants if all(isinstance(call.code, TritonCode) for call in entrant.calls)}
        if len(ours) == len(entrants):
            raise
        best_of_ours = _race(contest, ours, options, cold)  # which raises again if the fault was not a library's
        _log.info("the libraries are left out for %s: %s", contest.fusion.name, error)
        return best_of_ours
    for entrant, outcome in zip(entrants, outcomes):
        _log.debug("%s takes %.1f us as %s", contest.fusion.shape, 1e6 * outcome.seconds, _outline(entrant))
    winner, best = entrants[0], outcomes[0].seconds
    for entrant, outcome in zip(entrants[1:], outcomes[1:]):
        if not outcome.agrees:
            # Not a warning: a result that is all cancellation differs with the order of its sum.
            _log.info("a candidate for %s disagrees with the first, and is dropped", contest.fusion.name)
        elif outcome.seconds < _WINNING_MARGIN * best:
            winner, best = entrant, outcome.seconds
    return _Winner(contest.entrants.index(winner), best)


def _outcomes(fusion: Instruction, entrants: list[FusionCode], options: Options, cold: bool) -> list[Outcome]:
    device, limits = gpu_of(options).device or 0, index_limits(fusion, options)
    outcomes = Trial(fusion, entrants, cold, limits=limits).run(device)
    if any(outcome.has_nans and not outcome.agrees for outcome in outcomes):
        # Where a square root, say, is given negative numbers, rounding decides which results are NaN.
        return Trial(fusion, entrants, cold, signed=False, limits=limits).run(device)
    return outcomes


def _outline(candidate: FusionCode) -> str:
    def outline(code: Code) -> str:
        if not isinstance(code, TritonCode):
            return code.name
        tiles = "".join(f" {argument.tensor_map.block[-2:]}" for argument in code.arguments if argument.tensor_map)
        return f"{code.name} [{code.grid} CTAs, {code.num_warps} warps, {code.num_stages} stages{tiles}]"

    return " + ".join(outline(call.code) for call in candidate.calls)
