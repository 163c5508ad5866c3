"""The domains of operators."""

from onnx import NodeProto

DEFAULT_DOMAIN = ("", "ai.onnx")


def operator_name(node: NodeProto) -> str:
    """With its domain, unless that is the default one."""
    return f"{node.op_type}" if node.domain in DEFAULT_DOMAIN else f"{node.domain}.{node.op_type}"
