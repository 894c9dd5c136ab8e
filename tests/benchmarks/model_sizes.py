"""Our count of a language model's weights, against the count of transformers or a published size.

    python -m tests.benchmarks.model_sizes [FOLDER]

Without a folder, every causal model of transformers is built from its default config, with no weights. A
folder holds configs as OWNER--NAME_config.json, and published.json, which gives each checkpoint's bytes.
"""

import json
import sys
import tempfile
import warnings
from pathlib import Path

from precadvisor import BadInput
from precadvisor.api.question import parse_question

WITHIN = 0.05


def built_by_transformers(folder):
    import torch
    import transformers
    from transformers.models.auto import modeling_auto as auto

    transformers.logging.set_verbosity_error()
    encoders = {*auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, *auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES}
    for kind, name in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items():
        try:
            config = transformers.AutoConfig.for_model(kind, architectures=[name])
            if kind in encoders or getattr(config, "is_encoder_decoder", False):
                continue
            with torch.device("meta"):
                model = transformers.AutoModelForCausalLM.from_config(config)
        except Exception:  # Some defaults are incomplete, and some models need other packages.
            continue
        config.to_json_file(path := folder / f"{kind}_config.json")
        yield path, sum(weights.numel() for weights in model.parameters()), weights_of


def published(folder):
    sizes = json.loads((folder / "published.json").read_text())
    return [(folder / f"{name}_config.json", size, bytes_of) for name, size in sizes.items()]


def weights_of(model):
    return model.structure.parameters


def bytes_of(model):
    if model.trained_in == "fp32" and not model.structure.scheme:
        return 4 * model.structure.parameters
    return model.structure.stored_bytes(lambda matrix: matrix.bits)


def verdict(path, size, size_of):
    try:
        model = parse_question("llm-decode", model=path, shape=1).workload.model
    except BadInput as error:
        return "refused", str(error)
    ratio, uncertainty = size_of(model) / size, model.structure.uncertainty
    grade = "unsure" if uncertainty else "right" if abs(ratio - 1) <= WITHIN else "wrong"
    return grade, f"{ratio:.3f} of {size:.3g}; {uncertainty or ''}"


def main():
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        cases = published(Path(sys.argv[1])) if sys.argv[1:] else built_by_transformers(Path(scratch))
        grades = []
        for path, size, size_of in cases:
            grade, detail = verdict(path, size, size_of)
            grades.append(grade)
            if grade != "right":
                print(f"{grade:8}{path.name.removesuffix('_config.json'):28} {detail}", flush=True)
    print({grade: grades.count(grade) for grade in ("right", "unsure", "wrong", "refused")})


if __name__ == "__main__":
    main()
