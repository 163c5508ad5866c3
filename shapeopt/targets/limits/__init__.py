"""The one table of what does harm where a model goes next. Each target's promise covers some groups of its rows."""

from functools import partial

from shapeopt.ir.generate import PORTABLE_RANK
from shapeopt.ir.ops import Op
from shapeopt.rewrite.target import Limit
from shapeopt.targets import cpu_time
from shapeopt.targets.limits import quantizers, spellings

MATRIX_PRODUCTS, POOLS = {Op.MATMUL, Op.GEMM}, {Op.POOL}

EVERYWHERE = (
    Limit(
        "quantize_dynamic 1.32", "once quantized, a Conv is far slower than a MatMul", {Op.CONV}, quantizers.makes_conv
    ),
    Limit(
        "quantize_dynamic 1.32", "a GRU's or an RNN's weights are not quantized", {Op.NODE}, quantizers.hides_matrices
    ),
    Limit(
        "MatMulNBitsQuantizer 1.32",
        "the int4 quantizer takes a MatMul and not a Gemm",
        {Op.GEMM},
        quantizers.makes_gemm,
    ),
    Limit(
        "quantize_dynamic 1.32", "the weights would lose accuracy in int8", MATRIX_PRODUCTS, quantizers.coarsens_weights
    ),
    Limit(
        "OpenCV 5.1",
        "OpenCV takes an InstanceNormalization after a Conv only in 2-D",
        {Op.INSTANCE_NORM},
        spellings.makes_odd_instance_norm,
    ),
    Limit(
        "OpenCV 5.1",
        "OpenCV takes any product with this HardSigmoid for a HardSwish",
        {Op.MUL, Op.HARD_SIGMOID},
        spellings.makes_false_swish,
    ),
    Limit(
        "OpenVINO 2026.5",
        "OpenVINO's ThresholdedRelu keeps a NaN",
        {Op.MAP},
        spellings.adds(spellings.is_threshold_of_nans),
    ),
)

# Exporters do not write these, so converters and GPU providers refuse them or split them up.
CONVERTERS = (
    Limit(
        "CoreML, by its docs",
        f"converters take no tensor of a rank above {PORTABLE_RANK}",
        set(Op),
        lambda trade: trade.new_rank > PORTABLE_RANK,
    ),
    Limit("any GPU provider", "it would take more kernels than the Einsum", set(Op), spellings.splits_einsum),
    Limit(
        "CUDA, by the source of 1.27",
        "CUDA refuses an AveragePool of so large a batch",
        POOLS,
        spellings.adds(spellings.is_pool_of_many_images),
    ),
    Limit(
        "CoreML, by the source of 1.27",
        "CoreML takes only 2-D pools",
        POOLS,
        spellings.adds(spellings.is_pool_of_no_image),
    ),
    Limit(
        "TensorRT, by the source of 1.27",
        "TensorRT and CoreML refuse a dilated pool",
        POOLS,
        spellings.adds(spellings.is_dilated_pool),
    ),
)

ORT_CPU = (
    Limit(
        "onnxruntime 1.32", "it would run a Conv twice, and store its weights twice", {Op.CONV}, spellings.repeats_conv
    ),
    Limit("onnxruntime 1.32", "on the CPU a pool would be no faster", POOLS, cpu_time.makes_slower_pool),
)

# Only `portable` promises speed there.
OTHER_RUNTIMES_SPEED = (
    Limit(
        "OpenVINO 2026.5",
        "OpenVINO takes tokens of rank 4 for an image, and reorders them for each MatMul",
        {Op.MATMUL},
        spellings.adds(spellings.is_layer_on_rank_4),
    ),
)

# Where no rule for onnxruntime's CPU follows to mend them.
ORT_CPU_AS_WRITTEN = (
    Limit(
        "onnxruntime 1.32",
        "onnxruntime fuses the model's own HardSigmoid",
        {Op.HARD_SWISH},
        spellings.respells_hard_swish,
    ),
    Limit(
        "onnxruntime 1.32",
        "on a CPU one Transpose of so many axes would be slower",
        {Op.VIEW},
        spellings.makes_slow_transpose,
    ),
    Limit("onnxruntime 1.32", "on a CPU a pool would be slower", POOLS, partial(cpu_time.makes_slower_pool, margin=1)),
)
