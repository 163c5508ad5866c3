"""Ways to change an example a little, so that a rule meets what its author may have forgotten.

A variation edits the example that it is given. It need not leave a valid model: those that are not are passed over.
"""

import copy
import itertools
import random
import re

import numpy as np
import onnx
from checker.example import Input, Node, vocabulary
from checker.feeds import usual_sizes

MAGNITUDES = ["1e-9", "1e-6", "1e-3", "30.0", "1e3", "1e6", "1e9"]
FACTORS = ["-1.0", "0.0", "0.5", "2.0", "8.0", "1.001", "0.99"]
SHIFTS = ["1.0", "-1.0", "0.001"]
TYPES = ["float16", "float32", "float64", "int8", "uint8", "int32", "int64"]
CAST_TYPES = ["BOOL", "UINT8", "INT8", "INT32", "INT64", "FLOAT16", "FLOAT", "DOUBLE"]
OPSETS = [9, 11, 12, 13, 14, 17, 18, 19, 20, 21, 23]
OPTIONS = [
    {"target": "portable", "contrib": False},
    {"target": "web", "contrib": False},
    {"target": "gpu"},
    {"target": "gpu", "contrib": True},
    {"target": "cpu", "contrib": True},
    {"exact": True},
    {"max_fold_size": 1 << 20},
]
RELATIVES = [
    "Add Sub Mul Div Max Min",
    "Abs Ceil Exp Floor Neg Relu Sigmoid Sqrt Tanh Erf Gelu Sin",
    "Equal Greater GreaterOrEqual Less LessOrEqual",
    "ReduceMax ReduceMean ReduceMin ReduceSum ReduceL2",
    "AveragePool MaxPool",
    "GlobalAveragePool GlobalMaxPool",
    "Softmax LogSoftmax",
    "ArgMax ArgMin",
    "Elu Selu Celu",
]
FLAGS = """allowzero antialias ceil_mode count_include_pad exclude_outside exclusive inverse keepdims
    batch_dims largest noop_with_empty_axes onesided reverse select_last_index transA transB"""
SCAN_SETTINGS = ["scan_input_axes", "scan_input_directions", "scan_output_axes", "scan_output_directions"]
CHOICES = {
    **dict.fromkeys(["alpha", "beta", "bias", "gamma"], ("-0.5", "0.25", "1.5")),
    **dict.fromkeys(FLAGS.split(), ("0", "1")),
    **dict.fromkeys(["axis", "start", "end"], ("-2", "-1", "0", "1", "2")),
    **dict.fromkeys(SCAN_SETTINGS, ("[1]",)),
    "approximate": ["'tanh'"],
    "auto_pad": ["'SAME_UPPER'", "'SAME_LOWER'"],
    "coordinate_transformation_mode": ["'align_corners'", "'asymmetric'", "'half_pixel'", "'pytorch_half_pixel'"],
    "cubic_coeff_a": ["-0.5"],
    "epsilon": ["1e-12", "0.1"],
    "mode": ["'nearest'", "'linear'", "'cubic'", "'edge'", "'reflect'"],
    "nearest_mode": ["'ceil'", "'floor'", "'round_prefer_ceil'"],
    "reduction": ["'add'", "'mul'", "'max'"],
    "size": ["1", "3"],
    "to": CAST_TYPES,
}
FOR_EACH_WINDOW_AXIS = {"dilations": (1, 2), "strides": (1, 2, 3), "pads": (0, 1, 2), "output_padding": (0, 1)}


@np.errstate(all="ignore")
def _constants(example, kind):
    """The node, position and value of each constant operand of this numpy kind."""
    names, words = {*example.values}, vocabulary()
    places = ((node, i) for node in example.nodes for i, x in enumerate(node.operands) if x not in names)
    values = ((node, i, np.asarray(eval(node.operands[i], words))) for node, i in places)
    return [(node, i, value) for node, i, value in values if value.dtype == kind]


def _change_a_constant(example, rng, how):
    """Mostly a plain number, which is what a rule's conditions are about."""
    constants = _constants(example, np.float64)
    ((node, i, _),) = rng.choices(constants, [1 if value.ndim else 4 for *_, value in constants])
    node.operands[i] = f"array({node.operands[i]}) {how}"


def _fresh(example, stem):
    return next(name for n in itertools.count(2) if (name := f"{stem}{n}") not in example.values)


def _insert(example, value, steps):
    """All that read `value` read the result of `steps` instead. In them `_` stands for the step before."""
    position = next((i + 1 for i, node in enumerate(example.nodes) if value in node.outputs), 0)
    readers, last = example.nodes[position:], value
    if value in example.outputs:
        outputs = example.nodes[position - 1].outputs
        outputs[outputs.index(value)] = last = _fresh(example, "v")
    for n, (op, operands, *attributes) in enumerate(steps):
        is_output = value.startswith("y") and n == len(steps) - 1
        name = value if is_output else _fresh(example, "v")
        operands = [last if x == "_" else x for x in operands.split()]
        example.nodes.insert(position + n, Node([name], op, operands, dict(attributes)))
        last = name
    for node in readers:
        node.operands = [last if x == value else x for x in node.operands]


def extreme_constant(example, rng):
    _change_a_constant(example, rng, f"* {rng.choice(MAGNITUDES)}")


def nearby_constant(example, rng):
    _change_a_constant(example, rng, f"* {rng.choice(FACTORS)}")


def shifted_constant(example, rng):
    """No factor would change a zero."""
    _change_a_constant(example, rng, f"+ {rng.choice(SHIFTS)}")


def wider_constant(example, rng):
    """It gets more axes, or varies along another."""
    sizes = [size for each in example.inputs for size in each.shape if isinstance(size, int)]
    shape = ", ".join([str(rng.choice([1, *sizes])), *"1" * rng.randrange(4)])
    _change_a_constant(example, rng, rng.choice([f"* positive({shape})", f"* ones([{shape}])"]))


def other_integer(example, rng):
    """One axis, index, width or size."""
    node, i, value = rng.choice([each for each in _constants(example, np.int64) if 0 < each[2].size <= 10])
    old = value.flat[place := rng.randrange(value.size)]
    value.flat[place] = rng.choice([old + 1, old - 1, -old - 1, 0])
    node.operands[i] = str(value.tolist())


def other_scale(example, rng):
    node = rng.choice([node for node in example.nodes if node.op == "Resize" and "float32" in node.operands[2]])
    scales = eval(node.operands[2], vocabulary()).tolist()
    scales[rng.randrange(2, len(scales))] = rng.choice([0.5, 1, 1.5, 3])
    node.operands[2] = f"float32({scales})"


def other_attribute(example, rng):
    known = {*CHOICES, *FOR_EACH_WINDOW_AXIS, "perm"}
    places = [(n, name) for n in example.nodes for name in sorted(known & {*onnx.defs.get_schema(n.op).attributes})]
    node, name = rng.choice(places)
    rank = len(example.inputs[0].shape)
    if name in CHOICES:
        node.attributes[name] = rng.choice(CHOICES[name])
    elif name == "perm":
        axes = eval(node.attributes.get(name, f"[*range({rank})]"))
        node.attributes[name] = str(rng.sample(axes, len(axes)))
    else:
        count = (rank - 2) * (2 if name == "pads" else 1)
        node.attributes[name] = str(rng.choices(FOR_EACH_WINDOW_AXIS[name], k=max(count, 1)))
    if name in ("pads", "auto_pad"):
        node.attributes.pop("pads" if name == "auto_pad" else "auto_pad", None)


def other_word(example, rng):
    """In a body or an equation: a related operator, another name or label, or a number that is off by one."""
    node, name = rng.choice([(n, name) for n in example.nodes for name in ("body", "equation") if name in n.attributes])
    text = node.attributes[name]
    words = re.compile(r"\w" if name == "equation" else r"\b([A-Z]\w+|[a-z]|\d+)\b(?! =)")
    word = rng.choice([*words.finditer(text, text.rfind("{") + 1)])
    if word[0].isdigit():
        others = [str(int(word[0]) + step) for step in (-1, 1)]
    else:
        families = [*map(str.split, RELATIVES), re.findall(r"[a-z]" if name == "equation" else r"\b[a-z]\b", text)]
        others = [other for family in families if word[0] in family for other in family]
    node.attributes[name] = text[: word.start()] + rng.choice(others) + text[word.end() :]


def other_operator(example, rng):
    families = map(str.split, RELATIVES)
    node, family = rng.choice([(node, family) for family in families for node in example.nodes if node.op in family])
    node.op = rng.choice([op for op in family if op != node.op])


def other_operand(example, rng):
    """Two operands change places, or one is another value."""
    position, node = rng.choice([each for each in enumerate(example.nodes) if len(each[1].operands) > 1])
    earlier = [each.name for each in example.inputs] + [name for n in example.nodes[:position] for name in n.outputs]
    if rng.random() < 0.5:
        node.operands[-2:] = node.operands[:-3:-1]
    else:
        node.operands[rng.choice([i for i, x in enumerate(node.operands) if x in earlier])] = rng.choice(earlier)


def other_input(example, rng):
    """One of the readers of an input gets another input like it."""
    fixed_sizes(example, rng)  # otherwise its sizes are its own, and no rule would drop it
    readers = {each.name: [node for node in example.nodes if each.name in node.operands] for each in example.inputs}
    given = rng.choice([each for each in example.inputs if len(readers[each.name]) > 1])
    example.inputs.append(twin := Input(_fresh(example, given.name), given.type, [*given.shape]))
    operands = rng.choice(readers[given.name]).operands
    operands[operands.index(given.name)] = twin.name


def exact_floats(example, rng):
    """Then the inputs hold NaN and infinities too."""
    example.T, example.options["exact"] = "float32", True


def other_type(example, rng):
    example.T = rng.choice(TYPES)


def other_opset(example, rng):
    example.opset = rng.choice(OPSETS)


def other_size(example, rng):
    """Of one axis of one input. A dynamic one gets a name of its own, so that it may differ from all others."""
    shape = rng.choice([each.shape for each in example.inputs if each.shape])
    old = shape[axis := rng.randrange(len(shape))]
    shape[axis] = rng.choice([0, 1, old | 1 if isinstance(old, int) else 3, f"V{axis}_{old}", f"V{axis}_{old}"])


def fixed_sizes(example, rng):
    """Sizes of one name are not known to be equal, so a rule can prove more of numbers."""
    usual = usual_sizes(example)
    for each in example.inputs:
        each.shape = [usual.get(size, size) for size in each.shape]


def other_size_throughout(example, rng):
    """A size changes in the inputs, the weights and the shapes alike."""
    old = rng.choice([size for each in example.inputs for size in each.shape if isinstance(size, int) and size > 1])
    new = rng.choice([1, old + 1, old - 1, 2 * old])
    for each in example.inputs:
        each.shape = [new if size == old else size for size in each.shape]
    for node in example.nodes:
        node.operands = [re.sub(rf"(?<![\w.-]){old}(?![\w.])", str(new), x) for x in node.operands]


def second_reader(example, rng):
    value = rng.choice([name for name in example.values[len(example.inputs) :] if name not in example.outputs])
    example.nodes.append(Node([_fresh(example, "y")], rng.choice(["Identity", "Neg"]), [value]))


def in_front(example, rng):
    """A mask, a Cast or an infinity."""
    given = rng.choice([each for each in example.inputs if each.type == "T"])
    mask = _fresh(example, "mask")
    steps = rng.choice(
        [
            *([("Where", f"{mask} _ {fill}")] for fill in ("-inf", "inf", "-1e9", "0.0")),
            *([("Cast", "_", ("to", to)), ("Cast", "_", ("to", "T"))] for to in ("BOOL", "INT32", "FLOAT16")),
            [("Where", f"{mask} _ -inf"), ("Softmax", "_")],
            [("Relu", "_"), ("Log", "_")],
            [("Abs", "_"), ("Div", "1.0 _")],
            [("Mul", "_ 1e9"), ("Exp", "_")],
        ]
    )
    if steps[0][0] == "Where":
        example.inputs.append(Input(mask, "bool", [*given.shape]))
    _insert(example, given.name, steps)


def behind(example, rng):
    """An operator that magnifies a small difference."""
    steps = [[("Log", "_")], [("Abs", "_"), ("Log", "_")], [("Div", "1.0 _")], [("Sqrt", "_")]]
    _insert(example, rng.choice(example.outputs), rng.choice(steps))


def in_between(example, rng):
    """One more operator, which a rule may look through."""
    value = rng.choice([name for name in example.values if name not in example.outputs])
    _insert(example, value, [rng.choice([("Neg", "_"), ("Abs", "_"), ("Add", "_ _"), ("Transpose", "_")])])


def other_options(example, rng):
    example.options |= rng.choice(OPTIONS)


def other_pick(example, rng):
    example.tuned = rng.randint(1, 4)


VARIATIONS = [
    other_attribute,
    nearby_constant,
    other_type,
    other_integer,
    in_front,
    other_size,
    behind,
    wider_constant,
    other_operator,
    extreme_constant,
    other_operand,
    other_word,
    other_scale,
    other_opset,
    second_reader,
    other_size_throughout,
    shifted_constant,
    other_input,
    fixed_sizes,
    exact_floats,
    in_between,
    other_options,
    other_pick,
]


def variants(example, seed, most_at_once):
    """The example's variants and their models, without end.

    The variations take turns. Each comes alone at first, since a second one may keep the rule from matching at all.
    """
    rng, seen = random.Random(f"{example} {seed}"), {str(example)}
    usable = [each for each in VARIATIONS if not (example.tolerance and each in (in_front, behind))]
    for turn, variation in enumerate(itertools.cycle(usable)):
        most_others = 0 if turn < len(usable) else most_at_once - 1
        for _ in range(4):  # tries at a valid model
            variant = copy.deepcopy(example)
            try:
                for step in [variation, *rng.sample(usable, rng.randint(0, most_others))]:
                    step(variant, rng)
            except (IndexError, ValueError):  # it has nothing of the kind, or a constant's factors do not broadcast
                continue
            if str(variant) not in seen and (model := variant.valid_model()):
                seen.add(str(variant))
                yield variant, model
                break
