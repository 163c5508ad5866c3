"""Which details a report holds. They take time to build, so it holds none unless asked."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Request:
    show: Sequence[str] = ()
    """Any of `rewrites`, `why`, `kernels` and `uops`."""
    only_rules: Sequence[str] = ()
    """Show only the rules whose name or stage holds or matches one of these patterns."""
    only_nodes: Sequence[str] = ()
    """Show only what touches a node whose name holds or matches one of these patterns."""
    kernel_policy: str = "operator"
    """`operator` as onnxruntime runs kernels, or `fused` as a compiler would. Each `fuse_` setting implies it."""
    fuse_level: int | None = None
    fuse_buffers: int | None = None
    fuse_ratio: float | None = None
