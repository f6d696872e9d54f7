"""Times the overview and `fit` on a chain of 40,000 nodes, beside an older build: huge.py OLD_BINARY.

Needs onnx and GNU time. Exits 1 on a missed target.
"""

import sys
import tempfile
from pathlib import Path

import bench
import onnx

BLOCKS = 13_333  # of three nodes each
bench.LIMIT_SECONDS, bench.ROUNDS = 120, 5


def residual_chain() -> onnx.ModelProto:
    weights = ", ".join(f"float[4,4,1,1] w{i} = {{}}" for i in range(BLOCKS))
    nodes = "".join(f"c{i} = Conv(t{i}, w{i}) r{i} = Relu(c{i}) t{i + 1} = Add(r{i}, t{i})\n" for i in range(BLOCKS))
    graph = f"g (float[1,4,16,16] x) => (t{BLOCKS}) <{weights}> {{ t0 = Relu(x) {nodes} }}"
    return onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 17]>' + graph)


def main() -> bool:
    binaries = {"now": bench.ROOT / "build" / "onnx-mem", "before": Path(sys.argv[1])}
    verdicts = []
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "chain.onnx")
        onnx.save(residual_chain(), model)
        for title, words in (("overview", [model]), ("fit", ["fit", model, "--batch", "512", "--device", "t4"])):
            costs = bench.table(title, {name: [binary, *words] for name, binary in binaries.items()}, 0)
            verdicts.append(bench.meets("times quicker", costs["before"].seconds / costs["now"].seconds, "at least", 5))
            verdicts.append(bench.meets("peak MiB", costs["now"].peak_bytes / 2**20, "at most", 500))
    return all(verdicts)


if __name__ == "__main__":
    sys.exit(not main())
