"""The listing is plain data that says what each kernel does."""

import json
from dataclasses import asdict

import pytest
from schedule.cases import CASES, graph_of

from shapeopt.schedule.listing import kernel_listing
from shapeopt.schedule.policy import POLICIES


def test_a_kernel_in_full():
    graph = graph_of('(float[n,6] x) => (y) { ["product"] a = MatMul(x, dense)  ["gate"] y = Relu(a) }')
    (kernel,) = kernel_listing(graph, "fused")
    assert asdict(kernel) == {
        "number": 0,
        "body": "",
        "operators": ["MatMul", "Relu"],
        "nodes": ["product", "gate"],
        "ranges": [
            {"name": "i0", "length": "n", "reduces": False},
            {"name": "i1", "length": 4, "reduces": False},
            {"name": "k0", "length": 6, "reduces": True},
        ],
        "sizes": [{"name": "n", "tensor": "x", "axis": 0}],
        "reads": [
            {"param": 1, "buffer": 0, "name": "x", "kind": "input", "type": "float32[n, 6]", "bytes": 24},
            {"param": 2, "buffer": 1, "name": "dense", "kind": "constant", "type": "float32[6, 4]", "bytes": 96},
        ],
        "writes": [{"param": 0, "buffer": 2, "name": "y", "kind": "output", "type": "float32[n, 4]", "bytes": 16}],
        "bytes": 136,
        "code": [
            "v0 = Mul(p1[k0+6*i0], p2[4*k0+i1])",
            "v1 = ReduceSum(v0 for k0)",
            "v2 = Relu(v1)",
            "p0[i1+4*i0] = v2",
        ],
    }


def test_a_view_is_walked_by_its_sub_axes_without_division():
    graph = graph_of("(float[1,4,2,3] x) => (y) { y = DepthToSpace<blocksize=2>(x) }")
    (kernel,) = kernel_listing(graph)
    assert list(map(str, kernel.ranges)) == ["i0<2", "i1<2", "i2<3", "i3<2"]
    assert kernel.code == ["p0[i3+2*i2+6*i1+12*i0] = p1[6*i3+i2+12*i1+3*i0]"]


def test_bodies_follow_their_kernel_and_read_its_buffers():
    listed = kernel_listing(graph_of(CASES["branches"]), "fused")
    assert [kernel.body for kernel in listed] == ["", "", "1.then_branch", "1.else_branch", ""]
    assert listed[2].reads[0].buffer == listed[0].writes[0].buffer


@pytest.mark.parametrize("policy", POLICIES)
def test_every_listing_is_json(policy):
    for text in CASES.values():
        entries = [asdict(kernel) for kernel in kernel_listing(graph_of(text), policy)]
        assert json.loads(json.dumps(entries)) == entries
