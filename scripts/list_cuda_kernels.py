"""Write the table of CUDA's kernels that the `gpu` target reads, from the lists that onnxruntime-gpu itself gives.

    python scripts/list_cuda_kernels.py 1.23.2 1.32.0

A kernel counts if each of these versions has it. A version has no say where it has none for the CPU either, or at an
opset for which CUDA lacks even a Reshape.

It needs Linux, pip and a C compiler, but no GPU: NVIDIA's libraries are replaced by ones that do nothing.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from onnx import TensorProto, defs, helper

TABLE = Path(__file__).parents[1] / "shapeopt/targets/ort_gpu/cuda_kernels.txt"
OPSETS = range(7, defs.onnx_opset_version() + 1)
OPEN_ENDED = 2**31 - 1
LIST = """import json; from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def as kernels
print(json.dumps([(k.provider, k.domain, k.op_name, *k.version_range, k.type_constraints) for k in kernels()]))"""

Kernels = dict[tuple[str, int], set[str]]  # the element types, by operator and opset


def output_of(*command: object, **environment: str) -> str:
    return subprocess.check_output(list(map(str, command)), text=True, env=os.environ | environment)


def stand_ins(providers: list[Path], folder: Path) -> None:
    """Libraries that have all that the providers take from NVIDIA's. Each function returns 0, for success."""
    wanted = re.findall(r" U (\w+)(?:@(?:libcu|libnv)\S*)?$", output_of("nm", "-Du", *providers), re.MULTILINE)
    source = folder / "nothing.c"
    source.write_text("".join(f"int {name}() {{ return 0; }}\n" for name in {*wanted} - {"Provider_GetHost"}))
    for library in set(re.findall(r"\[(lib(?:cu|nv)\S+)\]", output_of("readelf", "-d", *providers))):
        output_of("cc", "-shared", "-fPIC", f"-Wl,--default-symver,-soname,{library}", source, "-o", folder / library)


def registered(version: str) -> list[list]:
    with tempfile.TemporaryDirectory() as folder:
        output_of(sys.executable, "-m", "pip", "install", "--no-deps", "-t", folder, f"onnxruntime-gpu=={version}")
        stand_ins(list(Path(folder).glob("onnxruntime/capi/libonnxruntime_providers_[ct]*.so")), Path(folder))
        paths = {"PYTHONPATH": folder, "LD_LIBRARY_PATH": folder}
        return json.loads(output_of(sys.executable, "-c", LIST, ORT_DISABLE_TELEMETRY="1", **paths))


def element_types(names: list[str]) -> set[str]:
    codes = (TensorProto.DataType.Value(name[7:-1].upper()) for name in names if name.startswith("tensor("))
    return {helper.tensor_dtype_to_np_dtype(code).name for code in codes}


def data_type_name(schema: defs.OpSchema) -> str:
    """What the schema calls the type of the data. That is the type of the first input, with two exceptions."""
    if schema.name in ("Where", "ConstantOfShape") or not schema.inputs:
        return schema.outputs[0].type_str
    return schema.inputs[0].type_str


def on_cuda(version: str) -> Kernels:
    found: Kernels = defaultdict(set)
    for provider, domain, op_type, first, last, constraints in registered(version):
        is_cuda = provider == "CUDAExecutionProvider"
        if domain == "com.microsoft" and "T" in constraints:
            found[f"{domain}.{op_type}", OPSETS[0]] |= element_types(constraints["T"]) if is_cuda else set()
        for opset in (opset for opset in OPSETS if not domain and defs.has(op_type, opset)):
            schema = defs.get_schema(op_type, opset)
            # An open-ended kernel serves only its own version of the operator.
            if first == schema.since_version or first < schema.since_version <= last != OPEN_ENDED:
                name = data_type_name(schema)
                allowed = [each.allowed_type_strs for each in schema.type_constraints if each.type_param_str == name]
                types = element_types(constraints.get(name) or next(iter(allowed), [name]))
                found[op_type, opset] |= types if is_cuda else set()
    return {(op_type, opset): types for (op_type, opset), types in found.items() if found.get(("Reshape", opset))}


def main(versions: list[str]) -> None:
    lists = list(map(on_cuda, versions))
    lines = [f"# Made by scripts/list_cuda_kernels.py {' '.join(versions)}. An operator, from which opset, its types."]
    last = None
    for op_type, opset in sorted({key for each in lists for key in each}):
        types = sorted(set.intersection(*(each[op_type, opset] for each in lists if (op_type, opset) in each)))
        if last != (last := (op_type, types)):
            lines.append(" ".join([op_type, str(opset), *types]))
    TABLE.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
