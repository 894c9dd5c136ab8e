"""`tune` on NPBench's NumPy kernels: python -m tests.benchmarks.tuned_npbench CLONE [NAME ...]

CLONE is a checkout of github.com/spcl/npbench. Each kernel gets its own inputs, at size S.
"""

import json
import runpy
import sys
from pathlib import Path

from tests.benchmarks.plain_cast import HEADING, check


def kernel_and_arguments(clone, description):
    info = json.loads(description.read_text())["benchmark"]
    folder, values = clone / "npbench" / "benchmarks" / info["relative_path"], dict(info["parameters"]["S"])
    if init := info.get("init"):
        initialize = runpy.run_path(folder / f"{info['module_name']}.py")[init["func_name"]]
        made = initialize(*(values[name] for name in init["input_args"]))
        values |= zip(init["output_args"], made if len(init["output_args"]) > 1 else [made], strict=True)
    path, scope = folder / f"{info['module_name']}_numpy.py", {"__name__": "__main__"}
    exec(compile(path.read_text(encoding="utf-8"), path, "exec"), scope)
    return scope[info["func_name"]], tuple(values[name] for name in info["input_args"])


if __name__ == "__main__":
    clone, names, missed = Path(sys.argv[1]), sys.argv[2:], 0
    print(HEADING)
    for description in sorted((clone / "bench_info").glob("*.json")):
        if description.stem in (names or [description.stem]):
            kernel, arguments = kernel_and_arguments(clone, description)
            missed += not check(description.stem, kernel, [arguments])
    sys.exit(missed)
