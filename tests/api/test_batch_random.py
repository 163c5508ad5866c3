"""Random small graphs: a freed batch gives each sample what the original gives it."""

import math
import random

import numpy as np
import onnx
import pytest
from helpers import assert_agree, parse, rand, run

import shapeopt

BATCH = 7  # no other size is a multiple of it


class Chain:
    """Random operators on `x`. Those of a model that is made for any batch leave the samples apart."""

    def __init__(self, seed, batch):
        self.random, self.batch, self.lines, self.weights = random.Random(seed), batch, [], {}
        self.input = [batch, *self.random.choices([1, 1, 2, 3, 4], k=self.random.randint(1, 3))]
        self.shapes, self.last = {"x": self.input}, "x"
        steps = [self.transpose, self.reshape, self.unsqueeze, self.squeeze, self.reduce, self.along, self.join]
        steps += [self.cut, self.pick, self.matmul, self.combine, self.recur, self.repeat, self.loop]
        while len(self.shapes) < 7:
            self.random.choice(steps)(self.last, list(self.shapes[self.last]))

    def model(self):
        sizes = ", ".join(map(str, self.input)).replace(str(BATCH), "N")
        made = parse(f"g (float[{sizes}] x) => (y) {{ {' '.join(self.lines)} y = Sin({self.last}) }}", **self.weights)
        shape = [f"M{n}".replace(f"M{BATCH}", "N", n == BATCH) if n % BATCH == 0 else n for n in self.shapes[self.last]]
        made.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, shape))
        return made

    def add(self, text, shape):
        self.last = f"t{len(self.shapes)}"
        self.shapes[self.last] = shape
        self.lines.append(text.replace("@", self.last) if "@" in text else f"{self.last} = {text}")

    def constant(self, values):
        self.weights[name := f"k{len(self.weights)}"] = np.asarray(values)
        return name

    def axis(self, shape, size=None):
        return self.random.choice([a for a, n in enumerate(shape) if n % BATCH and size in (None, n)] or [None])

    def transpose(self, x, shape):
        perm = self.random.sample(range(len(shape)), len(shape))
        self.add(f"Transpose<perm = {perm}>({x})", [shape[axis] for axis in perm])

    def reshape(self, x, shape):
        axis = self.random.randrange(len(shape))
        if len(shape) > 1 and self.batch == 1 and self.random.random() < 0.5:
            shape[axis : axis + 2] = [math.prod(shape[axis : axis + 2])]
        elif shape[axis] == 4:
            shape[axis : axis + 1] = [2, 2]
        elif axis and BATCH not in shape[axis - 1 : axis + 1]:
            shape[axis - 1 : axis + 1] = [shape[axis - 1] * shape[axis]]
        else:
            shape.insert(axis, 1)
        self.add(f"Reshape({x}, {self.constant([n if n % BATCH else -1 for n in shape])})", shape)

    def unsqueeze(self, x, shape):
        shape.insert(axis := self.random.randint(0, len(shape)), 1)
        self.add(f"Unsqueeze({x}, {self.constant([axis])})", shape)

    def squeeze(self, x, shape):
        if (axis := self.axis(shape, 1)) is not None and len(shape) > 1:
            self.add(f"Squeeze({x}, {self.constant([axis])})", shape[:axis] + shape[axis + 1 :])

    def reduce(self, x, shape):
        if (axis := self.axis(shape)) is not None:
            keeps, kind = int(len(shape) == 1 or self.random.random() < 0.5), self.random.choice(["Mean", "Max", "L2"])
            shape[axis : axis + 1] = [1] * keeps
            self.add(f"Reduce{kind}<keepdims = {keeps}>({x}, {self.constant([axis])})", shape)

    def along(self, x, shape):
        if (axis := self.axis(shape)) is not None:
            self.add(self.random.choice([f"Softmax<axis = {axis}>({x})", f"CumSum({x}, {self.constant(axis)})"]), shape)

    def join(self, x, shape):
        if (axis := self.axis(shape)) is not None:
            shape[axis] *= 2
            other = self.random.choice([f"Cos({x})", "ConstantOfShape<value = float[1] {0.5}>(@s)"])
            self.add(f"@s = Shape({x})  @o = {other}  @ = Concat<axis = {axis}>({x}, @o)", shape)

    def cut(self, x, shape):
        if (axis := self.axis(shape)) is not None:
            shape[axis] = min(shape[axis], 2)
            self.add(f"Slice({x}, {self.constant([0])}, {self.constant([2])}, {self.constant([axis])})", shape)

    def pick(self, x, shape):
        if (axis := self.axis(shape)) is not None and len(shape) > 1:
            self.add(f"Gather<axis = {axis}>({x}, {self.constant(-1)})", shape[:axis] + shape[axis + 1 :])

    def matmul(self, x, shape):
        if shape[-1] % BATCH:
            width = self.random.randint(1, 3)
            self.add(f"MatMul({x}, {self.constant(rand(shape[-1], width))})", [*shape[:-1], width])

    def combine(self, x, shape):
        def fits(other):
            pairs = list(zip(reversed([1] * len(other) + shape), reversed([1] * len(shape) + other)))
            return all(a == b or (1 in (a, b) and BATCH not in (a, b)) for a, b in pairs)

        other = self.random.choice([name for name, other in self.shapes.items() if fits(other)])
        self.add(f"Mul({x}, {other})", list(np.broadcast_shapes(shape, self.shapes[other])))

    def recur(self, x, shape):
        if len(shape) == 3 and self.batch == shape[1]:
            gru = f"GRU<hidden_size = 2>({x}, {self.constant(rand(1, 6, shape[2]))}, {self.constant(rand(1, 6, 2))})"
            self.add(*self.random.choice([(gru, [shape[0], 1, shape[1], 2]), (f"@all, @ = {gru}", [1, shape[1], 2])]))

    def repeat(self, x, shape):
        if (axis := self.axis(shape)) is not None:
            repeats = [1 + (each == axis) for each in range(len(shape))]
            self.add(f"Tile({x}, {self.constant(repeats)})", [a * b for a, b in zip(shape, repeats)])

    def loop(self, x, shape):
        type = f"float[{', '.join('?' * len(shape))}]"
        body = f"""b (int64 @i, bool @c, {type} @h) => (bool @d, {type} @n) {{
            @d = Identity(@c)  @p = Add(@h, {x})  @n = Cos(@p) }}"""
        loop = f"Loop({self.constant(2)}, {self.constant(True)}, @z) <body = {body}>"
        self.add(f"@s = Shape({x})  @z = ConstantOfShape(@s)  @ = {loop}", shape)


@pytest.mark.parametrize("seed", range(60))
def test_any_model_is_refused_or_right(seed):
    chain = Chain(seed, 1)
    try:
        result = shapeopt.optimize(original := chain.model(), dynamic_batch=True, verify=False).model
    except shapeopt.BadInput as error:
        assert "samples" in str(error)
        return
    fed, given = (
        [bool(n.dim_param) for n in v.type.tensor_type.shape.dim] for v in (*result.graph.input, *result.graph.output)
    )
    samples = [rand(*chain.input, seed=seed) for seed in range(3)]
    expected = np.concatenate([run(original, {"x": x})[0] for x in samples], given.index(True))
    assert_agree([expected], run(result, {"x": np.concatenate(samples, fed.index(True))}))


@pytest.mark.parametrize("seed", range(60))
def test_a_batch_that_was_fixed_comes_back(seed):
    chain = Chain(seed, BATCH)
    original, feed = chain.model(), {"x": rand(*chain.input)}
    one = shapeopt.optimize(original, input_shapes={"x": (1, *chain.input[1:])}, verify=False).model
    assert_agree(run(original, feed), run(shapeopt.optimize(one, dynamic_batch=True, verify=False).model, feed))
