"""Time and peak memory of each reader, at a usual size and at ten times it. Exits with 1 if either soars.

python -m tests.benchmarks.growth [PART OF A NAME]
"""

import json
import os
import sys
import tempfile
import time
import tracemalloc
from contextlib import suppress
from pathlib import Path

import numpy as np

import precadvisor
from precadvisor.api.config_schema import check_config
from precadvisor.api.question import parse_question
from precadvisor.backends.cpu.limits import thread_quota
from precadvisor.backends.cuda.jetson import Jetson
from precadvisor.catalog.facts.records import read_records
from precadvisor.catalog.targets import resolve_target
from precadvisor.workloads.models.base import ModelUse
from precadvisor.workloads.models.onnx_layers import read_onnx
from tests.catalog import smi_samples
from tests.catalog.cpu_samples import arm_cpuinfo, x86_cpuinfo
from tests.inputs import samples
from tests.inputs.samples import field, graph, node, onnx

WORST_RATIO = 25  # In step is 10 and the square is 100. Caches and a busy machine can double a time.


def saved(contents, name="input"):
    path = Path(name).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return path


def device(contents):
    path = saved(contents)
    return lambda: resolve_target(str(path))


def inspected(contents, times=None):
    path, times = saved(contents), times and saved(times, "times")
    return lambda: precadvisor.inspect(path, times=times)


def model(contents, workload="cnn"):
    path = saved(contents)
    return lambda: parse_question(workload, model=path)


def onnx_read(contents):
    """Not through a question, which would keep the first reading."""
    path = Path(saved(contents))
    return lambda: read_onnx(path, ModelUse(None, (), True, False))


def recorded(values):
    path = saved(samples.json_lines(values))
    return lambda: list(read_records(path))


def config(text):
    return lambda: check_config(text.encode())


def sample(values):
    np.save("input.npy", values)
    return lambda: parse_question("fft2d", sample="input.npy")


def jetson(text):
    saved("pmode:1", "var/lib/nvpmodel/status")
    saved(text + "< POWER_MODEL ID=1 NAME=10W >", "etc/nvpmodel.conf")
    return Jetson(Path.cwd()).power_mode


def cgroups(mounts):
    files = {"/proc/self/mountinfo": "1 2 0:3 / /sys/fs/cgroup rw - cgroup2 none rw\n" * mounts}
    return lambda: thread_quota(lambda path: files.get(path, ""))


def reply(candidates):
    advice = precadvisor.recommend("gemm", device="GTX 1050").to_dict()
    answer = samples.answering(lambda: advice | {"candidates": [advice["best"]] * candidates})

    def ask():
        with samples.daemon(answer) as url:
            precadvisor.recommend("gemm", device=url)

    return ask


def refused(read):
    def attempt():
        with suppress(precadvisor.BadInput):
            read()
            raise AssertionError("it was accepted")

    return attempt


def names(count, form="layer {}"):
    return [form.format(number) for number in range(count)]


def many_kinds_of_core(count):
    return arm_cpuinfo("fp asimd " + " ".join(names(count, "f{}")), "0x41:0xd03") + arm_cpuinfo(
        "", *names(count, "0x41:0x{:03x}")
    ).replace("Features", "Other")


def called_often(count):
    long_list = field(1, "ints") + samples.repeated(8, range(count))
    return onnx(graph([node("F")] * count), [samples.function("F", [node("Relu", attribute=long_list)])])


SYSCTL = "machdep.cpu.brand_string: Apple M2\nhw.optional.arm64: 1\n"
LSCPU = "Architecture: aarch64\nCPU(s): 8\n"
CLUSTER = "Model name: Cortex-A55\nCore(s) per socket: 4\n"
HEAD, ROW = smi_samples.CSV.split("\n", 1)
# Each gives the usual size, and a function from a size to the reading that is measured.
CASES = {
    "shape: spaces": (1e5, lambda n: lambda: parse_question("fft2d", shape=f"8{' ' * n}8")),
    "sample: values": (1e3, lambda n: sample(np.ones((n, 2048), np.float32))),
    "sample: values by column": (1e3, lambda n: sample(np.ones((n, 2048), np.float32, order="F"))),
    "profile: trials": (500, lambda n: device(json.dumps(samples.profile(n)))),
    "profile: one long name": (1e6, lambda n: device(json.dumps(samples.profile() | {"x": "a" * n}))),
    "cpuinfo: processors": (256, lambda n: device(x86_cpuinfo(processors=n))),
    "cpuinfo: one long line": (1e4, lambda n: device(x86_cpuinfo(" ".join(names(n, "f{}")) + " lm"))),
    "cpuinfo: wrapped flags": (1e4, lambda n: device(x86_cpuinfo() + "avx2 fma sse2 f16c\n" * n)),
    "cpuinfo: one long name": (1e4, lambda n: device(x86_cpuinfo(name="Xeon i7-" * n, model=1))),
    "cpuinfo: kinds of core": (400, lambda n: device(many_kinds_of_core(n))),
    "lscpu: repeats of one core": (1e3, lambda n: device(LSCPU + CLUSTER * n)),
    "sysctl: keys": (2e3, lambda n: device(SYSCTL + "".join(names(n, "hw.optional.f{}: 1\n")))),
    "nvidia-smi: table, repeated": (500, lambda n: device(smi_samples.TABLE * n)),
    "nvidia-smi: -L, GPUs": (16, lambda n: device("".join(names(n, "GPU {}: Tesla T4 (UUID: GPU-0)\n")))),
    "nvidia-smi: -q, lines": (1e4, lambda n: device(smi_samples.REPORT + "    Fan Speed : N/A\n" * n)),
    "nvidia-smi: XML elements": (
        1e4,
        lambda n: device(smi_samples.XML.replace("<pci>", "<a>1</a>" * n + "<pci>")),
    ),
    "nvidia-smi: CSV rows": (2e3, lambda n: device(f"{HEAD}\n{ROW * n}")),
    "nvidia-smi: one long line": (1e5, lambda n: device("GPU 0: |" * n + "\n" + smi_samples.LIST)),
    "GPU or CPU name: unknown": (19, lambda n: refused(lambda: resolve_target(("zq 7" * n)[:n]))),
    "Jetson: blank lines": (1e4, lambda n: jetson("\n" * n + "#\n")),
    "cgroups: mounts": (200, cgroups),
    "config: workloads": (200, lambda n: config('[[workloads]]\nworkload = "gemm"\n' * n)),
    "config: one dotted key": (500, lambda n: refused(config("a." * n + "a = 1"))),
    "records: workloads": (500, lambda n: recorded(samples.records(n))),
    "config.json: labels": (
        2e4,
        lambda n: model(json.dumps(samples.RESNET | {"id2label": dict(enumerate(names(n)))})),
    ),
    "config.json: blocks": (100, lambda n: model(json.dumps(samples.RESNET | {"depths": [n, n]}))),
    "model name: endings": (1e3, lambda n: refused(lambda: parse_question("cnn", model="x" + "-chat" * n))),
    "ONNX: nodes": (1e3, lambda n: inspected(samples.convolutions(n))),
    "ONNX: nesting": (3, lambda n: inspected(samples.nested_onnx(n, width=100))),
    "ONNX: calls of one function": (400, lambda n: inspected(called_often(n))),
    "ONNX as a model: nodes": (1e3, lambda n: onnx_read(samples.convolutions(n))),
    "ONNX as a model: inputs": (300, lambda n: onnx_read(onnx(graph([], dict.fromkeys(names(n), (1, 8)))))),
    "TensorRT layers: layers": (1e3, lambda n: inspected(samples.layers_json(names(n)))),
    "TensorRT times: repeats of one name": (
        1e3,
        lambda n: inspected(samples.layers_json("a" * n), samples.times_json("a" * n)),
    ),
    "TensorRT times: unescaped names": (
        1e3,
        lambda n: inspected(samples.layers_json(names(n, '"{}"')), samples.times_json(names(n, '"{}"'))),
    ),
    "TensorRT log: layers": (1e3, lambda n: inspected("".join(map(samples.log_line, names(n))))),
    "TensorRT log: other lines": (
        2e4,
        lambda n: inspected("[V] Tactic: 5 time 1\n" * n + samples.log_line("a")),
    ),
    "TensorRT log: one long line": (5e3, lambda n: inspected(samples.log_line("a", inputs=n))),
    "ELF: functions": (1e3, lambda n: inspected(samples.elf_functions(n))),
    "ELF: bytes that are no code": (2e3, lambda n: inspected(samples.elf((samples.CODE, b"\x06" * n)))),
    "ELF: sections of one long name": (
        200,
        lambda n: inspected(samples.elf(*[(samples.CODE, b"\xc3")] * n, names=b"a" * 100 * n + b"\0")),
    ),
    "daemon's reply: candidates": (200, reply),
}


def measure(read):
    """Processor seconds, the least of three runs; then the peak of Python's and NumPy's allocations."""
    seconds = []
    for _ in range(3):
        start = time.process_time()
        read()
        seconds.append(time.process_time() - start)
    tracemalloc.start()
    read()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return min(seconds), peak


def main(part=""):
    print(f"{'':38}{'size':>10}{'ms':>9}{'at 10×':>9}{'ratio':>7}{'MB':>9}{'at 10×':>9}{'ratio':>7}")
    soaring = []
    for name, (size, prepare) in CASES.items():
        if part in name:
            (time_1, memory_1), (time_10, memory_10) = (measure(prepare(int(size) * k)) for k in (1, 10))
            ratios = time_10 / time_1, memory_10 / memory_1
            times = f"{time_1 * 1e3:9.1f}{time_10 * 1e3:9.1f}{ratios[0]:7.1f}"
            memory = f"{memory_1 / 1e6:9.2f}{memory_10 / 1e6:9.2f}{ratios[1]:7.1f}"
            print(f"{name:38}{size:10,.0f}{times}{memory}", flush=True)
            soaring += [name] * (max(ratios) > WORST_RATIO)
    return f"Over {WORST_RATIO} times: {'; '.join(soaring)}" if soaring else 0


if __name__ == "__main__":
    home = Path.cwd()
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"PRECADVISOR_CACHE_DIR": folder, "PRECADVISOR_CONFIG": ""}
        os.chdir(folder)
        try:
            sys.exit(main(*sys.argv[1:]))
        finally:
            os.chdir(home)  # Windows cannot delete the working directory.
