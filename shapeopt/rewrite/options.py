"""What the user can choose about rewriting."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class RewriteOptions:
    target: str = "cpu"
    """`cpu`, `gpu` or `web` for onnxruntime; `portable` for other runtimes and converters."""
    skip: Sequence[str] = ()
    """Names of rules or stages that must not run."""
    exact: bool = False
    """Use only rules that keep the arithmetic and its order."""
    max_fold_size: int | None = None
    """The bytes by which folding may grow the file. By default, 1.5% of the weights."""
    deploy: bool = False
    """This is the last step: take, by estimate, each spelling that is faster on the target, though worse elsewhere."""
    tune_memory: int | None = None
    """The bytes by which `deploy` and `tune` may grow the loaded constants. By default, twice the weights."""
    contrib: bool = False
    """Allow onnxruntime's own operators where they are faster."""
    providers: Sequence[str] = ("cpu",)
    """Where the model will run. Where the GPUs' own operators differ, `contrib` writes the forms that these take."""
    input_shapes: Mapping[str, Sequence[int | str]] = field(default_factory=dict)
    """Fix or change the shapes of inputs. A name or -1 frees a size. A model's only input may be ""."""
    dynamic_batch: bool = False
    """Free a fixed batch."""
    test_shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """The shapes that inputs usually have, for costs and generated feeds. The model stays dynamic."""
    dims: Mapping[str, int] = field(default_factory=dict)
    """Fix every input axis that has one of these names."""
    trust_dim_names: bool = False
    """Take input axes with equal names to have equal sizes."""
    inputs: Sequence[str] = ()
    """Cut the model so that these tensors are inputs."""
    outputs: Sequence[str] = ()
    """Cut the model so that these tensors are its outputs."""
    keep_tensors: Sequence[str] = ()
    """Tensors that must survive under their names."""
    freeze_initializers: bool | None = None
    """Make constants of the inputs that have defaults. By default, only if an exporter has listed all the weights."""
    opset: int | None = None
    """Convert to this opset first, up or down."""
    max_rank: int | None = None
    """No rewrite makes a tensor of higher rank."""
    forbid_ops: Sequence[str] = ()
    """No rewrite introduces these operators."""
    split_ratio: int | None = None
    """The least number of inputs for each output at which a reduction is split. By default, the target's."""
    split_divisors: tuple[int, int] | None = None
    """The least and the greatest number of partial results."""
    split_max_intermediate: int | None = None
    """The most elements between the two stages."""
