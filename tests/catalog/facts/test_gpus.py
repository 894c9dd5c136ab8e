import json
from itertools import pairwise

import pytest
from pydantic import ValidationError

from precadvisor.catalog.facts.architectures import architecture_names, nearest_capability, rates_of
from precadvisor.catalog.facts.gpus import Product, family_of_name, products, typical_product
from precadvisor.catalog.name_words import read_words, slug
from precadvisor.core.resources import DATABASE, read_toml
from tests.catalog.facts.schemas import gpus as schemas

ROWS = [json.loads(line) for line in (DATABASE / "gpus.jsonl").read_text(encoding="utf-8").splitlines()]


def test_architectures_fit_their_schema():
    table = schemas.Architectures.model_validate(read_toml(DATABASE / "architectures.toml"))
    assert len(table.architecture) == len(architecture_names())
    for exception in table.exception:
        assert set(exception.compute_capabilities) <= set(architecture_names())


def test_products_fit_their_schema():
    for row in ROWS:
        assert schemas.Product.model_validate(row).compute_capability in (None, *architecture_names())
    assert set(schemas.Product.model_fields) == set(Product._fields)


@pytest.mark.parametrize(
    "fault",
    [
        {"clock_mhz": 1.5},
        {"source": ""},
        {"source": "recalled", "confirmed": True},
        {"unconfirmed": ["clock"]},
        {"matrix": {"half": 0.5}},
        {"smss": 3},
        {"architecture": "RDNA 3"},
        {"compute_capability": None},
        {"l2_mib": None},
    ],
)
def test_the_schema_refuses_a_faulty_product(fault):
    with pytest.raises(ValidationError):
        schemas.Product.model_validate(ROWS[0] | fault)


def test_products_have_ids_of_their_own():
    assert len({slug(row["name"]) for row in ROWS}) == len(ROWS)


def test_families_point_at_products():
    table = schemas.Families.model_validate(read_toml(DATABASE / "gpu_families.toml"))
    assert {row.like for row in (*table.families, *table.chips)} <= set(products())
    assert all(before.first <= before.last < after.first for before, after in pairwise(table.chips))
    for capability in architecture_names():
        assert typical_product(capability).compute_capability == capability


def test_a_listed_product_agrees_with_its_family():
    # NVIDIA reused these numbers for a chip of the next generation.
    reused = {"GeForce RTX 3050 A Laptop GPU", "GeForce GTX 745"}
    for product in products("gpu").values():
        family = family_of_name(read_words(product.name).spelling)
        if family and product.name not in reused:
            assert family.like.compute_capability == product.compute_capability, (product.name, family.name)


@pytest.mark.parametrize(
    ("asked", "nearest"), [("8.6", "8.6"), ("8.8", "8.7"), ("10.7", "10.3"), ("14.0", "12.1"), ("2.1", "3.0")]
)
def test_nearest_capability(asked, nearest):
    assert nearest_capability(asked) == nearest


def test_geforce_accumulates_at_half_the_rate_of_the_same_chip_in_a_workstation():
    consumer, professional = rates_of("GeForce RTX 4090", "8.9"), rates_of("RTX 6000 Ada Generation", "8.9")
    assert consumer.matrix["fp16"] == professional.matrix["fp16"] / 2
    assert consumer.matrix["tf32"] == consumer.vector["fp32"]
    assert consumer.matrix["int8"] == professional.matrix["int8"]
