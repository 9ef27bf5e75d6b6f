"""`--run`, `--compare`, `--bisect` and `--reduce`."""

import shlex
import tempfile

from hlo.backends.runtime.executable import Signature
from hlo.backends.support import require_supported
from hlo.errors import HloError
from hlo.frontends.opt import arrays
from hlo.frontends.opt.bisection import bisect
from hlo.frontends.opt.job import Job
from hlo.frontends.opt.reduction import reduce
from hlo.frontends.opt.trial import Trial
from hlo.frontends.random_inputs import random_inputs


def execute(job: Job) -> str | bytes:
    flags, parameters = job.flags, Signature.of(job.module).parameters
    require_supported(job.module, job.runs_on())
    inputs = arrays.load_inputs(flags.inputs, parameters) if flags.inputs else random_inputs(parameters, flags.seed)
    trial = Trial(job, inputs)
    if flags.bisect:
        return bisect(trial)
    return _reduce(trial) if flags.reduce else _run(trial)


def _run(trial: Trial) -> str | bytes:
    flags, results = trial.job.flags, trial.results()
    pair = f"{trial.backend} and {trial.reference}"
    if flags.compare and (mismatch := trial.mismatch(results)):
        raise HloError(f"{pair} disagree: {mismatch} ({_accuracy(trial)})")
    if str(flags.output).endswith(".npz"):
        return arrays.to_npz(results)
    shown = arrays.to_text(results, Signature.of(trial.job.module).results) if flags.run else ""
    return shown + (f"{pair} agree ({_accuracy(trial)})\n" if flags.compare else "")


def _accuracy(trial: Trial) -> str:
    text = f"tolerance {trial.tolerance:.2g}"
    if errors := trial.errors:
        text += f"; against wider floats, {trial.backend} is off by {errors.ours:.2g}"
        text += f" and {trial.reference} by {errors.theirs:.2g}"
    return text


def _reduce(trial: Trial) -> str:
    """The small module, under a comment that says how to see it fail."""
    job, (module, failure, inputs) = trial.job, reduce(trial)
    flags = [f"--backend={trial.backend}", f"--compare={trial.reference}", f"--tolerance={trial.tolerance:.3g}"]
    flags += [f"--numerics={job.flags.numerics}", f"--mode={job.flags.mode}", *job.passes_flag()]
    if inputs is None:
        flags.append(f"--seed={job.flags.seed}")
    else:
        with tempfile.NamedTemporaryFile(prefix="hlo-inputs-", suffix=".npz", delete=False) as file:
            file.write(arrays.to_npz(inputs))
        flags.append(f"--inputs={shlex.quote(file.name)}")
    return f"// RUN: hlo-opt %s {' '.join(flags)}\n// {' '.join(failure.message.split())}\n{job.print(module)}"
