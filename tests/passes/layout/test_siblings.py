from helpers import Rewrite, parse, rand

HEADS = """g (float[B, 64, {}] x) => (float[B, 2, 64, 16] q, float[B, 2, 16, 64] k, float[B, 2, 64, 16] v {})
    <int64[5] heads = {{0, 64, 3, 2, 16}}, int64 zero = {{0}}, int64 one = {{1}}, int64 two = {{2}}> {{
    {}  r = Reshape(all, heads)  t = Transpose<perm = [2, 0, 3, 1, 4]>(r)
    q = Gather(t, zero)  k0 = Gather(t, one)  k = Transpose<perm = [0, 1, 3, 2]>(k0)  v = Gather(t, two) }}"""
ROLL = """g (float[N, 8, 8, {0}] x) => (float[M, 4, 4, {0}] y)
    <int64[2] parts = {{3, 5}}, int64[6] grid = {{-1, 2, 4, 2, 4, {0}}}, int64[4] windows = {{-1, 4, 4, {0}}}> {{
    a, b = Split<axis = 1>(x, parts)  r = Concat<axis = 1>(b, a)
    c, d = Split<axis = 2>(r, parts)  s = Concat<axis = 2>(d, c)
    g = Reshape(s, grid)  t = Transpose<perm = [0, 1, 3, 2, 4, 5]>(g)  y = Reshape(t, windows) }}"""


def test_a_shared_transpose_goes_into_its_parts():
    done = Rewrite(HEADS.format(96, "", "all = Tanh(x)"), target="portable")
    assert done.ops == ["Tanh", "Reshape", "Split", "Transpose", "Transpose", "Transpose"]


def test_a_shared_transpose_that_is_an_output_stays():
    done = Rewrite(HEADS.format(96, ", float[3, B, 2, 64, 16] t", "all = Tanh(x)"), target="portable")
    assert "compose_shared_view" not in done.fired


def test_a_product_that_is_split_has_its_weights_split():
    text = HEADS.format(32, "", "m = MatMul(x, w)  all = Add(m, b)")
    done = Rewrite(parse(text, w=rand(32, 96), b=rand(96)), target="portable")
    assert done.ops.count("MatMul") == 3 and not {"Split", "Gather", "Slice"} & set(done.ops)


def test_a_product_that_is_also_read_whole_keeps_its_weights():
    text = HEADS.format(32, ", float[B, 64, 96] all", "all = MatMul(x, w)")
    assert Rewrite(parse(text, w=rand(32, 96))).ops.count("MatMul") == 1


def test_a_channel_shuffle_after_a_conv_goes_into_its_filters():
    text = """g (float[N, 4, 6, 6] x) => (float[N, 6, 6, 6] y)
        <int64[5] groups = {{0, 2, 3, 6, 6}}, int64[4] image = {{0, 6, 6, 6}}> {{
        c = Conv<group = {}>(x, w, b)  r = Reshape(c, groups)  t = Transpose<perm = [0, 2, 1, 3, 4]>(r)
        y = Reshape(t, image) }}"""
    assert Rewrite(parse(text.format(1), w=rand(6, 4, 1, 1), b=rand(6))).ops == ["Conv"]
    assert Rewrite(parse(text.format(2), w=rand(6, 2, 1, 1), b=rand(6))).ops == ["Conv", "Gather"]


def test_a_roll_and_a_window_partition_are_one_gather():
    done = Rewrite(ROLL.format(32), sizes=[{"N": 3}, {"N": 1}, {"N": 0}])
    assert done.ops == ["Reshape", "Gather", "Reshape"]


def test_short_blocks_are_not_gathered():
    assert "gather_once" not in Rewrite(ROLL.format(2)).fired
