"""What the feeds have shown of each output. Only one that a feed exercised is called verified."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator

from shapeopt.runtime.dataflow import operands
from shapeopt.runtime.runnable import Runnable
from shapeopt.runtime.session import Refused
from shapeopt.verification.comparing.compare import is_empty
from shapeopt.verification.comparing.exercised import excess, is_void, needs_finite_values
from shapeopt.verification.comparing.parts import Part
from shapeopt.verification.excuses.empties import has_empty
from shapeopt.verification.excuses.reference import Reference
from shapeopt.verification.original.baseline import Baseline


def unexercised(base: Baseline, reference: Reference, agreed: Collection[Part]) -> dict[str, str]:
    """By label, why nothing is known of an output. `agreed` has the parts that passed a test which could fail."""
    flow, unsure = base.runnable.flow, defaultdict(list)
    for index, (feed, result) in enumerate(zip(reference.feeds, reference.results(reference.home))):
        if isinstance(result, Refused) or (index and has_empty(feed)):  # unwritten memory may seem to hold any part
            continue
        for part in reference.parts.within(result):
            if part not in agreed and not is_empty(values := part.values(result)):
                unsure[part].append(values)
    reasons, void_inside = {}, set()
    for part, held in unsure.items():
        whole = part.label if part.number is None else f"a part of {part.label}"
        if not all(map(is_void, held)):
            reason = f"{whole} is lost in the original's own rounding noise on every feed"
        elif needs_finite_values(part, flow, reference.feeds[0]):
            reason = f"{whole} is NaN or infinite on every feed"
            void_inside.add(reference.runnable.watched[part.label])
        else:
            continue
        if part.label in base.outputs:
            reasons[part.label] = reason
    for label, name in base.runnable.watched.items() if void_inside else ():
        hides_them = name in base.blind and not void_inside.isdisjoint(flow.ancestors([name]))  # as an ArgMax does
        if label in base.outputs and hides_them:
            reasons.setdefault(label, f"{label} is made from values that are NaN or infinite on every feed")
    return reasons


def caveats(base: Baseline) -> Iterator[str]:
    """Outputs that were compared, but perhaps not on values like those that they have in use."""
    for label, name in base.runnable.watched.items():
        values = [trial.outputs.get(name) for trial in base.trials if not trial.delicate]
        held = [value for value in values if not is_empty(value)]
        if label not in base.outputs or name not in base.runnable.flow.varying or base.settings.input_data:
            continue
        if not held:
            yield f"{label} was empty on every feed; if it is not in use, give --input-data"
        elif least := min(map(excess, held)):
            yield f"{label} reached {least:.0e} or more on every feed; if it does not in use, give --input-data"


def recipe(runnable: Runnable, label: str) -> int:
    """A hash of the operators, constants and inputs that make a watched tensor, whatever the others are called."""
    flow = runnable.flow
    made: dict[str, Hashable] = {name: name for name in flow.ancestors([runnable.watched[label]])}
    for name in made.keys() & flow.initializers.keys():
        stored = flow.model.tensor(flow.initializers[name])
        made[name] = hash((stored.dtype, stored.shape, stored.array().tobytes()))
    for node in (node for node in flow.graph.node if not made.keys().isdisjoint(node.output)):
        attributes = tuple(attribute.SerializeToString() for attribute in node.attribute)
        work = hash((node.domain, node.op_type, attributes, tuple(map(made.get, (*node.input, *operands(node))))))
        made |= {name: (work, position) for position, name in enumerate(node.output) if name}
    return hash((made[runnable.watched[label]], *(each.SerializeToString() for each in flow.model.proto.functions)))
