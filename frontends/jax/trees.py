"""Pytrees as JSON, for a process that may not have their classes.

A leaf is known by its path of names, so a dict can stand in for any class with the same field names.
"""

from collections import namedtuple
from collections.abc import Iterator, Sequence
from typing import Any

import jax

Path = tuple[str, ...]


def leaves_by_path(tree: Any) -> dict[Path, Any]:
    return {tuple(map(_name, keys)): leaf for keys, leaf in jax.tree.leaves_with_path(tree)}


def encode(tree: Any, arguments: Any) -> Any:
    """The structure of `tree`, whose leaves are their own numbers. A class is noted with an argument of its form."""
    if tree is None or isinstance(tree, int):
        return tree
    children = _children(tree)
    encoded: dict[str, Any] = {"type": type(tree).__name__, "items": [encode(x, arguments) for x in children.values()]}
    if type(tree) in (list, tuple):
        return encoded
    encoded["keys"] = (
        [key if type(key) in (int, str) else str(key) for key in sorted(tree)] if type(tree) is dict else list(children)
    )
    if type(tree) is not dict:
        form = _structure(tree)
        twins = (path for path, node in _nodes(arguments) if type(node) is type(tree) and _structure(node) == form)
        encoded |= {"like": next(twins, None), "leaves": jax.tree.leaves(tree), "named": hasattr(tree, "_fields")}
    return encoded


def decode(encoded: Any, leaves: Sequence[Any], arguments: Any) -> Any:
    """The tree. A class is taken from the argument that had its form; failing that, it becomes a plain container."""
    if encoded is None or isinstance(encoded, int):
        return None if encoded is None else leaves[encoded]
    if encoded.get("like") is not None:
        twin = dict(_nodes(arguments)).get(tuple(encoded["like"]))
        if type(twin).__name__ == encoded["type"]:
            return _structure(twin).unflatten([leaves[number] for number in encoded["leaves"]])
    items = [decode(item, leaves, arguments) for item in encoded["items"]]
    if "keys" not in encoded:
        return items if encoded["type"] == "list" else tuple(items)
    if encoded.get("named"):
        return namedtuple(encoded["type"], encoded["keys"], rename=True)(*items)
    return dict(zip(encoded["keys"], items))


def _structure(tree: Any) -> Any:
    """As `Any`, because mypy cannot resolve the type that JAX declares."""
    return jax.tree.structure(tree)


def _name(key: Any) -> str:
    return jax.tree_util.keystr((key,), simple=True)


def _children(node: Any) -> dict[str, Any]:
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    return {_name(keys[0]): child for keys, child in children if keys}


def _nodes(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    yield path, tree
    for name, child in _children(tree).items():
        yield from _nodes(child, (*path, name))
