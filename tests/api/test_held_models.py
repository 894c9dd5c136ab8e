"""A pipeline, a SentenceTransformer, a folder or a Hub id is raced on raw inputs, and the pick drops in."""

import http.server
import json
import os
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import precadvisor
from precadvisor import BadInput, NoAnswer
from precadvisor.advice.plan import plan_trials
from precadvisor.api.question import parse_question
from precadvisor.core.trial import Trial
from precadvisor.trials.generated import judge_generated
from precadvisor.trials.metrics import Compared
from precadvisor.workloads.held.hub import hub_folder
from precadvisor.workloads.models.weight_files import tensors_in
from tests.advice.cases import advise, make_case, rules_of
from tests.optional import require, require_module

pytestmark = [pytest.mark.timeout(600), pytest.mark.filterwarnings("error:precadvisor")]
UNTRIED = {"effort": "estimate", "device": "cpu"}
TOKENIZER_OUTPUTS = ("input_ids", "token_type_ids", "attention_mask")
WITHOUT_SOCKETS = """
import sys
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        print("OPENED", arguments)
        raise OSError("no connection is allowed")
sys.addaudithook(refuse)
"""


@pytest.fixture
def tiny():
    for name in ("torch", "transformers", "PIL"):
        require_module(name)
    from tests import held_models

    return held_models


@pytest.fixture
def classifier(tiny, tmp_path):
    return tiny.transformers.pipeline("text-classification", tiny.bert(tmp_path / "bert"), device="cpu")


def downloaded(hub_id):
    """Return the folder of a small pretrained model, fetched as --download does."""
    try:
        return str(hub_folder(hub_id, download=True, with_weights=True))
    except BadInput as error:
        return require(False, f"the Hugging Face Hub ({error})")


def scores(results):
    return [(row["label"], pytest.approx(row["score"], abs=1e-4)) for row in results]


def calls_of_its_layers(network, work):
    """Return how often the network's own first layer runs during the work, once it has run before."""
    calls = []
    hook = network.get_input_embeddings().register_forward_hook(lambda *_: calls.append(1))
    network(**dict.fromkeys(TOKENIZER_OUTPUTS, network.dummy_inputs["input_ids"] * 0 + 1))
    calls.clear()
    work()
    hook.remove()
    return len(calls)


def test_minilm_is_raced_in_every_runtime_and_drops_in(tiny, tmp_path):
    for name in ("sentence_transformers", "onnxruntime", "openvino"):
        require_module(name)
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(downloaded("sentence-transformers/all-MiniLM-L6-v2"), device="cpu")
    advice = precadvisor.recommend(model=model, sample=tiny.TEXTS, device="cpu", timeout=300)
    timed = {each.library for each in advice.candidates if each.error_evidence == "measured"}
    assert (advice.metric, timed) == ("cosine", {"torch", "onnxruntime", "openvino"})
    wanted = model.encode(tiny.FRESH)
    for fast in (advice.apply(model), precadvisor.load(advice.save(tmp_path / "fast"), into=model)):
        assert type(fast) is SentenceTransformer
        assert (fast.encode(tiny.FRESH) * wanted).sum(axis=1).min() > 0.99
        assert fast.encode("good", output_value="token_embeddings").shape == (3, 384)
    assert np.array_equal(model.encode(tiny.FRESH), wanted)


def test_a_pipeline_gets_another_runtime_and_its_saved_folder_goes_back_in(tiny, classifier, tmp_path):
    require_module("onnxruntime")
    wanted = scores(classifier(tiny.FRESH))
    advice = precadvisor.recommend(
        model=classifier, sample=tiny.TEXTS, libraries="onnxruntime", precisions="fp32", **UNTRIED
    )
    fast = advice.apply(classifier)
    assert (advice.metric, type(fast), type(fast.model)) == ("top1", type(classifier), type(classifier.model))
    assert scores(fast(tiny.FRESH)) == scores(fast(tiny.FRESH, batch_size=2)) == wanted
    assert calls_of_its_layers(fast.model, lambda: fast(tiny.TEXTS)) == 0  # New lengths are not compared.

    # What the build does not cover runs the network's own code, and so does a pickled copy.
    batch = classifier.tokenizer(tiny.FRESH, padding=True, return_tensors="pt")
    assert pickle.loads(pickle.dumps(fast.model))(**batch).logits.shape == (3, 2)
    assert len(fast.model(**batch, output_hidden_states=True).hidden_states) == 2
    assert fast.model(**batch, labels=tiny.torch.zeros(3).long()).loss > 0

    saved, other = advice.save(tmp_path / "fast"), tiny.bert(tmp_path / "other", seed=1)
    with pytest.raises(NoAnswer, match="does not have the weights"):
        advice.apply(tiny.transformers.pipeline("text-classification", other, device="cpu"))
    with pytest.raises(BadInput, match="not saved for a ViT"):
        precadvisor.load(saved, into=tiny.transformers.pipeline("image-classification", tiny.vit(tmp_path)))
    classifier.model = precadvisor.load(saved)
    assert scores(classifier(tiny.FRESH)) == wanted
    with pytest.raises(TypeError, match="takes input_ids"):
        classifier.model(**batch, output_hidden_states=True)


def test_an_applied_pipeline_follows_a_later_edit_of_the_weights(tiny, classifier):
    advice = precadvisor.recommend(model=classifier, libraries="torch", precisions="fp32", **UNTRIED)
    fast = advice.apply(classifier)
    before = fast(tiny.FRESH)
    with tiny.torch.no_grad():
        classifier.model.classifier.weight.neg_()
    with pytest.warns(RuntimeWarning, match="accurate version"):
        assert scores(fast(tiny.FRESH)) == scores(classifier(tiny.FRESH)) != scores(before)


def test_a_network_with_weight_norm_is_raced_and_left_as_it_was(tiny, classifier):
    tiny.torch.nn.utils.parametrizations.weight_norm(classifier.model.classifier)
    wanted = scores(classifier(tiny.FRESH))
    advice = precadvisor.recommend(model=classifier, libraries="torch", precisions="fp32", **UNTRIED)
    assert scores(advice.apply(classifier)(tiny.FRESH)) == scores(classifier(tiny.FRESH)) == wanted


def test_a_cross_encoder_is_judged_by_its_scores(tiny, tmp_path):
    require_module("sentence_transformers")
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(tiny.bert(tmp_path, num_labels=1), device="cpu")
    pairs = list(zip(tiny.TEXTS, tiny.FRESH, strict=True))
    advice = precadvisor.recommend(model=model, sample=pairs, libraries="torch", precisions="fp32", **UNTRIED)
    assert (advice.metric, advice.workload["batch"]) == ("l2", 3)
    assert advice.apply(model).predict(pairs[1:]) == pytest.approx(model.predict(pairs[1:]), abs=1e-5)


def test_whisper_is_judged_through_generate_and_saved(tiny, tmp_path):
    require_module("openvino")
    folder = downloaded("openai/whisper-tiny")
    limits = {"libraries": "openvino", "precisions": "fp32", "device": "cpu", "timeout": 300}
    advice = precadvisor.recommend(model=folder, batch=1, **limits)
    assert (advice.metric, advice.best.evidence, advice.best.error) == ("tokens", "measured", 0)
    pipe = tiny.transformers.pipeline("automatic-speech-recognition", folder, device="cpu", num_beams=1)
    sound = np.random.default_rng(0).normal(0, 0.02, 8000).astype(np.float32)
    wanted = pipe(sound)
    fast, own_runs = advice.apply(pipe), []
    with tiny.torch.nn.modules.module.register_module_forward_hook(lambda layer, *_: own_runs.append(layer)):
        assert fast(sound) == wanted
    assert {"WhisperDecoderLayer", "WhisperEncoderLayer"} & {type(x).__name__ for x in own_runs} == {
        "WhisperDecoderLayer"
    }
    pipe.model = precadvisor.load(advice.save(tmp_path / "fast"))
    assert pipe(sound) == wanted
    features = pipe.feature_extractor(sound, sampling_rate=16000, return_tensors="pt").input_features
    module = tiny.transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    for sample in (features, [sound], None):
        assert parse_question(model=module, sample=sample).workload.model.generates


def test_a_generating_pipeline_runs_in_the_picks_type(tiny, tmp_path):
    pipe = tiny.transformers.pipeline("text-generation", tiny.gpt2(tmp_path), device="cpu", max_new_tokens=4)
    advice = precadvisor.recommend(model=pipe, sample=tiny.TEXTS, precisions="bf16", **UNTRIED)
    seen, fast = [], advice.apply(pipe)
    assert calls_of_its_layers(fast.model, lambda: seen.extend(fast("a dog"))) == 0
    assert seen[0]["generated_text"].startswith("a dog")
    with pytest.raises(BadInput, match="leave metric out"):
        parse_question(model=pipe, metric="l2")
    saved = precadvisor.load(advice.save(tmp_path / "fast"), into=pipe)
    assert saved("a dog", do_sample=False) == fast("a dog", do_sample=False)


def test_generate_falls_back_where_it_overflows_and_after_an_edit(tiny, tmp_path):
    net = tiny.transformers.AutoModelForCausalLM.from_pretrained(tiny.gpt2(tmp_path))
    prompt = {"input_ids": tiny.torch.tensor([[5, 6, 7]]), "max_new_tokens": 3}
    net.lm_head.weight.detach().mul_(1e6)
    advice = precadvisor.recommend(model=net, sample=tiny.TEXTS, precisions="fp16", **UNTRIED)
    fast = advice.apply(net)
    with pytest.warns(RuntimeWarning, match="infinity or NaN"):
        assert fast.generate(**prompt).equal(before := net.generate(**prompt))
    net.lm_head.weight.detach().neg_()
    with pytest.warns(RuntimeWarning, match="weights have been edited"):
        assert fast.generate(**prompt).tolist() == net.generate(**prompt).tolist() != before.tolist()


def test_an_encoder_in_another_runtime_takes_any_length_and_is_saved(tiny, tmp_path):
    require_module("onnxruntime")
    folder, limits = tiny.t5(tmp_path / "t5"), {"libraries": "onnxruntime", "precisions": "fp32"}
    advice = precadvisor.recommend(model=folder, sample=tiny.TEXTS, device="cpu", timeout=120, **limits)
    assert (advice.library, advice.best.evidence, advice.best.error) == ("onnxruntime", "measured", 0)
    net, saved = tiny.transformers.AutoModelForSeq2SeqLM.from_pretrained(folder), tmp_path / "fast"
    batch = tiny.tokenizer()(tiny.FRESH, padding=True, return_tensors="pt", return_token_type_ids=False)
    options = {"return_dict_in_generate": True, "output_logits": True, "num_beams": 2, **batch}
    wanted = net.generate(**options)
    for fast in (advice.apply(net), precadvisor.load(advice.save(saved))):
        tiny.torch.testing.assert_close(fast.generate(**options).logits, wanted.logits, atol=1e-4, rtol=0)
        assert len(fast.generate(**options, output_hidden_states=True).encoder_hidden_states) == 2
    assert not any("import precadvisor" in x or "from precadvisor" in x for x in (saved / "run.py").open())


def said_about(model, trials, rule, on="Zen 4", **keywords):
    """Return the message of a rule in the answer from made-up trials, or "" if it is silent."""
    finding = rules_of(advise(None, trials, model=model, on=on, **keywords)).get(rule)
    return finding.message if finding else ""


def test_the_answer_says_why_a_runtime_was_not_tried(tiny, classifier, tmp_path):
    trials, t5 = {"torch fp32": Trial(1, error=0.0)}, tiny.t5(tmp_path / "t5")
    assert said_about(classifier, trials, "runtime-left-out").endswith("takes only one: TVM.")
    assert not said_about(classifier, trials, "runtime-left-out", installed=["torch"])
    assert "no other runtime" in said_about(tiny.gpt2(tmp_path / "gpt2"), trials, "runtime-left-out")
    assert "only the encoder" in said_about(t5, trials, "runtime-left-out")
    assert "no other runtime" in said_about(t5, trials, "runtime-left-out", on="H200")
    assert {plan.setting.library for plan in plan_trials(make_case(None, model=t5))} == {"torch"}
    untried = advise(None, trials, model=t5, on="Zen 4").candidates
    assert max(each.speedup or 0 for each in untried) < 2  # Their estimates follow the trial.
    assert "int8" in said_about(classifier, trials, "int8-not-tried")
    assert not said_about(classifier, trials, "int8-not-tried", tolerance=0.02)


def test_generated_tokens_are_judged_by_edits_and_by_luck():
    tokens, leads = np.array([[5, 6, 7, 8, -1]]), np.array([3, 0.05, 2, 4])

    def judged(other_tokens, other_leads):
        return judge_generated([Compared([tokens, leads], [np.array(other_tokens), np.array(other_leads)])])

    assert judged([[5, 7, 8]], [3, 1, 1]).error == 1 / 4
    assert (judged(tokens, leads).error, judged(tokens, leads).likely_error) == (0, 0)
    # Half of the leads are under 2, so a shift of 0.04 against the leader changes one step in 100. Half of
    # the shifts go that way, and a change costs 2.5 of the 4 tokens.
    assert judged(tokens, leads - 0.04).likely_error == pytest.approx(0.01 / 2 * 2.5)
    assert not judged(tokens, leads * np.nan).finite


@pytest.mark.parametrize(("noise", "passes"), [(1e-4, True), (0.1, False)])
def test_three_equal_texts_do_not_hide_a_setting_that_changes_others(noise, passes):
    random, tokens = np.random.default_rng(0), np.arange(20)[None]
    verdicts = []
    for _ in range(50):  # With noise of 0.1, a step changes once in 75, and so does one text in four.
        leads = random.exponential(3, (3, 20))
        noisy = leads + random.normal(0, noise, leads.shape)
        samples = [Compared([tokens, a], [tokens, np.abs(b)]) for a, b in zip(leads, noisy, strict=True)]
        verdicts.append(judge_generated(samples).likely_error <= 0.01)
    assert set(verdicts) == {passes}


@pytest.fixture
def hub(tiny, tmp_path):
    """A cache that holds me/vit, and a stand-in for the Hub that has nothing and lists its requests."""
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

        def do_HEAD(self):
            self.do_GET()

        def log_message(self, *arguments):
            pass

    repository = tmp_path / "cache" / "models--me--vit"
    folder = tiny.vit(repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {
            name: value for name, value in os.environ.items() if not name.startswith(("HF_", "CI"))
        }
        environment |= {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(repository.parent), "no_proxy": "*"}
        environment["HF_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"

        def run(*arguments, prelude=WITHOUT_SOCKETS):
            program = f"{prelude}\nfrom precadvisor.cli import main\nmain()"
            command = [sys.executable, "-c", program, "recommend", *map(str, arguments)]
            return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)

        yield run, requests, folder
        server.shutdown()


def test_no_connection_is_opened_without_download(tiny, hub, tmp_path):
    from PIL import Image

    (run, requests, folder), saved = hub, tmp_path / "fast"
    image = Image.fromarray(np.random.default_rng(0).integers(0, 255, (50, 70, 3), np.uint8))
    image.save(tmp_path / "a.png")
    limits = "--device", "cpu", "--library", "torch", "--precision", "fp32", "--timeout", 120
    cached = run("--model", "me/vit", "--input", tmp_path / "a.png", "--save", saved, "--json", *limits)
    assert json.loads(cached.stdout)["best"]["error_data"] == "sample", cached.stderr
    missing = run("--model", "me/other-7b")
    assert (missing.returncode, missing.stdout) == (2, "")
    assert "--download" in missing.stderr
    assert "14.0 GB" in missing.stderr
    assert requests == []

    assert "could not be downloaded" in run("--model", "me/other", "--download", prelude="").stderr
    assert any("me/other" in path for path in requests)
    pipe = tiny.transformers.pipeline("image-classification", folder, device="cpu")
    assert scores(precadvisor.load(saved, into=pipe)(image)) == scores(pipe(image))


def _edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def _as_pickle(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")


def _with_own_code(folder):
    _edit(folder / "config.json", architectures=["Own"], auto_map={"AutoModel": "own.Own"})


def _with_own_module(folder):
    (folder / "modules.json").write_text(json.dumps([{"type": "own.Pooling", "path": ""}]))


def _with_remote_kernel(folder):
    _edit(folder / "config.json", attn_implementation="someone/kernel")


def _with_remote_backbone(folder):
    _edit(folder / "config.json", backbone="someone/backbone")


def _with_another_layer(folder):
    _edit(folder / "config.json", num_hidden_layers=2)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (_as_pickle, "pickle is never loaded"),
        (_with_own_code, "own code is never run"),
        (_with_own_module, "code of its own"),
        (_with_remote_kernel, "code or weights elsewhere"),
        (_with_remote_backbone, "code or weights elsewhere"),
        (_with_another_layer, "lack some weights"),
    ],
)
def test_a_folder_that_is_not_safe_or_whole_is_only_sized(tiny, tmp_path, change, reason):
    require_module("sentence_transformers")
    folder = Path(tiny.bert(tmp_path / "bert"))
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    change(folder)
    model = parse_question(model=folder, sample=tiny.TEXTS).workload.model
    assert not model.has_weights
    assert reason in model.weights_hint
    assert not (tmp_path / "ran").exists()


def test_a_named_device_needs_only_the_config(tiny, tmp_path):
    model = parse_question(model=tiny.bert(tmp_path), sample=tiny.TEXTS, device="T4").workload.model
    assert (model.origin, model.has_weights) == ("config", False)


def test_a_named_device_downloads_only_the_config_and_the_headers(tiny, tmp_path, monkeypatch):
    import huggingface_hub

    downloaded("sentence-transformers/all-MiniLM-L6-v2")  # It skips if the Hub cannot be reached.
    hub_id = "cross-encoder/ms-marco-MiniLM-L6-v2"
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    for download in (True, False):  # The second time, the headers are already there.
        model = parse_question(model=hub_id, device="T4", download=download).workload.model
        assert (model.name, model.parameters) == ("ms-marco-MiniLM-L6-v2", pytest.approx(22.7e6, rel=0.02))
    tensors = {x.name: x for x in tensors_in(hub_folder(hub_id, download=False, with_weights=False))}
    assert tensors["classifier.weight"].bytes == 4 * 384
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) < 1e6
    assert "--download" in parse_question(model=hub_id, device="cpu").workload.model.weights_hint


def test_a_language_models_folder_is_decoded_with_its_own_weights_on_a_text(tiny, tmp_path):
    question = parse_question("llm-decode", model=tiny.gpt2(tmp_path), shape=40)
    assert question.workload.model.has_weights
    assert (question.sample[0].shape, question.judged_by.name) == ((1, 40), "kl")


def test_a_diffusers_folder_is_sized_and_a_variant_counts_once(tiny, tmp_path):
    from safetensors.numpy import save_file

    (tmp_path / "model_index.json").write_text("{}")
    for name in ("unet/weights.safetensors", "unet/weights.fp16.safetensors", "vae/weights.fp16.safetensors"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        save_file({"conv.weight": np.zeros((8, 4, 3, 3), np.float32)}, tmp_path / name)
    (tmp_path / "unet" / "config.json").write_text('{"_diffusers_version": "0.30"}')
    for folder, parameters in ((tmp_path, 576), (tmp_path / "unet", 288)):
        work = parse_question(model=folder).workload
        assert (work.name, work.model.parameters) == ("cnn", parameters)


def test_raw_inputs_are_read_from_files(tiny, classifier, tmp_path):
    from scipy.io import wavfile

    from precadvisor.workloads.held.raw_inputs import AUDIO, read_raw

    (tmp_path / "lines.txt").write_text("a cat\n\nthe dog ran\n")
    question = parse_question(model=classifier, sample=[str(tmp_path / "lines.txt"), "good"])
    assert question.workload.model.held.judged_on == "your 3 texts"
    wavfile.write(tmp_path / "a.wav", 8000, np.full((800, 2), 16384, np.int16))
    [sound] = read_raw(tmp_path / "a.wav", AUDIO, 16000)
    assert (sound.shape, sound[800]) == ((1600,), pytest.approx(0.5, abs=0.01))
    for sample, message in (([], "no texts"), ("absent.txt", "cannot read"), ([None], "does not take")):
        with pytest.raises(BadInput, match=message):
            parse_question(model=classifier, sample=sample)
