"""Rules for whole models."""

from typing import cast

from precadvisor.advice.case import Case
from precadvisor.advice.rules import runtimes, training  # noqa: F401
from precadvisor.advice.rules.language import describe_memory_use
from precadvisor.advice.rules.other_gpus import why_unsupported
from precadvisor.advice.rules.registry import answer_rule, candidate_rule
from precadvisor.catalog.facts.architectures import first_capability, later_capabilities_without
from precadvisor.catalog.facts.other_gpus import usable_memory
from precadvisor.core.devices import has_cuda, has_fast, kind_in_words
from precadvisor.core.precisions import FOUR_BIT, HALVES, QUANTISED
from precadvisor.core.results import Candidate, setting_of
from precadvisor.core.trial import OUT_OF_MEMORY, Trial
from precadvisor.core.units import format_bytes, format_seconds
from precadvisor.estimates.factors import modelled_timing
from precadvisor.libraries import LIBRARIES
from precadvisor.runners.network import NetworkRunner, Quantisation
from precadvisor.runners.rule import OUR_MEASUREMENTS, OUR_METHOD, Outcome, Verdict, inaccurate, unsupported
from precadvisor.workloads.network import Network

_OWN_MODEL = "Give the torch.nn.Module or the ONNX file, with a real input."


def _runner(case: Case, library: str) -> NetworkRunner:
    """Return a library's runner for this model."""
    return cast(NetworkRunner, case.runners[library])


def _passed_on_sample(case: Case, candidate: Candidate) -> bool:
    """Return whether a trial on the user's own sample met the tolerance."""
    measured = candidate.error_evidence == "measured" and candidate.error_data == "sample"
    return measured and candidate.error is not None and candidate.error <= case.question.tolerance


@candidate_rule(
    "model-needs-hardware",
    "network",
    source="CUDA programming guide, arithmetic throughput; https://github.com/vllm-project/vllm/issues/14817",
)
def needs_hardware(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """On a GPU, INT8 arithmetic needs compute capability 6.1, TF32 and BF16 need 8.0, and FP8 needs 8.9.
    Below 8.0 trainers and servers refuse BF16, and PyTorch emulates it more slowly than FP32."""
    precision = candidate.precision
    if not case.on_accelerator or precision in ("fp64", "fp32", "fp16") or has_fast(case.device, precision):
        return None
    if precision in FOUR_BIT or case.workload_as(Network).scheme_of(setting_of(candidate)):
        return None  # They are unpacked where the device cannot compute in them.
    # Weights alone are widened as they are read, and a library that falls back has a rule of its own.
    weight_only = Quantisation.WEIGHT_ONLY in setting_of(candidate).options
    if precision == "int8" and (weight_only or LIBRARIES[candidate.library].quirks.int8_falls_back):
        return None
    if why := why_unsupported(case, precision):
        return None if precision == "bf16" else unsupported(why)  # Nothing refuses BF16 there.
    lowest = first_capability(precision) + "".join(
        f" (not {c})" for c in later_capabilities_without(precision)
    )
    return unsupported(f"{precision} needs a GPU of compute capability {lowest} or later.")


@candidate_rule(
    "model-slow-half",
    "network",
    source=f"{OUR_MEASUREMENTS}; https://github.com/facebookresearch/fairseq/issues/1047",
    fix="Use 16 bits only to save memory.",
)
def slow_half(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """Without 16-bit arithmetic, values are widened one by one. On a GPU, PyTorch and ONNX Runtime sum in
    FP32, which only tensor cores do at speed, so they gain nothing even from a P100's packed FP16."""
    precision, device = candidate.precision, case.device
    if precision not in HALVES or LIBRARIES[candidate.library].quirks.ignores_half_hardware:
        return None
    if not has_fast(device, precision):
        return Verdict(f"This {kind_in_words(device)} has no fast {precision} arithmetic.", "warning")
    if device.features.get("tensor_cores") is False and LIBRARIES[candidate.library].quirks.calls_cudnn:
        return Verdict(
            f"Without tensor cores, this library does its {precision} arithmetic in fp32.", "warning"
        )
    return None


@candidate_rule(
    "gtx16-nan",
    "network",
    source="https://github.com/pytorch/pytorch/issues/58123; https://github.com/ultralytics/yolov5/issues/1866",
    fix="Stay with fp32, or check fp16 on the card with your own model and input.",
)
def gtx16_nan(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """GTX 16 cards and similar ones have compute capability 7.5 but no tensor cores. FP16 through cuDNN
    has given NaNs and black images on them, and is often several times slower than FP32."""
    affected = case.device.capability == (7, 5) and case.device.features.get("tensor_cores") is False
    half_in_cudnn = candidate.precision == "fp16" and LIBRARIES[candidate.library].quirks.calls_cudnn
    if not (affected and half_in_cudnn) or _passed_on_sample(case, candidate):
        return None
    return inaccurate(
        "On Turing cards without tensor cores, fp16 models are known to give NaNs, and to be slow."
    )


@candidate_rule(
    "trained-in-bf16",
    "network",
    source="https://github.com/huggingface/transformers/issues/36822; https://github.com/Tongyi-MAI/Z-Image/issues/14",
    fix="Use bf16 or fp32, or check fp16 with your own model and input.",
)
def trained_in_bf16(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """Nothing in BF16 training keeps activations under FP16's limit of 65504, and many such models give NaNs
    or empty text in FP16. So FP16 is ruled out unless it passed on the user's sample. For a model that is
    widely run in FP16, this is only a warning."""
    model = case.workload_as(Network).model
    if candidate.precision != "fp16" or model.trained_in != "bf16" or _passed_on_sample(case, candidate):
        return None
    if model.runs_in_fp16:
        return Verdict(
            "The model was trained in bf16. It is widely run in fp16, but can overflow.", "warning"
        )
    return inaccurate("The model was trained in bf16, so its activations may overflow fp16 and give NaNs.")


@candidate_rule(
    "overflow-layer",
    "network",
    source=OUR_METHOD,
    fix="`precadvisor tune` keeps such layers in fp32. Or use bf16.",
)
def overflow_layer(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """Where an FP16 trial goes wrong, the model is run again to find the first layer that overflows."""
    if not (trial and trial.overflow_layer):
        return None
    return inaccurate(f"The first layer to overflow is {trial.overflow_layer}.")


@candidate_rule(
    "int8-calibration",
    "network",
    source="ONNX Runtime's quantisation guide; NVIDIA's Model Optimizer guide",
    fix="Check the task's own accuracy afterwards.",
)
def int8_calibration(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """8-bit activations need a range for each tensor: calibrated on a few hundred real inputs, or found anew
    on each call. Neither INT8 nor FP8 is considered unless you ask for it or give a tolerance."""
    way = _runner(case, candidate.library).quantisation(setting_of(candidate))
    network = case.workload_as(Network)
    already_quantised = network.model.stored_in == "int8" or network.scheme_of(setting_of(candidate))
    ready = way is Quantisation.WEIGHT_ONLY or already_quantised
    if candidate.precision not in QUANTISED or ready:
        return None
    if way is Quantisation.DYNAMIC:
        return Verdict("Activations are scaled on each call, so no calibration is needed.")
    message = f"{candidate.precision} needs calibration on a few hundred real inputs."
    if trial and trial.seconds and trial.error is None and case.question.sample:
        message += " Your one input calibrated it, so its error was not measured."
    return Verdict(message)


@answer_rule("weight-only-int8", "network", source="pytorch-labs/gpt-fast, README")
def weight_only(case: Case, outcome: Outcome) -> Verdict | None:
    """Decoding reads every weight for each token, so at small batches bytes decide its time. INT8 weights
    with 16-bit arithmetic nearly halve them, and need neither calibration nor INT8 hardware. They help only
    in a compiled or fused runtime: eager PyTorch is slower with them."""
    network = case.workload_as(Network)
    if case.fit and not (outcome.best and Quantisation.WEIGHT_ONLY in setting_of(outcome.best).options):
        return None
    if not network.decoding or network.is_packed or (case.fit and outcome.fastest("int8") != outcome.best):
        return None
    size = format_bytes(network.weight_bytes("int8"))
    return Verdict(
        f"Each token reads the weights once. Weight-only int8 brings them to {size}, without calibration, "
        "and is faster once the step is compiled.",
        fix=None if outcome.best and outcome.best.precision == "int8" else "Ask with --precision int8.",
    )


@answer_rule("model-memory", "network", source=OUR_METHOD)
def model_memory(case: Case, outcome: Outcome) -> Verdict | None:
    """Weights, activations and, for decoding, the KV cache must fit in the device's memory. Training keeps
    16 bytes for each weight in any precision: the weight, its gradient and Adam's two moments. For a
    language model, the driver or the system keeps some of the memory, and the runtime needs its own."""
    if case.fit:
        return describe_memory_use(case, outcome)
    network, capacity = case.workload_as(Network), usable_memory(case.device)
    precision = outcome.best.precision if outcome.best else "fp16"
    if not capacity or not (network.decoding or network.memory("fp32") > capacity):
        return None
    held = "weights, gradients and Adam's state" if network.training else "weights"
    message = f"In {precision} the {held} take {format_bytes(network.weight_bytes(precision))}"
    if network.decoding:
        message += f" and the KV cache {format_bytes(network.cache_bytes(precision))}"
    if network.memory(precision) <= capacity:
        return Verdict(f"{message}, which fits in {format_bytes(capacity)}.")
    message += f"; with the activations, that does not fit in {format_bytes(capacity)}."
    return Verdict(
        message, "warning", fix="Use a smaller batch or shape, narrower weights or a larger device."
    )


@answer_rule(
    "model-launch-bound",
    "network",
    source=OUR_MEASUREMENTS,
    fix="Use a larger batch, a CUDA graph or TensorRT; then a narrower type can help.",
)
def launch_bound(case: Case, outcome: Outcome) -> Verdict | None:
    """Eager PyTorch spends about 25 µs launching each layer, and more on 16-bit convolutions. Where the GPU
    finishes sooner than that, as with ResNet-50 at batch 1, FP16 is no faster and can be slower."""
    baseline = outcome.baseline
    if not case.on_accelerator or not (baseline and baseline.seconds):
        return None
    if training.graph_pair(case, outcome):  # Then it has been measured.
        return None
    time = modelled_timing(case.workload, setting_of(baseline), case.device)
    if time.calling < (busy := time.launching + time.working):
        return None
    return Verdict(
        f"{setting_of(baseline)} is launch-bound: we estimate that the GPU works for only "
        f"{format_seconds(busy)} of each call, so a narrower type alone gains nothing.",
        fix=None if has_cuda(case.device) else "Use a larger batch; then a narrower type can help.",
    )


@answer_rule("model-assumed", "network", source=OUR_METHOD, fix="Name yours with --model.")
def model_assumed(case: Case, outcome: Outcome) -> Verdict | None:
    """Without a model, a typical one stands in: ResNet-50, BERT-base, or Llama 3.2 1B for decoding."""
    model = case.workload_as(Network).model
    return Verdict(f"No model was given, so {model.name} stands in.") if model.origin == "typical" else None


@answer_rule("model-not-tried", "network", source=OUR_METHOD)
def model_not_tried(case: Case, outcome: Outcome) -> Verdict | None:
    """PyTorch tries a module, and a named model that torchvision, timm or transformers can build without a
    download. The other runtimes try an ONNX file, or an export of those. Anything else is estimated."""
    network = case.workload_as(Network)
    if case.elsewhere or case.question.effort == "estimate":
        return None
    trials = case.trials.values()
    if any(trial.seconds for trial in trials) or not any(c.installed for c in outcome.candidates):
        return None
    if failure := next((t.failure for t in trials if t.failure not in (None, OUT_OF_MEMORY)), None):
        message = f"{network.model.name} did not run in any setting, so nothing here is measured: {failure}"
        return Verdict(message, "error", fix="Check that the model takes this input.")
    reasons = [trial.untried for trial in trials]
    reasons += [network.model.obstacle, *(_runner(case, library.name).obstacle for library in case.libraries)]
    if why := next(filter(None, reasons), None):
        return Verdict(
            f"{network.model.name} was not tried, so its times are estimates: {why}.",
            "warning",
            fix=network.model.weights_hint,
        )
    return None


@candidate_rule(
    "setting-not-tried",
    "network",
    source=OUR_METHOD,
    fix="A --timeout over twice as long may try it.",
)
def setting_not_tried(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """A setting that should take too long for the time left, such as emulated FP16 on a CPU, is estimated."""
    if not (trial and trial.untried and trial.part_reason == "time"):
        return None
    # A trial that had no room on the disk records no timeout, and is made once there is room.
    return Verdict(
        f"Not tried: {trial.untried}.", fix=None if trial.timeout else "Free some disk space and retry."
    )


@candidate_rule(
    "metric-unchecked", "network", source=OUR_METHOD, fix="Ask on the device, with time for a trial."
)
def metric_unchecked(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """Only a trial can give a metric other than l2. Without one, an 8-bit type is ruled out."""
    metric = case.question.metric
    if not (metric and candidate.seconds) or candidate.error is not None or (trial and not trial.finite):
        return None
    message = f"Its {metric.name} error was not measured."
    return inaccurate(message) if candidate.precision in QUANTISED else Verdict(message, "warning")


@answer_rule("model-errors", "network", source=OUR_METHOD)
def model_errors(case: Case, outcome: Outcome) -> Verdict | None:
    """A named model is timed with random weights, which say nothing of the trained one's errors, so those
    stay estimates. An ONNX file is compared with itself, as ONNX Runtime cannot run most models in FP64."""
    model = case.workload_as(Network).model
    if not any(trial.seconds for trial in case.trials.values()):
        return None
    if model.origin == "gguf":
        text = "your text" if case.question.sample else "a short built-in text"
        fix = None if case.question.sample else "Give your own with --input."
        judged = any(trial.error for trial in case.trials.values())
        return Verdict(f"Errors are against the unchanged file, on {text}.", fix=fix) if judged else None
    if not model.has_weights:
        message = "It was timed with random weights, so errors and overflow were not checked."
        return Verdict(message, fix=model.weights_hint or _OWN_MODEL)
    if model.held:
        message = f"Errors are by {case.question.judged_by.name}, on {model.held.judged_on}."
        fix = "Yours can give other errors: give them with --input or sample=."
        return Verdict(message, fix=fix if model.held.built_in else None)
    notes = [f"Errors are against the file's own {model.stored_in} output."] if model.origin == "onnx" else []
    if not any(operand.max_abs for operand in case.question.sample):
        notes.append("The input was synthetic or all zeros. A real one can give other errors, or overflow.")
    return Verdict(" ".join(notes)) if notes else None
