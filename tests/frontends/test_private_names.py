"""Each name that we take from a module of JAX exists. CI runs this with the oldest and the newest release."""

import ast
import importlib
from pathlib import Path
from types import ModuleType

import hlo.frontends.jax as front_end


def test_every_name_exists():
    missing, checked = set(), 0
    for path in Path(front_end.__file__).parent.glob("*.py"):
        imported = vars(importlib.import_module(f"{front_end.__name__}.{path.stem}"))
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
                module = imported.get(node.value.id)
                if isinstance(module, ModuleType) and module.__name__.startswith("jax"):
                    checked += 1
                    if not hasattr(module, node.attr):
                        missing.add(f"{path.name}: {module.__name__}.{node.attr}")
    assert checked and not missing
