"""What a target leaves out, or spells otherwise, for the sake of the places where the model goes next."""

import numpy as np
import onnx
import onnxruntime
import other_runtimes
import pytest
from helpers import Rewrite, rand, run
from passes.building import model, portable

TARGETS = ["cpu", "gpu", "portable"]
EVEN, UNEVEN = 1 + rand(64) / 32, np.exp(2 * rand(64))
GATE = "a = Add(g, $3.0); c = Clip(a, $0.0, $6.0); h = Div(c, $6.0); "


def attribute(done, op_type, name):
    (node,) = (node for node in done.model.graph.node if node.op_type == op_type)
    return next(a for a in node.attribute if a.name == name)


@pytest.mark.parametrize("runtime", other_runtimes.RUNTIMES)
def test_other_runtimes_tell_a_wrong_result_and_one_that_they_refuse(runtime):
    original, feed = model("float[2, 3] x", "y = Relu(x)"), {"x": rand(2, 3)}
    wrong, unknown = model("float[2, 3] x", "y = Abs(x)"), model("float[2, 3] x", "y = Relu(x)")
    unknown.graph.node[0].op_type = "Unheard"
    results = (original, wrong, unknown)
    found = [other_runtimes.faults(original, result, feed, run(original, feed), 1e-4) for result in results]
    assert [runtime in faults for faults in found] == [False, True, True]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("width", "ops"), [(8, ["Gemm"]), (64, ["MatMul", "Add"])])
def test_a_matmul_that_is_worth_quantizing_becomes_no_gemm(target, width, ops):
    weights = {"w": rand(64, width), "b": rand(width)}
    assert portable("float[N, 64] x", "m = MatMul(x, w); y = Add(m, b)", weights=weights, target=target).ops == ops


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("width", "product"), [(8, "Conv"), (64, "MatMul")])
def test_a_matmul_that_is_worth_quantizing_becomes_no_conv(target, width, product):
    body = "t = Transpose<perm = [0, 2, 3, 1]>(x); m = MatMul(t, w); y = Transpose<perm = [0, 3, 1, 2]>(m)"
    assert product in portable("float[1, 64, 9, 9] x", body, weights={"w": rand(64, width)}, target=target).ops


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("body", ["m = MatMul(x, w); y = Mul(m, s)", "m = Mul(x, s); y = MatMul(m, w)"])
@pytest.mark.parametrize(("scale", "stays"), [(EVEN, False), (np.float32(1000.5), False), (UNEVEN, True)])
def test_a_scale_that_widens_a_matrix_stays(target, body, scale, stays):
    done = portable("float[N, 64] x", body, weights={"w": rand(64, 64), "s": scale}, target=target)
    assert ("Mul" in done.ops, any("int8" in reason for reason in done.refusals.values())) == (stays, stays)


def test_a_scale_that_evens_out_a_matrix_goes_in():
    weights = {"w": rand(64, 64) / UNEVEN, "s": UNEVEN}
    assert portable("float[N, 64] x", "m = MatMul(x, w); y = Mul(m, s)", weights=weights).ops == ["MatMul"]


def test_a_scale_that_damps_an_outlier_of_the_inputs_stays():
    weights = {"w": rand(64, 64), "s": np.where(np.arange(64) == 5, 0.02, 1).astype(np.float32)}
    assert "Mul" in portable("float[N, 64] x", "m = Mul(x, s); y = MatMul(m, w)", weights=weights).ops


def test_filters_take_any_scale():
    weights = {"w": rand(64, 64, 1, 1), "s": UNEVEN.reshape(64, 1, 1)}
    assert portable("float[N, 64, 3, 3] x", "c = Conv(x, w); y = Mul(c, s)", weights=weights).ops == ["Conv"]


@pytest.mark.parametrize(("size", "products"), [(1, 1), (8, 2)])
def test_matrices_of_unlike_ranges_stay_apart(size, products):
    weights = {"a": rand(64, 64), "b": size * rand(64, 64, seed=1)}
    done = Rewrite(model("float[1, 64] x", "y = MatMul(x, a); y2 = MatMul(x, b)", **weights), target="gpu")
    assert done.ops.count("MatMul") == products


@pytest.mark.parametrize("target", ["gpu", "portable"])
@pytest.mark.parametrize(
    "body",
    [
        "a, b = Split<axis = 1, num_outputs = 2>(x); y = Max(a, b)",
        "a, b = Split<axis = 3, num_outputs = 2>(x); y = Max(a, b)",
        "r = Reshape(x, $[2, 4, 2, 3, 2, 3, 2]); y = ReduceMax<keepdims = 0>(r, $[2, 4, 6])",
    ],
    ids=["halves_of_channels", "halves_of_rows", "cubes"],
)
def test_no_pool_is_dilated_or_3d(target, body):
    assert "MaxPool" not in portable("float[2, 8, 6, 6] x", body, target=target).ops


@pytest.mark.parametrize("target", ["gpu", "portable"])
def test_a_pool_along_a_sequence_gets_a_height(target):
    body = "a = Slice(x, $[0], $[8], $[2], $[2]); b = Slice(x, $[1], $[8], $[2], $[2]); y = Max(a, b)"
    assert attribute(portable("float[N, 3, 8] x", body, target=target), "MaxPool", "kernel_shape").ints == [1, 2]


@pytest.mark.parametrize(("target", "ops"), [("portable", "Add Clip Mul Div"), ("cpu", "HardSigmoid Mul")])
def test_a_hard_swish_is_written_as_the_target_fuses_it(target, ops):
    assert portable("float[N, 4] g", GATE + "y = Mul(g, h)", 13, target=target).ops == ops.split()


def test_a_hard_swish_keeps_its_own_hard_sigmoid():
    body = "h = HardSigmoid<alpha = 0.16666667>(x); y = Mul(x, h)"
    assert portable("float[N, 4] x", body, 13).ops == ["HardSigmoid", "Mul"]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("gate", "body"),
    [
        ("float[1, 8, 1, 1] g", GATE + "y = Mul(x, h)"),
        ("float[1, 8] g", GATE + "r = Reshape(h, $[1, 8, 1, 1]); y = Mul(x, r)"),
        (
            "float[1, 8, 1, 1] g",
            "f = Flatten(g); h = HardSigmoid<alpha = 0.16666667>(f); r = Reshape(h, $[1, 8, 1, 1]); y = Mul(x, r)",
        ),
    ],
    ids=["spelled_out", "reshaped", "between_reshapes"],
)
def test_a_gate_never_comes_to_look_like_a_hard_swish(target, gate, body):
    nodes = portable(f"float[1, 8, 4, 4] x, {gate}", body, target=target).model.graph.node
    gates = {node.output[0] for node in nodes if node.op_type == "HardSigmoid"}
    assert not any(gates & {*node.input} for node in nodes if node.op_type == "Mul")


@pytest.mark.parametrize("target", TARGETS)
def test_a_channel_shuffle_is_no_gather_that_openvino_or_ncnn_trips_on(target):
    body = """r = Reshape(x, $[1, 2, 8, 6, 6]); t = Transpose<perm = [0, 2, 1, 3, 4]>(r);
        s = Reshape(t, $[1, 16, 6, 6]); d = Conv<group = 16>(s, depthwise); y = Conv(d, w)"""
    weights = {"depthwise": rand(16, 1, 3, 3), "w": rand(16, 16, 1, 1)}
    done = portable("float[1, 16, 6, 6] x", body, weights=weights, target=target)
    assert "Gather" not in done.ops if target == "portable" else attribute(done, "Gather", "axis").i == -3


@pytest.mark.parametrize(("masked", "guard"), [("-3.4e38", "ThresholdedRelu"), ("-inf", "IsNaN")])
def test_weights_that_may_be_nan_keep_their_guard(masked, guard):
    body = f"""s = MatMul(q, k); m = Where(mask, $0.0, ${masked}); a = Add(s, m); p = Softmax(a);
        n = IsNaN(p); y = Where(n, $0.0, p)"""
    feed = {"q": rand(2, 4), "k": rand(4, 3), "mask": np.array([[True, False, True], [False] * 3])}
    assert guard in Rewrite(model("float[2, 4] q, float[4, 3] k, bool[2, 3] mask", body), feeds=[feed]).ops


@pytest.mark.parametrize(("windows", "transposes"), [(16, 2), (2, 1)])
def test_many_small_keys_are_swapped_by_a_transpose_of_their_own(windows, transposes):
    body = "t = Transpose<perm = [0, 2, 3, 1]>(k); y = MatMul(q, t)"
    done = portable(f"float[{windows}, 2, 5, 4] q, float[{windows}, 5, 2, 4] k", body)
    assert done.ops.count("Transpose") == transposes


@pytest.mark.parametrize(("channels", "transposes"), [(32, 2), (2, 1)])
def test_two_fast_transposes_become_no_slow_one(channels, transposes):
    body = """t = Transpose<perm = [1, 2, 0]>(x); r = Reshape(t, $[4, 8, 4, 8, -1]);
        y = Transpose<perm = [1, 3, 0, 2, 4]>(r)"""
    assert portable(f"float[{channels}, 32, 32] x", body).ops.count("Transpose") == transposes


def test_a_least_size_needs_no_abs_in_old_opsets():
    body = "s = Slice(x, $[0], $[3]); n = Shape(s); y = ConstantOfShape(n)"
    done = portable("float[N] x", body, 11, sizes=[{"N": n} for n in (7, 3, 1, 0)])
    assert "Where" in done.ops and "Abs" not in done.ops


@pytest.mark.parametrize(("target", "is_named"), [("portable", False), ("gpu", True)])
def test_sizes_get_no_names_that_would_bring_a_slow_fusion(target, is_named):
    body = "i = Identity(x); m = MatMul(i, w); a = Add(m, x); y = LayerNormalization(a, s)"
    done = portable("float[B, T, 8] x", body, weights={"w": rand(8, 8), "s": rand(8)}, target=target)
    names = {size.dim_param for value in done.model.graph.value_info for size in value.type.tensor_type.shape.dim}
    assert names and any(name.endswith("T") for name in names) == is_named


def described(done):
    infos = done.model.graph.value_info
    return {value.name: [d.dim_param or d.dim_value for d in value.type.tensor_type.shape.dim] for value in infos}


def test_portable_names_sizes_so_that_tract_ignores_them():
    done = portable(
        "float[N, 6] x",
        "i = Identity(x); s = Sin(i); r = Reshape(s, $[0, 2, 3]); y = MatMul(r, w)",
        weights={"w": rand(3, 2)},
    )
    assert described(done) == {"s": ["unk__N", 6], "r": ["unk__N", 2, 3]}


@pytest.mark.parametrize(("first", "is_apart"), [("Sin(i)", True), ("Conv(i, w)", False)])
def test_portable_gives_webassembly_no_reason_to_activate_in_place(first, is_apart):
    body = f"i = Identity(x); a = {first}; r = Relu(a); y = Cos(r)"
    sizes = described(portable("float[N, 2, 3, 3] x", body, weights={"w": rand(2, 2, 1, 1)}))
    assert (sizes["a"] != sizes["r"]) == is_apart and sizes["r"][0] == "unk__N"


@pytest.mark.parametrize(("spread", "stays"), [(0.3, False), (3, True)])
def test_a_batch_norm_goes_in_unless_it_widens_a_matrix_by_far(spread, stays):
    scale = np.ones(64, np.float32)
    scale[np.abs(w := rand(64, 64)).max(0).argmax()] += 2 * spread
    body = "m = MatMul(x, w); y = BatchNormalization(m, s, b, b, v)"
    done = portable("float[N, 64] x", body, weights={"w": w, "s": scale, "b": rand(64), "v": np.ones_like(scale)})
    assert ("BatchNormalization" in done.ops) == stays


@pytest.mark.parametrize(("target", "has_shape"), [("portable", True), ("gpu", False)])
def test_a_group_norm_ends_in_a_whole_shape(target, has_shape):
    body = """r = Reshape(x, $[0, 2, -1]); n = InstanceNormalization(r, $[1.0, 1.0], $[0.0, 0.0]); s = Shape(x);
        g = Reshape(n, s); y = Identity(g)"""
    assert ("Shape" in portable("float[N, 8, 3, 3] x", body, target=target).ops) == has_shape


@pytest.mark.parametrize(("channels", "stays"), [(64, False), (176, True)])
def test_large_filters_do_not_grow(channels, stays):
    body = """r = Resize<mode = "nearest">(x, , $[1.0, 1.0, 2.0, 2.0]); y = Conv<pads = [1, 1, 1, 1]>(r, w)"""
    done = Rewrite(model(f"float[1, {channels}, 3, 3] x", body, w=rand(channels, channels, 3, 3)))
    assert ("Resize" in done.ops) == stays


def test_shape_inference_does_not_lead_a_portable_model_into_a_slower_norm(tmp_path):
    body = """s = Shape(x); h = Tanh(x); r = Reshape(h, s); m = MatMul(r, w); a = Add(m, x)
        y = LayerNormalization(a, g, g)"""
    original = model("float[N, T, 16] x", body, w=rand(16, 16), g=rand(16))
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "loaded.onnx"), 3
    inferred = onnx.shape_inference.infer_shapes(Rewrite(original, target="portable").model)  # as a quantizer does
    onnxruntime.InferenceSession(inferred.SerializeToString(), options)
    assert onnx.load(tmp_path / "loaded.onnx").graph.node[-1].op_type == "LayerNormalization"
