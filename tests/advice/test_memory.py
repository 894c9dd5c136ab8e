"""A model fits, or does not, in the memory that the device really offers."""

import pytest

import precadvisor
from precadvisor.advice.conclude import conclude
from precadvisor.advice.wording import describe
from tests.advice.cases import make_case, rules_of
from tests.advice.test_headline import screen

GIB = 2**30


def decode(model, device, **question):
    return precadvisor.recommend("llm-decode", model=model, device=device, **question)


@pytest.mark.parametrize(
    ("name", "smallest", "largest"),
    [
        ("Apple M2", 8, 24),
        ("MacBook Air M2", 8, 24),
        ("Apple M2 CPU", 8, 24),
        ("M4 Max", 36, 128),
        ("Ryzen AI Max+ 395", 32, 128),
        ("Raspberry Pi 5", 1, 16),
        ("RTX 5060 Ti", 8, 16),
        ("RTX 3080 Laptop", 8, 16),
        ("Arc A770", 8, 16),
    ],
)
def test_the_smallest_size_sold_is_assumed_and_the_first_screen_says_so(name, smallest, largest):
    advice = decode("llama-3.1-8b", name)
    assert advice.device.memory_bytes == smallest * GIB
    assert f"This assumes {smallest} GiB of memory, the smallest size sold." in advice.headline
    assert f"{largest} GiB allows" in screen(advice)


def test_what_a_larger_size_allows_is_what_that_size_is_told():
    assert "16 GiB allows Q8_0 and 24 GiB allows F16" in screen(decode("llama-3.1-8b", "Apple M2"))
    stated = [decode("llama-3.1-8b", f"Apple M2 {size}GB") for size in (8, 16, 24)]
    assert [advice.precision for advice in stated] == ["int4", "int8", "fp16"]
    assert not any("assumes" in advice.headline for advice in stated)


def test_a_cards_usual_edition_and_a_stand_ins_memory_are_stated():
    assert "This assumes 12 GiB of memory." in decode("llama-3.1-8b", "RTX 3060").headline
    assert "8 GiB allows Q4_K_M" in screen(decode("llama-3.1-8b", "RTX 3060"))
    assert "This assumes 24 GiB of memory." in decode("llama-3.1-8b", "RTX 4090 Ti").headline


def test_an_operation_hears_of_the_size_only_where_it_decides():
    assert "assumes" not in precadvisor.recommend("gemm", shape="512x512x512", device="Apple M2").headline
    large = precadvisor.recommend("gemm", shape="40000x40000x40000", device="Apple M2")
    assert "This assumes 8 GiB" in large.headline
    assert "16 or 24 GiB allows" in screen(large)


@pytest.mark.parametrize(
    ("name", "free"), [("M2 Pro 32GB", 22.9e9), ("M2 Max 64GB", 51.5e9), ("Radeon 8060S 128GB", 68.7e9)]
)
def test_an_integrated_gpu_gets_its_systems_default_share(name, free):
    assert make_case("llm-decode", model="qwen3-32b", on=name).fit.free == pytest.approx(free, rel=0.002)


def test_the_first_screen_says_where_the_default_share_decides():
    assert "Linux gives the GPU only 68.7 GB; more allows Q8_0" in screen(
        decode("llama-3.1-70b", "8060S 128GB")
    )
    assert "shared-memory-limit" not in rules_of(decode("llama-3.1-8b", "8060S 128GB"))


def test_a_model_that_needs_two_gpus_is_split_over_them():
    assert decode("llama-3.1-70b", "RTX 3090").best is None
    advice = decode("llama-3.1-70b", "2x RTX 3090")
    assert (advice.library, advice.variant) == ("llama.cpp", "Q4_K_M")
    assert "on 2 × NVIDIA GeForce RTX 3090" in advice.headline
    assert all(" -sm layer -ngl 999 " in code for code in (advice.usage, advice.snippet))
    # The layers run in turn, so the second card adds no speed.
    assert advice.best.seconds == pytest.approx(decode("llama-3.1-70b", "RTX 3090 48GB").best.seconds)


@pytest.mark.parametrize(
    ("model", "device"), [("llama-3.1-8b", "2x RTX 3090"), ("qwen3-32b", "RTX 3090 + GT 1030")]
)
def test_a_second_gpu_that_does_not_help_is_mentioned_and_not_used(model, device):
    advice = decode(model, device)
    assert advice.best == decode(model, "RTX 3090").best
    assert "There are 2 GPUs" in screen(advice)


def test_where_nothing_fits_the_reasons_are_about_memory():
    reasons = describe(decode("llama-3.1-70b", "Apple M2 16GB")).reasons
    assert all("GB" in reason.text for reason in reasons)
    assert reasons


def test_the_unlike_cards_of_a_paste_share_a_model():
    paste = "GPU 0: NVIDIA GeForce RTX 4080 (UUID: GPU-1)\nGPU 1: NVIDIA GeForce RTX 3060 (UUID: GPU-2)\n"
    advice = decode("qwen3-32b", paste)
    assert (advice.variant, advice.device.id) == ("Q4_K_M", "all-gpus")
    assert "llama-server" in advice.snippet


def test_the_headline_gives_the_memory_that_an_integrated_gpu_can_use():
    advice = precadvisor.recommend("gemm", shape="200000x200000x200000", device="M2 Pro 32GB")
    assert "does not fit in 22.9 GB" in advice.headline


def test_a_model_must_fit_in_the_share_that_an_integrated_gpu_can_use():
    def case(shape):
        return make_case("cnn", on="M2 Pro 32GB", shape=shape)

    sizes = ((side, side) for side in range(4096, 2**16, 256))
    between = next(size for size in sizes if case(size).workload.memory("fp16") > 25e9)
    assert case(between).workload.memory("fp16") < 32 * GIB
    assert case(between).nothing_wider_fits
    assert "does not fit in 22.9 GB" in rules_of(conclude(case(between)))["model-memory"].message
