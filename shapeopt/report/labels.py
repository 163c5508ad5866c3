"""What a report calls nodes and types."""

from collections.abc import Iterable

from shapeopt.ir import dim
from shapeopt.ir.args import Type
from shapeopt.ir.printing import format_type
from shapeopt.ir.uop import Origin

_LONGEST_SIZE = 20


def node_names(origins: Iterable[Origin]) -> list[str]:
    return [origin.name or f"(unnamed {origin.op_type})" for origin in origins]


def type_name(type: Type) -> str:
    """A size whose formula is too long to read is given as its typical value, such as `~64`."""
    if type.dtype is None or type.shape is None:
        return format_type(type)
    sizes = (text if len(text := str(size)) <= _LONGEST_SIZE else f"~{dim.typical(size)}" for size in type.shape)
    return f"{type.dtype.name}[{', '.join(sizes)}]"
