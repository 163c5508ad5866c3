"""A kernel's statements as text."""

from __future__ import annotations

from collections.abc import Iterable

from shapeopt.ir.operators import operators
from shapeopt.ir.printing import format_settings
from shapeopt.schedule.kernel import (
    Accumulate,
    Apply,
    Call,
    Guard,
    Kernel,
    Let,
    Load,
    Lookup,
    Number,
    Select,
    Statement,
    Store,
)


def format_code(kernel: Kernel) -> list[str]:
    """Loads and numbers are written where they are used; each other value gets a line."""
    names: dict[Statement | None, str] = {None: "_"}
    lines: list[str] = []
    values = 0
    for statement in kernel.statements:
        match statement:
            case Number(value):
                names[statement] = str(value)
            case Load(param, address):
                names[statement] = f"p{param}[{address}]"
            case Let(variable, value):
                lines.append(f"{variable} = {value}")
            case Lookup(variable, position, size):
                lines.append(f"{variable} = {names[position]} mod {size}")
            case Store(address, value):
                lines.append(f"p0[{address}] = {names[value]}")
            case Call(operands):
                results = ", ".join(f"p{param}" for param in range(len(kernel.writes))) or "_"
                inputs = ", ".join("_" if param is None else f"p{param}" for param in operands)
                lines.append(f"{results} = {operators(kernel.root)[0]}({inputs})")
            case _:
                names[statement] = f"v{values}"
                lines.append(f"v{values} = {_computation(statement, names)}")
                values += 1
    return lines


def _computation(statement: Statement, names: dict[Statement | None, str]) -> str:
    match statement:
        case Apply(operator, operands, attrs):
            return f"{operator}({', '.join([*(names[operand] for operand in operands), *format_settings(attrs)])})"
        case Select(guards, inside, outside):
            return f"{names[inside]} if {_conditions(guards) or 'true'} else {names[outside]}"
        case Accumulate(kind, operand, ranges, guards):
            loops = f" for {', '.join(str(r.variable) for r in ranges)}" * bool(ranges)
            return f"Reduce{kind}({names[operand]}{loops}{f' if {_conditions(guards)}' * bool(guards)})"
    raise AssertionError(statement)


def _conditions(guards: Iterable[Guard]) -> str:
    return " and ".join(f"0 <= {index} < {size}" for index, size in guards)
