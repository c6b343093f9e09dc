"""The variables, attributes and tensordict entries that the failing expression of a traceback entry reads."""

from __future__ import annotations

import ast
import functools
import itertools
import linecache
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import Any


def operands(entry: TracebackType) -> list[tuple[str, Any]]:
    """Each with its source text. They are looked up again, and nothing is called but ``get``."""
    frame = entry.tb_frame
    tree = _parsed("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
    expressions = _at_position(tree, entry) or _on_line(tree, entry.tb_lineno)
    return [operand for expression in expressions for operand in _lookups(expression, frame)]


@functools.lru_cache(maxsize=32)
def _parsed(source: str) -> ast.AST:
    try:
        return ast.parse(source)
    except SyntaxError:  # the file has been edited since
        return ast.parse("")


def _at_position(tree: ast.AST, entry: TracebackType) -> list[ast.AST]:
    """From Python 3.11 on, an instruction knows its columns."""
    positions: Any = getattr(entry.tb_frame.f_code, "co_positions", tuple)()
    position = next(itertools.islice(positions, entry.tb_lasti // 2, None), None)
    kinds = ast.BinOp | ast.Call | ast.Compare | ast.AugAssign
    for node in ast.walk(tree):
        if isinstance(node, kinds) and position == (node.lineno, node.end_lineno, node.col_offset, node.end_col_offset):
            return [node]
    return []


def _on_line(tree: ast.AST, line: int) -> list[ast.AST]:
    """The expressions of the innermost statement that covers the line."""
    covering = [n for n in ast.walk(tree) if isinstance(n, ast.stmt) and n.lineno <= line <= (n.end_lineno or 0)]
    parts = ast.iter_child_nodes(covering[-1]) if covering else ()
    assigns_names = ast.Name | ast.Tuple
    return [
        part
        for part in parts
        if not isinstance(part, ast.stmt) and not (isinstance(part, assigns_names) and type(part.ctx) is ast.Store)
    ]


def _lookups(node: ast.AST, frame: FrameType) -> Iterator[tuple[str, Any]]:
    if isinstance(node, ast.Name | ast.Attribute | ast.Subscript | ast.Call):
        try:
            value = _look_up(node, frame)
        except Exception:
            pass
        else:
            is_method = isinstance(node, ast.Attribute) and getattr(value, "__self__", None) is not None
            if not is_method:
                yield ast.unparse(node).replace("'", '"'), value
                return
    for child in ast.iter_child_nodes(node):
        yield from _lookups(child, frame)


def _look_up(node: ast.AST, frame: FrameType) -> Any:
    match node:
        case ast.Constant(value=value):
            return value
        case ast.Tuple(elts=items):
            return tuple(_look_up(item, frame) for item in items)
        case ast.Name(id=name):
            return frame.f_locals[name] if name in frame.f_locals else frame.f_globals[name]
        case ast.Attribute(value=owner, attr=name):
            return getattr(_look_up(owner, frame), name)
        case (
            ast.Subscript(value=owner, slice=key)
            | ast.Call(func=ast.Attribute(value=owner, attr="get"), args=[key, *_])
        ):
            container, index = _look_up(owner, frame), _look_up(key, frame)
            is_key = all(isinstance(part, str) for part in (index if isinstance(index, tuple) else (index,)))
            if is_key or isinstance(container, list | tuple):
                return container[index]
    raise LookupError("computing this could have effects")
