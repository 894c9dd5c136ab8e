"""Samples other people's published timings into files of records, for `fit.py`.

python -m tests.benchmarks.published CLONES FOLDER [--kept-back]

CLONES holds a clone of each repository in `TABLES`, under its own name. Reading them needs pyarrow and
openpyxl. Which of our settings a table stands for is model-labelled.
`--kept-back` reads those in `KEPT_BACK` instead, for `estimates.py`.
"""

import argparse
import csv
import io
import json
import re
import subprocess
from collections import defaultdict
from itertools import product
from pathlib import Path
from statistics import median

from precadvisor.api.recording import describe_device
from precadvisor.catalog.facts.records import FORMAT_VERSION
from precadvisor.catalog.targets import resolve_name
from precadvisor.core.digest import digest
from precadvisor.core.errors import BadInput
from precadvisor.workloads.question import parse_workload

# The tables time the GPU alone, and below this a caller waits for the launch instead.
SHORTEST_SECONDS = 12e-6
MOST_ROWS = {"gemm": 110, "conv2d": 50, "attention": 40, "elementwise": 10, "network": 60}  # For each GPU.


class Clone:
    def __init__(self, folder, commit):
        self.git, self.commit = ["git", "-C", str(folder)], commit

    def read(self, path):
        return subprocess.check_output([*self.git, "show", f"{self.commit}:{path}"])

    def rows(self, path):
        return list(csv.DictReader(io.StringIO(self.read(path).decode())))

    def paths(self, pattern):
        listed = subprocess.check_output([*self.git, "ls-tree", "-r", "--name-only", self.commit], text=True)
        return list(filter(None, (re.fullmatch(pattern, path) for path in listed.splitlines())))


# Each reader yields (GPU, the library's version, the workload, "library precision [variant]", seconds).


def aiconfigurator(clone):
    """TensorRT-LLM's products call cuBLAS. Its attention stands for PyTorch's fastest fused kernel."""
    import pyarrow.parquet as parquet

    pattern = r".*/data/(\w+)/(gemm|attention)/trtllm/([\w.]+)/(?:gemm|context_attention)_perf.parquet"
    newest = {(found[1], found[2]): found for found in clone.paths(pattern)}
    for (system, family), found in newest.items():
        table, version = parquet.read_table(io.BytesIO(clone.read(found[0]))), f"TensorRT-LLM {found[3]}"
        gpu = table["device"][0].as_py()
        if family == "gemm":
            columns = (table[name].to_pylist() for name in ("gemm_dtype", "m", "n", "k", "latency"))
            for dtype, m, n, k, ms in zip(*columns, strict=True):
                precision = {"bfloat16": "bf16", "fp8": "fp8"}.get(dtype)
                if precision and m.bit_count() == 1 and 256 <= min(n, k) <= max(n, k) <= 16384:
                    yield gpu, version, {"name": "gemm", "shape": [m, n, k]}, f"cublas {precision}", ms / 1e3
            continue
        kernel = "flash" if system in ("a100_sxm", "l40s", "rtx_pro_6000_server") else "cudnn"
        for row in table.to_pylist():
            plain = row["num_heads"] == row["num_key_value_heads"] and not row.get("window_size")
            if plain and row["attn_dtype"] == row["kv_cache_dtype"] == "bfloat16" and row["isl"] >= 128:
                work = {"name": "attention", "shape": [row["isl"], row.get("head_dim", 128)], "causal": True}
                work |= {"batch": row["batch_size"], "heads": row["num_heads"]}
                yield gpu, version, work, f"torch bf16 {kernel}", row["latency"] / 1e3


def neusight(clone):
    """It calls the summed size N. Its models run with eager attention, and train without an optimiser."""
    version, folder = "torch 2.1, CUDA 12.1", "scripts/asplos/data/dataset/test"
    for row in (*clone.rows(f"{folder}/linear.csv"), *clone.rows(f"{folder}/bmm.csv")):
        batch, m, k, n = (int(row[size]) for size in "BMNK")
        batch, m = (1, batch * m) if row["OPName"] == "linear" else (batch, m)
        work = {"name": "gemm", "shape": [m, n, k], "batch": batch}
        yield row["Device"], version, work, "cublas fp32", float(row["Latency"]) / 1e3
    for row in clone.rows(f"{folder}/vec.csv"):
        if row["OPName"] == "add":
            work = {"name": "elementwise", "shape": [int(row["B"]) * int(row["H"])]}
            yield row["Device"], version, work, "torch fp32", float(row["Latency"]) / 1e3
    pattern = r"scripts/asplos/label/((?:NVIDIA|Tesla)[^/]+)/(bert|gpt2)_large-(inf|train)-(\d+)-(\d+)\.json"
    for found in clone.paths(pattern):
        gpu, model, use, tokens, batch = found.groups()
        work = {"name": "transformer", "model": f"{model}-large", "shape": [int(tokens)], "batch": int(batch)}
        seconds = json.loads(clone.read(found[0]))["e2e_latency"] / 1e3
        yield gpu.replace("_", " "), version, work | {"training": use == "train"}, "torch fp32", seconds


def deepbench(clone):
    """Its matrices are column-major, so M and N change places."""
    import openpyxl

    gpus = {"1080Ti": "GTX 1080 Ti", "M40": "Tesla M40", "P100": "Tesla P100-PCIE-16GB", "T4": "Tesla T4"}
    gpus |= {"TitanX": "GTX TITAN X", "TitanX_Pascal": "TITAN X (Pascal)", "TitanXp": "TITAN Xp"}
    gpus |= {"V100": "Tesla V100-SXM2-16GB"}
    for found in clone.paths(r"results/(train|inference/server)/DeepBench_NV_(\w+)\.xlsx"):
        book = openpyxl.load_workbook(io.BytesIO(clone.read(found[0])), data_only=True, read_only=True)
        specs = [
            [cell for cell in row if cell] for row in book["Specs"].iter_rows(values_only=True, max_row=20)
        ]
        version = ", ".join(f"{row[0]} {row[1]}" for row in specs if row and re.match("CUDA|Cudnn", row[0]))
        for sheet in (sheet for sheet in book if sheet.title.startswith("Results")):
            precision = "int8" if found[1] != "train" else "fp32" if "FP32" in sheet.title else "fp16"
            for work, setting, ms in _deepbench_sheet(sheet, precision):
                yield gpus[found[2]], version, work, setting, ms / 1e3


def _deepbench_sheet(sheet, precision):
    section = None
    for row in sheet.iter_rows(values_only=True, max_row=300, max_col=14):
        if isinstance(row[2], str):
            section = row[0] or row[2]
        if not isinstance(row[2], int | float):
            continue
        if section.startswith("Dense") and row[5:7] == ("N", "N") and isinstance(row[8], int | float):
            yield {"name": "gemm", "shape": [int(row[i]) for i in (3, 2, 4)]}, f"cublas {precision}", row[8]
        elif section.startswith("W") and precision != "int8" and isinstance(row[13], int | float):
            width, height, inputs, batch, outputs, kernel, other, padding, _, stride = map(int, row[2:12])
            work = {"name": "conv2d", "shape": [height, width], "batch": batch, "kernel": kernel}
            work |= {"in_channels": inputs, "out_channels": outputs, "stride": stride}
            if kernel == other and padding == kernel // 2:
                yield work, f"cudnn {precision} nchw", row[13]


_TIMM_MODELS = {
    **{name: name for name in ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152", "vgg16")},
    **{name: name for name in ("densenet121", "inception_v3", "efficientnet_b0", "efficientnet_b4")},
    **{name: name for name in ("convnext_tiny", "convnext_base")},
    "resnext50_32x4d": "resnext50",
    "wide_resnet50_2": "wide-resnet50",
    "mobilenetv2_100": "mobilenet-v2",
    "mobilenetv3_large_100": "mobilenet-v3-large",
    **{f"vit_{size}_patch16_224": f"vit-{size}" for size in ("small", "base", "large")},
    **{f"swin_{size}_patch4_window7_224": f"swin-{size}" for size in ("tiny", "base")},
}


def timm(clone):
    gpus = {"3090": "RTX 3090", "4090": "RTX 4090", "5090": "RTX 5090"}
    gpus["pro6000maxq"] = "RTX PRO 6000 Blackwell Max-Q Workstation Edition"
    pattern = (
        r"results/benchmark-(infer|train)-amp-(nchw|nhwc)-pt(112|240|291)-cu\d+-(?:rtx)?(\w+)(-dynamo)?\.csv"
    )
    for found in clone.paths(pattern):
        use, layout, release, gpu, compiled = found.groups()
        version = "torch " + {"112": "1.12", "240": "2.4", "291": "2.9.1"}[release]
        for row in clone.rows(found[0]):
            size = int(row[f"{use}_img_size"])
            if not (model := _TIMM_MODELS.get(row["model"])) or size < 224:
                continue
            work = {"model": model, "batch": int(row[f"{use}_batch_size"]), "training": use == "train"}
            options = ["autocast"]
            if layout == "nhwc":
                options.append("channels_last")
            if compiled:
                options.append("compiled")
            if not model.startswith(("vit", "swin")):
                work |= {"name": "cnn", "shape": [size, size]}
            elif layout == "nchw":
                work |= {"name": "transformer"}
            else:
                continue
            seconds = float(row[f"{use}_step_time"]) / 1e3
            yield gpus[gpu], version, work, f"torch fp16 {'+'.join(options)}", seconds


def torch2trt(clone):
    for gpu, page in (("Jetson Nano", "NANO"), ("Jetson AGX Xavier", "XAVIER")):
        for line in clone.read(f"benchmarks/JETSON_{page}.md").decode().splitlines()[2:]:
            name, dtype, shape, _, _, eager, engine, *_ = (cell.strip() for cell in line.split("|")[1:])
            if (dtype, shape) == ("float16", "[(1, 3, 224, 224)]"):
                work = {"name": "cnn", "model": name.rpartition(".")[2], "shape": [224, 224]}
                yield gpu, "versions not stated", work, "torch fp16", 1 / float(eager)
                yield gpu, "versions not stated", work, "tensorrt fp16", 1 / float(engine)


def mmdeploy(clone):
    page = re.sub(r"<[^>]*>", " ", clone.read("docs/en/03-benchmark/benchmark.md").decode())
    columns = [("Tesla T4", "fp32"), ("Tesla T4", "fp16"), ("Tesla T4", "int8")]
    columns += [("Jetson Nano", "fp32"), ("Jetson Nano", "fp16"), ("Jetson TX2", "fp32")]
    for name, model in (("ResNet", "resnet50"), ("ResNeXt", "resnext50"), ("ShuffleNetV2", "shufflenet-v2")):
        times = re.search(rf"\s{name}\s+224x224((?:\s+[\d.]+){{6}})", page)[1].split()
        for (gpu, precision), ms in zip(columns, times, strict=True):
            yield (
                gpu,
                "TensorRT 7.2",
                {"name": "cnn", "model": model},
                f"tensorrt {precision}",
                float(ms) / 1e3,
            )


def deep_learning_examples(clone):
    """It gives rates. Mixed precision is taken to use channels_last, and to train at twice the batch."""
    page = clone.read("PyTorch/Classification/ConvNets/resnet50v1.5/README.md").decode()
    version, resnet = "PyTorch container 21.03", {"name": "cnn", "model": "resnet50"}
    mixed = "torch fp16 autocast+channels_last"
    for section in page.partition("#### Training performance results")[2].split("\n##### ")[1:]:
        title = section.partition("\n")[0]
        gpu = "A100-SXM4-80GB" if "A100" in title else "Tesla T4" if "T4" in title else "Tesla V100-SXM2-16GB"
        if title.startswith("Training") and "32GB" not in title:
            wide, half = map(float, re.search(r"\| +1 +\| +(\d+) img/s +\| +(\d+)", section).groups())
            work, usual = resnet | {"training": True}, "tf32" if "A100" in title else "fp32"
            yield gpu, version, work | {"batch": 128}, f"torch {usual}", 128 / wide
            yield gpu, version, work | {"batch": 256}, mixed, 256 / half
        for table in section.split("###### ")[1:]:
            for batch, rate in re.findall(r"\| +(\d+) +\| +(\d+) img/s", table):
                setting = "torch fp32" if table.startswith("FP32") else mixed
                yield gpu, version, resnet | {"batch": int(batch)}, setting, int(batch) / float(rate)


def tensorrt_bert(clone):
    """Its INT8 engines need hand-written plugins that an exported model does not get, so only FP16 counts."""
    gpus = {"A100": "A100-SXM4-40GB", "T4": "Tesla T4"}
    for section in (
        clone.read("demo/BERT/README.md").decode().split("#### Inference performance: NVIDIA ")[1:]
    ):
        for table in section.partition("\n### ")[0].partition("\n## ")[0].split("##### ")[1:]:
            model = table.partition("\n")[0].strip().lower()
            for tokens, batch, ms in re.findall(
                r"(?m)^\| (\d+) \| (1|8|32|128) (?:\| [\d.]+ ){5}\| ([\d.]+) \|$", table
            ):
                work = {"name": "transformer", "model": model, "shape": [int(tokens)], "batch": int(batch)}
                yield gpus[section.split()[0]], "TensorRT 8.0", work, "tensorrt fp16", float(ms) / 1e3


def yolo_tensorrt(clone):
    """Its YOLOv5 rows at 416×416 take as long as 640×640 should, so they are left out."""
    gpus = {"1080ti": "GTX 1080 Ti", "nx": "Jetson Xavier NX", "titanv": "TITAN V"}
    rows = re.findall(r"(?m)^\| *(yolo\S+) *\| (\d+)x\d+ \| (\w+) \|(.*)\|", clone.read("README.md").decode())
    for model, size, gpu, cells in (row for row in rows if (row[0][:6], row[1]) != ("yolov5", "416")):
        for precision, cell in zip(("fp32", "fp16", "int8"), cells.split("|"), strict=True):
            if ms := re.search(r"\d+", cell):
                work = {"name": "cnn", "model": model, "shape": [int(size)] * 2}
                yield gpus[gpu], "versions not stated", work, f"tensorrt {precision}", int(ms[0]) / 1e3


def paddleslim(clone):
    page = clone.read("example/auto_compression/pytorch_yolo_series/README.md").decode()
    times = re.findall(r"([\d.]+)ms", "".join(re.findall(r"(?m)^\| YOLOv5s .*", page)))
    for precision, ms in zip(("fp32", "fp16", "int8"), times[:3], strict=True):
        work = {"name": "cnn", "model": "yolov5s", "shape": [640, 640]}
        yield "Tesla T4", "TensorRT 8.6.1", work, f"tensorrt {precision}", float(ms) / 1e3


def lambda_labs(clone):
    """NVIDIA's examples in its containers, where FP32 means TF32 from Ampere on. SQuAD has 384 tokens."""
    gpus = {name: name for name in ("Quadro RTX 8000", "RTX 3090", "RTX 4090", "RTX A6000", "RTX 6000 Ada")}
    gpus |= {"LambdaCloud V100 16GB": "Tesla V100-SXM2-16GB", "LambdaCloud A10": "A10"}
    gpus |= {"LambdaCloud A100 40GB PCIe": "A100-PCIE-40GB", "A100 80GB PCIe": "A100 80GB PCIe"}
    gpus |= {"A100 80GB SXM4": "A100-SXM4-80GB", "H100 80GB PCIe Gen5": "H100 PCIe"}
    gpus |= {"H100 80GB SXM5": "H100 80GB HBM3"}
    works = {"resnet50": {"name": "cnn", "model": "resnet50"}}
    for size in ("base", "large"):
        works[f"bert_{size}_squad"] = {"name": "transformer", "model": f"bert-{size}", "shape": [384]}
    for precision in ("fp32", "fp16"):
        rates, batches = (
            {row["name_gpu"]: row for row in clone.rows(f"pytorch/pytorch-train-{table}-{precision}.csv")}
            for table in ("throughput", "bs")
        )
        for (name, gpu), (column, work) in product(gpus.items(), works.items()):
            setting = "torch fp16 autocast" if precision == "fp16" else f"torch {_usual_precision(gpu)}"
            batch = int(batches[name][column])
            work = work | {"batch": batch, "training": True}
            yield gpu, "versions not stated", work, setting, batch / float(rates[name][column])


def _usual_precision(gpu):
    """Return what FP32 ran as in those years' PyTorch: TF32, where the GPU has it."""
    return "tf32" if resolve_name(gpu).profile.devices[0].peak("tf32", "matrix") else "fp32"


def small_batches(clone):
    """torchvision's networks at batch 12, with no optimiser. Its `half()` stands for autocast."""
    names = {**_TIMM_MODELS, "mobilenet_v2": "mobilenet-v2", "vgg11": "vgg11", "vgg19": "vgg19"}
    pattern = r"results/(?:2080ti\(2\)|TITANXP|TitanRTX|dgx-a100)/(.+)_1_gpus__(float|half)_model_train_.*csv"
    for found in clone.paths(pattern):
        gpu, rows = found[1], clone.rows(found[0])
        setting = "torch fp16 autocast" if found[2] == "half" else f"torch {_usual_precision(gpu)}"
        for column in sorted(names.keys() & rows[0].keys()):
            work = {"name": "cnn", "model": names[column], "batch": 12, "training": True}
            yield gpu, "versions not stated", work, setting, median(float(row[column]) for row in rows) / 1e3


# These stay out of the fit. They show how its training estimates fare on other people's code.
KEPT_BACK = {
    "lambdal/deeplearning-benchmark": (lambda_labs, "aa5addb6a536", "none stated"),
    "ryujaehun/pytorch-gpu-benchmark": (small_batches, "3f47a9e2a43c", "MIT"),
}
TABLES = {
    "ai-dynamo/aiconfigurator": (aiconfigurator, "095f58a51c4c", "Apache-2.0"),
    "sitar-lab/NeuSight": (neusight, "6945927d9afc", "MIT"),
    "baidu-research/DeepBench": (deepbench, "da81ba782073", "Apache-2.0"),
    "huggingface/pytorch-image-models": (timm, "aa4b5850c154", "Apache-2.0"),
    "NVIDIA-AI-IOT/torch2trt": (torch2trt, "4e820ae31b4e", "MIT"),
    "open-mmlab/mmdeploy": (mmdeploy, "3f8604bd72e8", "Apache-2.0"),
    "NVIDIA/DeepLearningExamples": (deep_learning_examples, "729963dd47e7", "BSD-3-Clause"),
    "NVIDIA/TensorRT": (tensorrt_bert, "718a92f5", "Apache-2.0"),
    "enazoe/yolo-tensorrt": (yolo_tensorrt, "e3df4c5eabc2", "MIT"),
    "PaddlePaddle/PaddleSlim": (paddleslim, "9f3e9b2f0f99", "Apache-2.0"),
}


def sampled_rows(timings, gpu):
    """The sample goes by a hash of the workload and the GPU, so it is the same on every run."""
    counts = defaultdict(int)
    for key in sorted(timings, key=lambda key: digest([key, gpu])):
        parameters = json.loads(key)
        name = parameters.pop("name")
        family = name if name in MOST_ROWS else "network"
        if counts[family] == MOST_ROWS[family]:
            continue
        try:
            workload = parse_workload(name, parameters)
        except BadInput:  # A model or a shape that we do not know.
            continue
        counts[family] += 1
        times = [
            [*(*setting.split(), None)[:3], float(f"{t:.3g}")] for setting, (t, _) in timings[key].items()
        ]
        versions = "; ".join(sorted({version for _, version in timings[key].values()}))
        yield {"family": family, "workload": workload.to_dict(), "times": times, "versions": versions}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clones", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--kept-back", action="store_true")
    arguments = parser.parse_args()
    clones, folder = arguments.clones, arguments.folder
    folder.mkdir(parents=True, exist_ok=True)
    for repository, (reader, commit, licence) in (KEPT_BACK if arguments.kept_back else TABLES).items():
        name, by_gpu = repository.partition("/")[2], defaultdict(lambda: defaultdict(dict))
        for gpu, version, work, setting, seconds in reader(Clone(clones / name, commit)):
            if seconds >= SHORTEST_SECONDS:
                by_gpu[gpu][json.dumps(work, sort_keys=True)][setting] = seconds, version
        for gpu, timings in by_gpu.items():
            device = resolve_name(gpu).profile.devices[0]
            header = {
                "schema_version": FORMAT_VERSION,
                "source": f"{repository} at {commit}",
                "licence": licence,
            }
            lines = [header | describe_device(device), *sampled_rows(timings, gpu)]
            text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
            (folder / f"{name.lower()}-{device.id}.jsonl").write_text(text, encoding="utf-8")
            print(f"{repository}, {device.name}: {len(lines) - 1} workloads")


if __name__ == "__main__":
    main()
