"""Compare shapeopt with its peers on a folder of models: NAME.onnx, each with a feed NAME.0.npz.

python benchmarks/models.py FOLDER
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import numpy as np
import onnx
from latency import latencies, session
from tools import PEERS, SHAPEOPT, measured

from shapeopt.formats.walk import all_nodes


def agrees(path: Path, feed: dict[str, np.ndarray], expected: list[np.ndarray]) -> bool:
    try:
        actual = session(path, 2).run(None, feed)
    except Exception:  # a peer's model that does not load is no rival
        return False
    return all(
        a.shape == b.shape and np.allclose(a, b, 0, 0.02 * np.abs(b).max(initial=0)) for a, b in zip(actual, expected)
    )


def nodes(path: Path) -> int:
    return sum(node.op_type != "Constant" for node in all_nodes(onnx.load(path, load_external_data=False).graph))


def compare(model: Path, folder: Path, args: argparse.Namespace) -> dict[str, float]:
    """How many times better than the best rival shapeopt is. Doing nothing is a rival too."""
    feed_path = model.with_suffix(".0.npz")
    feed = dict(np.load(feed_path))
    expected = session(model, 2).run(None, feed)
    usages = {name: measured(*command, model, folder / f"{name}.onnx") for name, command in PEERS.items()}
    peers = {name: usage for name, usage in usages.items() if usage and agrees(folder / f"{name}.onnx", feed, expected)}
    rivals = {"original": model} | {name: folder / f"{name}.onnx" for name in peers}
    variants = {"Default": [], "`--deploy`": ["--deploy"], "`portable`": ["--target", "portable"]}
    if args.tune_seconds:
        variants["`--tune`"] = ["--tune", "--tune-seconds", args.tune_seconds, "--input-data", feed_path]
    ours = {name: folder / f"ours{index}.onnx" for index, name in enumerate(variants)}
    used = {
        n: measured(SHAPEOPT, "optimize", model, "-o", ours[n], "--no-verify", *flags) for n, flags in variants.items()
    }
    assert all(used.values()) and all(agrees(path, feed, expected) for path in ours.values()), model
    # The least of several noisy figures is too low, so the winner is timed afresh.
    best = min((times := latencies(rivals, feed, args.seconds / 2)), key=times.__getitem__)
    times = latencies({"rival": rivals[best], **ours}, feed, args.seconds)
    return {name: times["rival"] / times[name] for name in ours} | {
        "Nodes": min(map(nodes, rivals.values())) / nodes(ours["`portable`"]),
        "Tool time": min(usage.seconds for usage in peers.values()) / used["Default"].seconds,
        "Tool memory": min(usage.megabytes for usage in peers.values()) / used["Default"].megabytes,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=4, help="time spent timing each model")
    parser.add_argument("--tune-seconds", type=float, help="also time --tune, with this budget")
    args = parser.parse_args()
    rows: dict[str, dict[str, float]] = {}
    for model in sorted(args.folder.glob("*.onnx")):
        with tempfile.TemporaryDirectory() as folder:
            row = rows[model.stem] = compare(model, Path(folder), args)
        if len(rows) == 1:
            print(f"| Model | {' | '.join(row)} |\n|---|{'--:|' * len(row)}")
        print(f"| {model.stem} | {' | '.join(f'{ratio:.2f}' for ratio in row.values())} |", flush=True)
    columns = list(zip(*(row.values() for row in rows.values())))
    for title, average in (("Geomean", statistics.geometric_mean), ("Median", statistics.median)):
        print(f"| **{title}** | {' | '.join(f'**{average(column):.2f}**' for column in columns)} |")


if __name__ == "__main__":
    main()
