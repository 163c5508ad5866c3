"""Rules that a release had and this one lacks. Skipping one is no error, since it does not fire."""

REMOVED = {
    "accumulate_down_columns",
    "block_gated_residual_once",
    "drop_whole_scatter",
    "gather_rows_of_transpose",
    "grid_as_slice",
    "look_up_in_place",
    "pool_from_smaller_pool",
    "softplus_from_exp_and_log",
    "split_arg_max",
    "square_in_blocks",
    "subtract_in_blocks",
    "transpose_after_softmax",
    "weigh_bins_along_rows",
    "weigh_bins_before_dividing",
}
