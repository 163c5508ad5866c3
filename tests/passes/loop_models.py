"""One step function as a Loop, a Scan or an unrolled graph, in the spellings of the exporters."""

import numpy as np
from helpers import rand
from onnx import TensorProto, helper
from passes.building import Builder

FORMS = ("sequence", "scan_output", "counter", "scan", "unrolled")
FLOAT, INT32, INT64, BOOL = TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL


def looped(make, form, x, initial, step, widths, length=None, axis=0, goes_on=None):
    """The last states and the stacked elements. `step(make, slice, states)` gives the next states and an element.

    `widths` are the last sizes of the states and the element. `goes_on(make, states)` may end a Loop early.
    """
    if form == "unrolled":
        states, elements = initial, []
        for turn in range(length):
            states, element = step(make, make("Gather", x, np.int64(turn), axis=axis), states)
            elements.append(make("Unsqueeze", element, [0]))
        return states, make("Concat", *elements, axis=0)
    count = make("Gather", make("Shape", x), np.int64(axis))
    states = [f"{x}_state{index}" for index in range(len(initial))]
    bound, truth = make("Cast", count, to=FLOAT), make("Identity", True)
    start = {"sequence": [make("SequenceEmpty")], "counter": [make("Identity", np.int32(0))]}.get(form, [])
    first = make("Less", 0.0, bound) if form == "counter" else truth
    before, turn, extra = len(make.nodes), f"{x}_turn", f"{x}_extra"
    piece = turn if form == "scan" else make("Gather", x, extra if form == "counter" else turn, axis=axis)
    following, element = step(make, piece, states)
    rows = [_value(name, FLOAT, [None, width]) for name, width in zip(states, widths)]
    results = [_value(make("Identity", u), FLOAT, [None, n]) for u, n in zip((*following, element), widths)]
    condition = goes_on(make, following) if goes_on else make("Identity", f"{x}_on")
    if form == "sequence":
        rows.append(helper.make_tensor_sequence_value_info(extra, FLOAT, None))
        results[-1] = helper.make_tensor_sequence_value_info(make("SequenceInsert", extra, element), FLOAT, None)
    elif form == "counter":
        rows.append(_value(extra, INT32, []))
        results.insert(-1, _value(counted := make("Add", extra, np.int32(1)), INT32, []))
        condition = make("And", make("Less", make("Cast", counted, to=FLOAT), bound), condition)
    nodes, make.nodes[before:] = make.nodes[before:], []
    outputs = [f"{x}_result{index}" for index in range(len(results))]
    if form == "scan":
        body = helper.make_graph(nodes[:-1], "body", [*rows, _value(turn, FLOAT, None)], results)
        node = helper.make_node("Scan", [*initial, x], outputs, body=body, num_scan_inputs=1, scan_input_axes=[axis])
    else:
        inputs = [_value(turn, INT64, []), _value(f"{x}_on", BOOL, []), *rows]
        body = helper.make_graph(nodes, "body", inputs, [_value(condition, BOOL, []), *results])
        node = helper.make_node(
            "Loop", ["" if form == "counter" else count, first, *initial, *start], outputs, body=body
        )
    make.nodes.append(node)
    stack = make("ConcatFromSequence", outputs[-1], axis=0, new_axis=1) if form == "sequence" else outputs[-1]
    return outputs[: len(initial)], stack


def _value(name, element_type, shape):
    return helper.make_tensor_value_info(name, element_type, shape)


class LoopBuilder(Builder):
    """Its names stay unique when nodes move into a body."""

    made = 0

    def __call__(self, op_type, *operands, **attrs):
        super().__call__(op_type, *operands, **attrs)
        self.made += 1
        self.nodes[-1].output[0] = f"v{self.made}"
        return f"v{self.made}"

    def weight(self, *shape):
        """A constant that several turns can share."""
        return self._constant(rand(*shape, seed=len(self.weights)) / np.float32(np.sqrt(shape[0])))

    def zeros(self, x, axis, width):
        shape = self("Concat", self("Gather", self("Shape", x), [axis]), [width], axis=0)
        return self("ConstantOfShape", shape)

    def model(self, *outputs, ranks):
        model = super().model(*outputs)
        for value, rank in zip(model.graph.output, ranks):
            value.CopyFrom(_value(value.name, FLOAT, [None] * rank))
        return model
