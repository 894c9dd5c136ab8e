"""Cloud instances resolve to their GPUs."""

import pytest

import precadvisor
from precadvisor import BadInput
from precadvisor.catalog.facts.instances import instances
from precadvisor.catalog.targets import resolve_name


@pytest.mark.parametrize(
    ("name", "count", "gpu"),
    [
        ("g5.xlarge", 1, "A10G"),
        ("AWS ml.g5.12xlarge", 4, "A10G"),
        ("p4de.24xlarge", 8, "A100-SXM4-80GB"),
        ("a2-highgpu-2g", 2, "A100-SXM4-40GB"),
        ("g2-standard-8", 1, "L4"),
        ("Standard_NC4as_T4_v3", 1, "T4"),
        ("Colab T4", 1, "T4"),
        ("Google Colab Pro (A100 GPU)", 1, "A100-SXM4-40GB"),
    ],
)
def test_an_instance_has_its_gpus(name, count, gpu):
    assert [device.name.endswith(gpu) for device in resolve_name(name).profile.devices] == [True] * count


def test_every_row_names_one_product_and_says_if_it_is_unconfirmed():
    for instance in instances().values():
        target = resolve_name(instance.name)
        [note] = [finding for finding in target.findings if finding.rule == "device-assumed"]
        assert len(target.profile.devices) == instance.count
        assert ("unconfirmed" in (note.fix or "")) != instance.confirmed


def test_an_instances_cards_add_their_memory():
    assert precadvisor.recommend(model="llama-3.1-70b", device="g5.xlarge").best is None
    assert "-sm layer" in precadvisor.recommend(model="llama-3.1-70b", device="g5.12xlarge").usage


@pytest.mark.parametrize(
    ("name", "message"),
    [("g5.xlarg", "nearest cloud instances are g5.xlarge"), ("banana", "'banana'; `precadvisor devices`")],
)
def test_a_suggestion_is_made_only_if_it_is_close(name, message):
    with pytest.raises(BadInput, match=message):
        resolve_name(name)
