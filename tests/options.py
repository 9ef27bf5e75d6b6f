"""Options for tests that run passes or generate code themselves."""

from hlo.backends.compile import options_for
from hlo.passes.options import Options


def for_h100(**settings):
    return options_for("triton-interpreter", Options(**settings))
