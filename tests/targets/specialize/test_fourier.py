import numpy as np
import pytest
from helpers import Rewrite, parse, rand, run
from passes.building import model

from shapeopt.formats.profile import size_profile

KERNEL_ERROR = 3e-4  # of onnxruntime's own transforms


def stft(points, hop, after="y = Identity(s)", signal="float[N, T, 1] x", attrs="", **options):
    weights = {"w": np.hanning(points).astype(np.float32), "mel": abs(rand(points // 2 + 1, 8))}
    case = model(signal, f"s = STFT{attrs}(x, ${hop}, w, ${points}); {after}", 17, **weights)
    sizes = [{"N": 2, "T": points + 3 * hop + 1}, {"N": 1, "T": points}, {"N": 0, "T": points}]
    return Rewrite(case, sizes, **{"tolerance": KERNEL_ERROR} | options)


def test_an_stft_is_two_products_and_the_file_does_not_grow():
    done = stft(400, 160)
    assert done.ops.count("MatMul") == 2 and "STFT" not in done.ops
    assert done.model.ByteSize() < 12_000


def test_it_is_right_to_a_few_roundings():
    x = rand(1, 720, 1)
    frames = np.lib.stride_tricks.sliding_window_view(x[0, :, 0], 400)[::160]
    exact = np.fft.rfft(frames * np.hanning(400))
    (found,) = run(stft(400, 160).model, {"x": x}, True)
    assert abs(found[0] @ [1, 1j] - exact).max() < 2e-6 * abs(exact).max()


POWER = "q = Pow(s, $2.0); p = ReduceSum<keepdims = 0>(q, $[-1]);"


@pytest.mark.parametrize(
    "after",
    [
        POWER + "m = MatMul(p, mel); c = Max(m, $1e-10); y = Log(c)",
        POWER + "m = MatMul(p, mel); c = Add(m, $1e-6); l = Log(c); a = ReduceMean<axes = [1]>(l); y = Sub(l, a)",
        "y = ReduceL2<axes = [-1]>(s)",
    ],
)
def test_a_front_end_keeps_silence_silent(after):
    done = stft(400, 160, after, tolerance=2e-3)
    silence = {"x": np.zeros((1, 560, 1), np.float32)}
    assert "STFT" not in done.ops
    np.testing.assert_array_equal(run(done.model, silence), run(done.original, silence))


@pytest.mark.parametrize(
    "after",
    [
        "p = ReduceL2<axes = [-1]>(s); q = Add(p, $1e-12); y = Div(s, q)",
        "a = Gather<axis = 3>(s, $0); b = Gather<axis = 3>(s, $1); q = Div(b, a); y = Atan(q)",
        POWER + "c = Add(p, $1e-9); y = Pow(c, $-0.5)",
        POWER + "y = Pow(p, $0.15)",
        POWER + "m = MatMul(p, mel); c = Add(m, $1e-20); y = Log(c)",
        "p = ReduceL2<axes = [-1]>(s); c = Max(p, $1e-9); y = Log(c)",
    ],
)
def test_a_spectrum_whose_faint_bins_are_magnified_stays(after):
    assert "STFT" in stft(400, 160, after).ops


def test_a_spectrum_whose_signs_are_read_stays():
    assert "STFT" in stft(400, 160, "y = Less(s, $0.0)").ops


def test_an_infinity_stays_in_its_frames():
    done, x = stft(64, 32), rand(1, 320, 1)
    x[0, 100] = np.inf
    before, after = (np.isfinite(run(each, {"x": x})[0]).all((0, 2, 3)) for each in (done.original, done.model))
    assert list(before) == list(after) and "STFT" not in done.ops


@pytest.mark.parametrize("options", [{"exact": True}, {"target": "portable"}, {"signal": "float[1, 512, 1] x"}])
@pytest.mark.recent_runtime
def test_an_stft_stays_where_products_are_no_gain_or_not_allowed(options):
    assert stft(512, 128, **options).ops == ["STFT"]


def test_a_long_prime_length_stays():
    assert "no small factors" in stft(1009, 500).refusals["stft_as_matmuls"]


@pytest.mark.parametrize("seed", range(10))
def test_random_stfts(seed):
    rng = np.random.default_rng(seed)
    points, hop = rng.choice([16, 20, 63, 101, 128, 320, 1024]), rng.choice([1, 5, 64, 441])
    assert "STFT" not in stft(points, hop, attrs=f"<onesided = {seed % 2}>").ops


def test_a_signal_of_rank_2():
    case = parse("g (float[N, T] x) => (float[N, F, 51, 2] y) { y = STFT(x, hop, w) }", 17, hop=50, w=rand(100))
    assert "STFT" not in Rewrite(case, [{"N": 2, "T": 333}], tolerance=KERNEL_ERROR).ops
    assert size_profile(case.graph, {}) == {"x": (1, 16000)}


def test_an_stft_without_a_window():
    case = model("float[1, 999, 1] x", "y = STFT(x, $50, , $100)", 17)
    assert "STFT" not in Rewrite(case, tolerance=KERNEL_ERROR).ops


def dft(shape, call, opset=17):
    return Rewrite(model(f"float{shape} x", f"y = DFT{call}", opset), tolerance=KERNEL_ERROR)


def test_a_dft_is_two_products():
    assert dft("[N, 60, 1]", "<onesided = 1>(x)").ops.count("MatMul") == 2


@pytest.mark.parametrize("shape", ["[N, T, 1]", "[1, 8, 1]"])
def test_a_dft_of_a_free_or_tiny_signal_stays(shape):
    assert dft(shape, "(x)").ops == ["DFT"]


@pytest.mark.recent_runtime
@pytest.mark.parametrize(
    ("shape", "call"),
    [("[N, 60, 1]", "(x, $50)"), ("[N, 60, 2]", "<inverse = 1>(x, $64)"), ("[N, 50, 1]", "<onesided = 1>(x, $128)")],
)
def test_a_dft_may_cut_or_pad(shape, call):
    assert "DFT" not in dft(shape, call).ops


@pytest.mark.parametrize(("after", "stays"), [("y = Neg(d)", False), ("y = Less(d, $0.0)", True)])
def test_a_spectrum_may_be_multiplied_by_complex_numbers(after, stays):
    body = "s = DFT(x); a, b = Split<axis = 2>(s); p = Mul(a, w); q = Mul(b, w); d = Sub(p, q);"
    case = model("float[9, 60, 1] x", body + after, 17, w=rand(60, 1))
    assert ("DFT" in Rewrite(case, tolerance=KERNEL_ERROR).ops) == stays


@pytest.mark.parametrize("seed", range(16))
def test_random_dfts(seed):
    rng, inverse, onesided = np.random.default_rng(seed), seed % 2, seed // 2 % 2
    points, axis = int(rng.choice([6, 15, 64, 75, 200])), int(rng.integers(3))
    components = 1 + inverse if onesided else rng.integers(1, 3)
    shape = [*np.roll([str(points // 2 + 1 if inverse and onesided else points), "A", "B"], axis), str(components)]
    flags = f"inverse = {inverse}, onesided = {onesided}"
    call = f"<{flags}>(x, ${points}, ${axis - 4})" if seed > 7 else f"<{flags}, axis = {axis}>(x, ${points})"
    assert "DFT" not in dft(f"[{', '.join(shape)}]", call, 20 if seed > 7 else 17).ops


RULE = "fourier_filters_as_stft"


def fourier_filters(points, taps=None, direction=-1):
    taps = taps or points
    angles = 2 * np.pi * np.outer(np.arange(points // 2 + 1), np.arange(taps)) / points
    waves = np.cos(angles), direction * np.sin(angles)
    return [(wave * np.hamming(taps))[:, None].astype(np.float32) for wave in waves]


def convolved(real, imaginary, after="y = Concat<axis = 1>(a, b)", attrs="strides = [160]", **options):
    case = model("float[N, 1, T] x", f"a = Conv<{attrs}>(x, c); b = Conv<{attrs}>(x, s); {after}", c=real, s=imaginary)
    return Rewrite(case, [{"N": 2, "T": 999}, {"N": 1, "T": real.shape[2]}], **options)


def test_fourier_filters_leave_the_file():
    done = convolved(
        *fourier_filters(400), "p = Mul(a, a); q = Mul(b, b); r = Add(p, q); f = Add(r, $1e-3); y = Log(f)"
    )
    assert "Conv" not in done.ops and done.model.ByteSize() < 20_000


@pytest.mark.parametrize("seed", range(6))
def test_random_fourier_filters(seed):
    """In any order, with either sign, and shorter than their transform."""
    rng, (points, taps) = np.random.default_rng(seed), [(64, 64), (75, 75), (128, 100)][seed % 3]
    filters = rng.permutation(np.concatenate(fourier_filters(points, taps, (-1) ** seed)))
    attrs = f"strides = [{rng.choice([1, 25, 32, 200])}], pads = {rng.integers(0, 40, 2).tolist()}"
    done = convolved(*np.split(filters, 2), attrs=attrs, picks={RULE: "rewritten"}, stable=False)
    assert "Conv" not in done.ops


def test_filters_that_training_has_moved_stay():
    real, imaginary = fourier_filters(400)
    imaginary[77, 0, 200] += 1e-5
    assert RULE not in convolved(real, imaginary).fired


def test_filters_whose_phase_is_read_stay():
    done = convolved(*fourier_filters(400), "q = Div(b, a); y = Atan(q)", tolerance=1)
    assert RULE in done.refusals and "Conv" in done.ops
