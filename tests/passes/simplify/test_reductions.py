from passes.cases import fires, stays, table

X, COLUMN = "float[N, 4, 6] x", "float[N, 1] x"
WIDE = "a = Expand(x, $[1, 4096]); "


def twice(inner, outer):
    return f"a = Reduce{inner}<keepdims = 0>(x, $[1]); y = Reduce{outer}<keepdims = 0>(a, $[1])"


test_reductions = table(
    fires("drop_unit_axes", COLUMN, "a = ReduceMean(x, $[1]); y = Abs(a)", "Abs"),
    stays("drop_unit_axes", COLUMN, "y = ReduceL2(x, $[1])"),
    fires("merge_choices", X, twice("Max", "Max"), "ReduceMax"),
    stays("merge_choices", X, twice("Max", "Min")),
    fires("merge_totals", X, twice("Mean", "Mean"), "ReduceMean"),
    fires("merge_totals", X, twice("Sum", "Sum"), "ReduceSum", sizes=[{"N": 0}, {"N": 2}]),
    stays("merge_totals", "float[2, N, M] x", twice("Sum", "Sum"), "more terms in a row"),
    stays("merge_totals", X, twice("SumSquare", "SumSquare")),
    stays("merge_totals", "int64[N, 4, 6] x", twice("Mean", "Mean")),
    stays("merge_totals", X, twice("Sum", "Sum"), exact=True),
    fires("reduce_before_broadcast", COLUMN, WIDE + "y = ReduceSum(a, $[1])", "Mul"),
    fires("reduce_before_broadcast", COLUMN, WIDE + "b = ReduceMax(a, $[1]); y = Abs(b)", "Abs"),
    stays("reduce_before_broadcast", COLUMN, WIDE + "y = ReduceL2(a, $[1])"),
    stays(
        "reduce_before_broadcast",
        "float[1, 3] x, float[M, 3] z",
        "s = Shape(z); a = Expand(x, s); y = ReduceMax(a, $[0])",
        sizes=[{"M": 0}, {"M": 2}],
    ),
    fires("sum_as_mean", X, "a = ReduceSum<keepdims = 0>(x, $[2]); y = Div(a, $6.0)", "ReduceMean"),
    stays("sum_as_mean", X, "a = ReduceSum(x, $[2]); y = Div(a, $5.0)"),
)
