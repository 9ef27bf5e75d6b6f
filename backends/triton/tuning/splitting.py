"""Splits fusions: those that ran far below their roofline, if that wins a race, and those that do not build."""

import logging
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import suppress

from hlo.backends.interface import Revision
from hlo.backends.triton import cost
from hlo.backends.triton.targets import gpu_of
from hlo.backends.triton.toolchain import build, fitting
from hlo.backends.triton.tuning.choose import Candidates, choose, expected_seconds
from hlo.ir import Instruction, Module
from hlo.kernel.ir import Refusal
from hlo.passes.fusion import kinds
from hlo.passes.fusion.fission import pieces, split_forms
from hlo.passes.options import Options
from hlo.passes.simplify.structure import kernel_key

_FAR = 2.0  # times the roofline
_SMALLEST_LOSS = 0.015  # of the program's time, below which a fusion is not worth another round of compiling
_SMALLEST_TOTAL_LOSS = 0.05
_PROMISING = 0.8  # of the measured time; a form whose roofline is longer is not built
_WINNING_MARGIN = 0.95  # a form stores more, so it must win clearly
_MOST_FORMS = 2
_PIECES_PER_WORKER = 3  # the default mode's budget

_log = logging.getLogger("hlo")


def revise(uses: Mapping[Instruction, int], candidates: Candidates, options: Options) -> Revision:
    """Needs the times that `choose` measured. The slow fusions also get another turn at their own candidates."""
    slow = [fusion for fusion in _slow(uses, options) if options.allows("split_fusion", fusion)]
    forms = _within_budget(slow, options)
    representatives: dict[Hashable, Instruction] = {}
    runs = Counter({fusion: uses[fusion] for fusion in slow})
    for fusion, its_forms in forms.items():
        for piece in (piece for form in its_forms for piece in pieces(form)):
            runs[representatives.setdefault(kernel_key(piece), piece)] += uses[fusion]
    codes = choose(runs, candidates, options, second_round=True) if runs else {}
    winners = dict(_forms_that_build(uses, candidates, options))
    for fusion, its_forms in forms.items():
        best = _WINNING_MARGIN * expected_seconds(fusion, options)
        for form in its_forms:
            times = [options.context.measured(piece) for piece in pieces(form)]
            seconds = sum(time or best for time in times)
            _log.debug(
                "%s takes %.1f us in %d pieces, against %.1f", fusion.name, 1e6 * seconds, len(times), 1e6 * best
            )
            if seconds < best:
                winners[fusion], best = form, seconds
    return Revision(winners, codes)


def _forms_that_build(
    fusions: Iterable[Instruction], candidates: Candidates, options: Options
) -> Iterator[tuple[Instruction, Module]]:
    """For the fusions that the toolchain failed on. Its faults mostly need a long kernel, and spare the pieces."""
    for fusion in fusions:
        if options.context.failed_to_build(fusion) and kinds.kind_of(fusion) is kinds.PLAIN:
            for form in split_forms(fusion, options):
                if all(fitting.best_fit(candidates(piece, options), gpu_of(options)) for piece in pieces(form)):
                    _log.info("no kernel for %s builds, so it is split into %d", fusion.name, len(pieces(form)))
                    yield fusion, form
                    break


def _slow(uses: Mapping[Instruction, int], options: Options) -> list[Instruction]:
    """The worst first."""
    total = sum(count * expected_seconds(fusion, options) for fusion, count in uses.items())
    losses = {}
    for fusion, count in uses.items():
        seconds = options.context.measured(fusion)
        if seconds and kinds.kind_of(fusion) is kinds.PLAIN:
            roofline = cost.least_seconds(fusion, options)
            if seconds > _FAR * roofline and count * (seconds - roofline) >= _SMALLEST_LOSS * total:
                losses[fusion] = count * (seconds - roofline)
    is_worthwhile = sum(losses.values()) >= _SMALLEST_TOTAL_LOSS * total
    return sorted(losses, key=losses.__getitem__, reverse=True) if is_worthwhile else []


def _within_budget(slow: list[Instruction], options: Options) -> dict[Instruction, list[Module]]:
    """Every fusion's first form comes before any second one."""
    promising = {fusion: _promising(fusion, options) for fusion in slow}
    forms: dict[Instruction, list[Module]] = {}
    built: set[Hashable] = set()
    for fusion in slow * _MOST_FORMS:
        if options.mode != "max-autotune" and len(built) >= _PIECES_PER_WORKER * build.worker_count():
            break
        if form := next(promising[fusion], None):
            forms.setdefault(fusion, []).append(form)
            built.update(map(kernel_key, pieces(form)))
    return forms


def _promising(fusion: Instruction, options: Options) -> Iterator[Module]:
    limit = _PROMISING * expected_seconds(fusion, options)
    for form in split_forms(fusion, options):
        with suppress(Refusal):
            if sum(cost.fusion_seconds(piece, options) for piece in pieces(form)) < limit:
                yield form
