"""Times the first answer for a 7B config, and later ones. It runs in the environment of `./dev frameworks`.

Exits 1 on a missed target.
"""

import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

import bench
from export_llama import COMMON, PACKAGE, SIZES

# All that transformers imports in order to build this model.
IMPORTS = "import onnx, transformers; transformers.AutoModelForCausalLM, transformers.LlamaForCausalLM"
ROUNDS = 3


def main() -> bool:
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    os.environ["PYTHONPATH"] = str(PACKAGE)
    imports, first, later = [], [], []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["XDG_CACHE_HOME"] = folder
            Path(folder, "config.json").write_text(json.dumps(COMMON | SIZES["llama_7b"]))
            command = [bench.ROOT / "build" / "onnx-mem", folder, *bench.FINE_TUNING]
            imports += bench.times_of([sys.executable, "-c", IMPORTS], 0)
            first += bench.times_of(command, 0)
            later += bench.times_of(command, 1)
    imported, answered, cached = map(statistics.median, (imports, first, later))
    print(f"imports {imported:.1f} s, the first answer {answered:.1f} s")
    verdicts = [
        bench.meets("the first answer beyond the imports, in s", answered - imported, "at most", 3),
        bench.meets("a later answer, in ms", 1e3 * cached, "at most", 300),
    ]
    return all(verdicts)


if __name__ == "__main__":
    sys.exit(not main())
