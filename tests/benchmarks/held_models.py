"""Compares what one call gives for a held model with the best by hand, end to end on fresh inputs.

    python -m tests.benchmarks.held_models [minilm] [sst2] [vit] [whisper] [--timeout SECONDS]

It downloads the models. The images are scikit-learn's two photographs, and espeak-ng speaks the audio.
A rival counts if it meets the metric on the fresh inputs. The few images and clips that are timed cannot show
an error of 1%, so those models are also judged on more. Ours should take at most 1.10× the best rival's time.
"""

import argparse
import copy
import random
import statistics
import subprocess
import tempfile
import time
import warnings
from difflib import SequenceMatcher
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download

import precadvisor
from precadvisor.libraries.onnxruntime.sessions import import_quietly as import_onnxruntime
from precadvisor.libraries.openvino.running import import_quietly
from precadvisor.runners.threads import usable_threads

GOAL, TOLERANCE, ROUNDS = 1.10, 0.01, 7
OPENINGS = ["The film", "Our hotel", "This small laptop", "The second half of the concert", "My new job"]
VERDICTS = [
    "was fine.",
    "is a delight from start to finish.",
    "was not what I had hoped for.",
    "turned out to be slow, loud and far too expensive for what it offers.",
    "has its faults, but I would still recommend it to anyone who asks me about it.",
    "left me cold.",
    "might suit some people, although after three long weeks I still cannot say whether I am one of them.",
]
SENTENCES = [f"{opening} {verdict}" for opening in OPENINGS for verdict in VERDICTS]
GIVEN, FRESH = (
    SENTENCES[:7],
    SENTENCES[7:] + [f"{a} {b}" for a, b in zip(SENTENCES[7:], SENTENCES[::-1], strict=False)],
)


def photographs(count, seed):
    from PIL import Image
    from sklearn.datasets import load_sample_images

    images = load_sample_images().images
    corners = np.random.default_rng(seed).integers(0, (250, 450), (count, 2))
    return [Image.fromarray(images[i % 2][y : y + 170, x : x + 190]) for i, (y, x) in enumerate(corners)]


def speech(text):
    from scipy import signal

    wav = subprocess.run(["espeak-ng", "-s", "140", "--stdout", text], capture_output=True, check=True).stdout
    return signal.resample_poly(np.frombuffer(wav[44:], np.int16) / 32768, 16000, 22050).astype(np.float32)


def cosine(reference, found):
    return float(
        (
            1 - (reference * found).sum(1) / np.linalg.norm(reference, axis=1) / np.linalg.norm(found, axis=1)
        ).max()
    )


def labels(reference, found):
    first = [
        [(row[0] if isinstance(row, list) else row)["label"] for row in side] for side in (reference, found)
    ]
    return float(np.mean(np.not_equal(*first)))


def words(reference, found):
    a, b = (" ".join(row["text"] for row in side).split() for side in (reference, found))
    return 1 - SequenceMatcher(None, a, b, autojunk=False).ratio()


class Exported(torch.nn.Module):
    """A network with positional inputs and one output, for the exporter."""

    def __init__(self, network, names):
        super().__init__()
        self.network, self.names = network, names

    def forward(self, *tensors):
        return self.network(**dict(zip(self.names, tensors, strict=True)))[0]


def other_runtimes(network, example, folder):
    """Yield the name and the function of each setting of ONNX Runtime and OpenVINO, exported by hand."""
    path, names = str(folder / "model.onnx"), list(example)
    axes = {name: {0: "batch", 1: "length"} if x.ndim == 2 else {0: "batch"} for name, x in example.items()}
    exported = Exported(network, names).eval()
    torch.onnx.export(
        exported, tuple(example.values()), path, input_names=names, dynamic_axes=axes, dynamo=False
    )
    onnxruntime, core = import_onnxruntime(), import_quietly("openvino").Core()
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(path, folder / "int8.onnx", ["MatMul"], per_channel=True)
    for precision, file in (("fp32", path), ("int8", folder / "int8.onnx")):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = usable_threads()
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(file, options)
        yield f"onnxruntime {precision}", lambda feeds, session=session: session.run(None, feeds)[0]
    for hint in ("f32", "bf16"):
        config = {"INFERENCE_PRECISION_HINT": hint, "INFERENCE_NUM_THREADS": usable_threads()}
        compiled = core.compile_model(path, "CPU", config)
        yield f"openvino {hint}", lambda feeds, compiled=compiled: compiled(feeds)[0]


def by_hand(owner, network_of, example, output, folder):
    """Yield each rival's name, and a copy of the owner that runs it."""
    halved = copy.deepcopy(owner)
    getattr(halved, "model", halved).to(torch.bfloat16)
    yield "torch bf16", halved
    for name, run in other_runtimes(network_of(owner), example, folder):

        def forward(*args, run=run, dtype=torch.float32, **named):
            given = dict(zip(example, args, strict=False)) | named
            feeds = {key: given[key].to(x.dtype).numpy() for key, x in example.items()}
            return output(torch.from_numpy(run(feeds)).to(dtype))

        rival = copy.deepcopy(owner)
        network_of(rival).forward = forward
        yield name, rival
        if name == "openvino bf16" and network_of(owner) is not getattr(owner, "model", network_of(owner)):
            rival = copy.deepcopy(halved)  # Only the encoder is exported, so the decoder can be narrow too.
            network_of(rival).forward = partial(forward, dtype=torch.bfloat16)
            yield f"{name} + torch bf16", rival


def cases():
    """Return for each model its object, what to ask about, the sample, fresh inputs, the error and rivals."""
    outputs = transformers.modeling_outputs

    def hidden(x):
        return outputs.BaseModelOutput(last_hidden_state=x)

    def logits(x):
        return outputs.SequenceClassifierOutput(logits=x)

    def tokens(owner, *names):
        batch = owner.tokenizer(GIVEN[:2], padding=True, return_tensors="pt")
        return {name: batch[name] for name in ("input_ids", "attention_mask", *names)}

    def minilm():
        from sentence_transformers import SentenceTransformer

        owner = SentenceTransformer(download("sentence-transformers/all-MiniLM-L6-v2"), device="cpu")
        rivals = (lambda each: each[0].auto_model), tokens(owner, "token_type_ids"), hidden
        return owner, owner, GIVEN, [FRESH], cosine, rivals

    def sst2():
        owner = pipeline("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
        return owner, owner, GIVEN, [FRESH], labels, (lambda each: each.model, tokens(owner), logits)

    def vit():
        owner, fresh = pipeline("image-classification", "google/vit-base-patch16-224"), photographs(24, 1)
        rivals = (lambda each: each.model), {"pixel_values": torch.randn(1, 3, 224, 224)}, logits
        return (
            owner,
            owner.model.name_or_path,
            photographs(4, 0),
            [fresh, photographs(200, 2)],
            labels,
            rivals,
        )

    def whisper():
        owner = pipeline(
            "automatic-speech-recognition", "openai/whisper-tiny", num_beams=1, max_new_tokens=40
        )
        given, fresh = [speech(text) for text in GIVEN[2:5]], [speech(text) for text in FRESH[9:11]]
        more = [speech(text) for text in SENTENCES[7:]]
        rivals = (lambda each: each.model.model.encoder), {"input_features": torch.randn(1, 80, 3000)}, hidden
        return owner, owner, given, [fresh, more], words, rivals

    return {case.__name__: case for case in (minilm, sst2, vit, whisper)}


def download(name):
    return snapshot_download(
        name, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="*/*model*"
    )


def pipeline(task, name, **options):
    return transformers.pipeline(task, download(name), device="cpu", **options)


def compare(name, timeout):
    owner, asked, given, (fresh, *more), error_of, rivals = cases()[name]()

    def call(each, inputs=fresh):
        return getattr(each, "encode", each)(inputs)

    start = time.perf_counter()
    advice = precadvisor.recommend(model=asked, sample=given, device="cpu", timeout=timeout)
    timed = sorted({c.library for c in advice.candidates if c.evidence == "measured" and c.seconds})
    print(
        f"{advice.headline}\nAsking took {time.perf_counter() - start:.0f} s, and timed {', '.join(timed)}.",
        flush=True,
    )
    with tempfile.TemporaryDirectory() as folder:
        owners = {
            "original": owner,
            "ours": advice.apply(owner),
            **dict(by_hand(owner, *rivals, Path(folder))),
        }
    results, first = {}, {}
    for label, each in owners.items():
        start = time.perf_counter()
        results[label], first[label] = call(each), time.perf_counter() - start
    errors = {label: error_of(results["original"], result) for label, result in results.items()}
    on_few = dict(errors)
    for inputs in more:
        reference = call(owner, inputs)
        for label in (x for x in owners if x != "original" and not x.endswith("32")):  # FP32 is not in doubt.
            errors[label] = error_of(reference, call(owners[label], inputs))
    # One that is wrong on the timed inputs, or far behind at its first call, is not timed again.
    leader = min(seconds for label, seconds in first.items() if errors[label] <= TOLERANCE)
    close = [x for x in owners if x == "ours" or (on_few[x] <= TOLERANCE and first[x] < 1.6 * leader)]
    times = {label: [] if label in close else [first[label]] for label in owners}
    for _ in range(ROUNDS):
        for label in random.sample(close, len(close)):
            start = time.perf_counter()
            call(owners[label])
            times[label].append(time.perf_counter() - start)
    medians = {label: statistics.median(seconds) for label, seconds in times.items()}
    for label, seconds in medians.items():
        print(f"  {label:26} {1e3 * seconds:7.0f} ms   error {errors[label]:.1e} ({on_few[label]:.1e} timed)")
    best = min((label for label in owners if label != "ours" and errors[label] <= TOLERANCE), key=medians.get)
    ratio = medians["ours"] / medians[best]
    met = ratio <= GOAL and errors["ours"] <= TOLERANCE
    print(f"{name}: {ratio:.2f}× the time of {best}: {'met' if met else 'MISSED'}\n", flush=True)
    return met


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(cases()))
    parser.add_argument("--timeout", type=float, default=30)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    warnings.filterwarnings("ignore", module="torch|transformers")
    raise SystemExit(not all([compare(name, arguments.timeout) for name in arguments.models]))  # noqa: C419
