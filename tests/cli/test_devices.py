import json

import pytest

from precadvisor.catalog.facts.gpus import products
from precadvisor.cli.devices import devices
from precadvisor.core.errors import BadInput
from tests.catalog.smi_samples import LIST


def listed(capsys, text):
    devices(text, as_json=True)
    return json.loads(capsys.readouterr().out)


def test_without_text_it_lists_every_product_with_its_source(capsys):
    gpus = [device for device in listed(capsys, None)["devices"] if device["kind"] == "gpu"]
    assert [gpu["source"] for gpu in gpus] == [product.source for product in products("gpu").values()]


def test_it_searches_by_part_of_a_name_or_by_words(capsys):
    assert {device["id"] for device in listed(capsys, "4090")["devices"]} == {
        "rtx-4090",
        "rtx-4090-d",
        "rtx-4090-laptop",
    }
    assert {device["compute_capability"] for device in listed(capsys, "pascal tesla")["devices"]} == {
        "6.0",
        "6.1",
    }


def test_it_finds_cpus(capsys):
    assert {device["kind"] for device in listed(capsys, "graviton")["devices"]} == {"cpu"}


def test_it_shows_what_a_file_or_a_missing_product_resolves_to(capsys, tmp_path):
    (tmp_path / "gpus.txt").write_text(LIST)
    assert len(listed(capsys, str(tmp_path / "gpus.txt"))["devices"]) == 2
    assert [finding["rule"] for finding in listed(capsys, "RTX 4090 Ti")["findings"]] == ["device-family"]


def test_the_table_grades_its_figures(capsys):
    devices("Tesla K")
    rows = [
        line for line in capsys.readouterr().out.splitlines() if line.startswith(("Tesla K40", "Tesla K80"))
    ]
    assert [row.split()[-1] for row in rows] == ["estimated", "estimated*"]


def test_an_unknown_name_gets_the_nearest():
    with pytest.raises(BadInput, match="nearest names are Jetson AGX Xavier"):
        devices("xavir")
