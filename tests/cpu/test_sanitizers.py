"""Generated kernels under AddressSanitizer and UBSan.

Each kernel runs alone on random bytes, with every argument in an allocation of exactly its size. That shows an
overrun that would land in a neighbour in the arena, and indices that no program would produce.
"""

import subprocess
from dataclasses import replace
from random import Random

import pytest

from hlo.backends.cpu import build
from hlo.backends.runtime import native
from hlo.backends.runtime.program import launches
from tests.cpu.programs import PROGRAMS, compiled, problem
from tests.properties.generator import generate, scope

SANITIZERS = ("-O0", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all")
HARNESS = """
#include <stdlib.h>
static void run(void *kernel, int64_t worker, int count, const size_t *sizes) {
  void *arguments[count];
  for (int number = 0; number < count; ++number) {
    unsigned char *bytes = arguments[number] = malloc(sizes[number]);
    for (size_t at = 0; at < sizes[number]; ++at) bytes[at] = at % 4 && at % 64 < 32 ? 0 : rand();
  }
  ((void (*)(void *const *, int64_t, int64_t *))kernel)(arguments, worker, &(int64_t){0});
  while (count) free(arguments[--count]);
}
"""


def launches_of(modules):
    """All but loops that random bytes might keep from ending."""
    found = (launch for module in modules for launch in launches(compiled(module, threads=3).program.steps))
    return {launch.code: launch.sizes for launch in found if "for (;;)" not in launch.code.source}


def complaints(sizes, folder):
    compiler = [*native.find_compiler("c"), *build.flags(), *SANITIZERS]
    support = [folder / f"support{number}.c" for number, _ in enumerate(build.support_sources(list(sizes)))]
    for path, source in zip(support, build.support_sources(list(sizes))):
        path.write_text(source)
        subprocess.run([*compiler, "-c", path], cwd=folder, check=True)
    errors = ""
    for batch in build.batches(list(sizes)):
        lists = (", ".join(map(str, sizes[code])) for code in batch)
        calls = "".join(
            f"run(kernel{number}, {code.grid - 1}, {len(sizes[code])}, (size_t[]){{{each}}});"
            for number, (code, each) in enumerate(zip(batch, lists))
        )
        (folder / "main.c").write_text(f"{build.translation_unit(batch)}{HARNESS}int main(void) {{ {calls} }}")
        subprocess.run(
            [*compiler, "main.c", *(path.with_suffix(".o") for path in support), "-lm"], cwd=folder, check=True
        )
        done = subprocess.run(
            [folder / "a.out"], capture_output=True, text=True, env={"ASAN_OPTIONS": "detect_leaks=0"}
        )
        errors += done.stderr or ("failed in silence" if done.returncode else "")
    return errors


@pytest.mark.parametrize(
    "seeds",
    [
        range(4),
        pytest.param(range(4, 24), marks=pytest.mark.slow),
        pytest.param(range(24, 224), marks=pytest.mark.long),
    ],
    ids=str,
)
def test_generated_modules_are_clean(seeds, tmp_path):
    sizes = launches_of(generate(Random(seed), scope.MEDIUM, None).module for seed in seeds)
    assert len(sizes) >= len(seeds)
    assert complaints(sizes, tmp_path) == ""


@pytest.mark.slow
def test_every_kind_of_schedule_is_clean(tmp_path):
    assert complaints(launches_of(problem(name)[0] for name in PROGRAMS), tmp_path) == ""


def test_an_overrun_of_one_element_is_caught(tmp_path):
    ((code, sizes),) = launches_of([problem("bias")[0]]).items()
    assert "heap-buffer-overflow" in complaints({code: (*sizes[:-1], sizes[-1] - 4)}, tmp_path)
    shifted = replace(code, source=code.source.replace("arguments[0];", "arguments[0] + (1 << (worker + 70));"))
    assert "shift exponent" in complaints({shifted: sizes}, tmp_path)
