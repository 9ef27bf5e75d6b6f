"""The stages of the pipeline, the order of their passes, and the table that names them."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from hlo.errors import ArgumentError, InternalError
from hlo.ir import Instruction, Module
from hlo.passes import boundaries, expand
from hlo.passes.attention.fuse import fuse_attention
from hlo.passes.expand.complex_copies import expand_complex_copies
from hlo.passes.expand.dot_operands import convert_dot_operands
from hlo.passes.expand.ragged_dots import fuse_ragged_dots
from hlo.passes.fusion.concatenations import split_concatenations
from hlo.passes.fusion.pack import pack
from hlo.passes.fusion.priority import fuse
from hlo.passes.fusion.windows import gather_stacked_windows
from hlo.passes.fusion.wrap import wrap
from hlo.passes.layout.assignment import assign_layouts
from hlo.passes.layout.results import bitcast_reshaped_results
from hlo.passes.loops import accumulation, batching, conditionals, motion, pruning, recomputation, stacks, trip_count
from hlo.passes.loops.distribution import distribute_loops
from hlo.passes.loops.flags import reuse_flags
from hlo.passes.loops.flattening import flatten_loop_state
from hlo.passes.loops.fusion import fuse_loops
from hlo.passes.loops.predication import predicate_updates
from hlo.passes.loops.rotation import rotate_loops
from hlo.passes.loops.unrolling import unroll_loops
from hlo.passes.manager import Observer, Pass, PassManager
from hlo.passes.memory.copy_insertion import insert_copies
from hlo.passes.memory.scheduling import schedule
from hlo.passes.options import Options
from hlo.passes.simplify import algebraic, calls, dead_code, layouts

# Each of these maps the name of a pass, which is XLA's where it has one, to the pass, in the order in which they run.
NORMALIZE: dict[str, Pass] = {
    "bitcast-decomposer": layouts.decompose_bitcasts,
    "defuser": calls.defuse,
    "call-inliner": calls.inline_calls,
    "flatten-call-graph": calls.flatten_call_graph,
    "layout-reset": layouts.reset_layouts,
    "while-loop-state-flattener": flatten_loop_state,
    "while-loop-flag-reuse": reuse_flags,
}
CLEAN_UP: dict[str, Pass] = {"algsimp": algebraic.simplify_algebra, "dce": dead_code.remove_dead_code}
LOOPS: dict[str, Pass] = {
    "while-loop-trip-count-annotator": trip_count.annotate_trip_counts,
    "simplify-conditional": conditionals.simplify_conditionals,
    "simplify-while-loops": pruning.simplify_loops,
    "while-loop-constant-sinking": motion.sink_constants,
    "while-loop-sparse-accumulation": accumulation.narrow_accumulations,
    "while-loop-invariant-code-motion": motion.hoist_invariants,
    "while-loop-stack-recomputation": recomputation.recompute_stacks,
    "while-loop-dot-batching": batching.batch_dots,
    "while-loop-distribution": distribute_loops,
}
EXPAND: dict[str, Pass] = {**expand.PASSES, "dot-operand-converter": convert_dot_operands}

# From here on a pass may come twice.
FUSE: list[tuple[str, Pass]] = [
    ("while-loop-fusion", fuse_loops),
    ("while-loop-unread-fills", stacks.mark_unread_fills),
    ("while-loop-rotation", rotate_loops),
    ("update-predication", predicate_updates),
    ("attention-fusion", fuse_attention),
    ("stacked-window-gatherer", gather_stacked_windows),
    ("concatenate-splitter", split_concatenations),
    ("ragged-dot-fusion", fuse_ragged_dots),
    ("result-reshape-bitcaster", bitcast_reshaped_results),
    ("priority-fusion", fuse),
]
SCHEDULE: list[tuple[str, Pass]] = [
    ("layout-assignment", assign_layouts),
    ("while-loop-double-buffering", unroll_loops),
    ("fusion-wrapper", wrap),
    ("horizontal-loop-fusion", pack),
    ("copy-insertion", insert_copies),
    ("complex-copy-expander", expand_complex_copies),
    ("fusion-wrapper", wrap),
    ("horizontal-loop-fusion", pack),
    ("hlo-memory-scheduler", schedule),
]
LOWER = [*FUSE, *SCHEDULE]

# The pipeline has no need of these, as `algsimp` does the work of all three.
_PARTS_OF_ALGSIMP: dict[str, Pass] = {
    "tuple-simplifier": algebraic.simplify_tuples,
    "constant_folding": algebraic.fold_constants,
    "cse": algebraic.merge_common_subexpressions,
}

PASSES: dict[str, Pass] = {**NORMALIZE, **_PARTS_OF_ALGSIMP, **CLEAN_UP, **LOOPS, **EXPAND, **dict(LOWER)}

_MAX_LOOP_ROUNDS = 8  # each round moves work out of one more level of nested loops


def run_passes(module: Module, names: Iterable[str], options: Options, observer: Observer | None = None) -> bool:
    """Run the named passes in order. An unknown name is refused before any of them runs."""
    return PassManager(module, options, observer).run([_named(name) for name in names])


def _named(spelling: str) -> tuple[str, Pass]:
    for name, run_pass in PASSES.items():
        if name.replace("_", "-") == spelling.replace("_", "-"):
            return name, run_pass
    raise ArgumentError(f"there is no pass {spelling!r}; the passes are {', '.join(PASSES)}")


def _simplify(manager: PassManager) -> None:
    manager.run(NORMALIZE)
    manager.run(CLEAN_UP)
    for _ in range(_MAX_LOOP_ROUNDS):
        if not manager.run(LOOPS):
            break
        manager.run(CLEAN_UP)


def _expand(manager: PassManager) -> None:
    if manager.run(EXPAND):
        _simplify(manager)


class Stage(NamedTuple):
    name: str
    run: Callable[[PassManager], object]
    ensures: str
    violations: Callable[[Module], Iterator[Instruction]]


STAGES = (
    Stage("simplify", _simplify, "no call or fusion is left", boundaries.calls_and_fusions),
    Stage("expand", _expand, "only core HLO is left", boundaries.unexpanded),
    Stage("fuse", lambda manager: manager.run(FUSE), "all that computes is in a fusion", boundaries.unfused),
    Stage("schedule", lambda manager: manager.run(SCHEDULE), "ops follow their operands", boundaries.out_of_order),
)


def run_stages(
    module: Module, options: Options, observer: Observer | None = None, *, first: str = "simplify", last: str
) -> None:
    """Run the stages from `first` to `last`, and check what each ensures."""
    manager, names = PassManager(module, options, observer), [stage.name for stage in STAGES]
    for stage in STAGES[names.index(first) : names.index(last) + 1]:
        stage.run(manager)
        if violation := next(stage.violations(module), None):
            raise InternalError(f"the stage {stage.name} ensures that {stage.ensures}, but left {violation.describe()}")


def simplify(module: Module, options: Options, observer: Observer | None = None) -> None:
    """Leave a module with no calls, fusions or inner layouts, in the canonical form that later stages match."""
    run_stages(module, options, observer, last="simplify")


def to_core(module: Module, options: Options, observer: Observer | None = None) -> None:
    """Simplify, and expand every op that kernels do not take directly."""
    run_stages(module, options, observer, last="expand")


def optimize(module: Module, options: Options, observer: Observer | None = None) -> None:
    """The whole pipeline: leave a fused, laid-out and scheduled module."""
    run_stages(module, options, observer, last="schedule")
