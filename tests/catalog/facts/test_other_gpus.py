import re

import pytest

from precadvisor.catalog.cpu_names import find_cpu
from precadvisor.catalog.facts.gpus import products
from precadvisor.catalog.facts.other_gpus import architectures
from precadvisor.catalog.gpu_models import product_gpu
from precadvisor.core.resources import DATABASE, read_toml
from tests.catalog.facts.schemas import other_gpus as schemas


def test_the_architectures_fit_their_schema():
    table = schemas.Architectures.model_validate(read_toml(DATABASE / "other_architectures.toml"))
    assert all(products()[row.like].architecture == row.name for row in table.architecture)
    assert set(table.code_names.values()) <= {product.gfx_target for product in products().values()}


def test_the_products_fit_their_architectures():
    for product in (product for product in products().values() if product.architecture):
        gfx_pattern = architectures()[product.architecture].gfx or ""
        assert re.fullmatch(gfx_pattern, product.gfx_target or ""), product
        assert product.cpu is None or find_cpu(product.cpu).name == product.cpu
    ids = [pci for product in products().values() for pci in product.pci_ids]
    assert len(set(ids)) == len(ids)


@pytest.mark.parametrize(
    ("name", "precision", "unit", "published"),
    [
        ("AMD Radeon RX 7900 XTX", "fp16", "matrix", 122.8),
        ("AMD Radeon RX 6700 XT", "fp16", "vector", 26.43),
        ("AMD Radeon RX 9070 XT", "fp16", "vector", 97.32),
        ("AMD Instinct MI300X", "fp8", "matrix", 2614.9),
        ("AMD Instinct MI210", "bf16", "matrix", 181.0),
        ("AMD Instinct MI100", "fp16", "matrix", 184.6),
        ("Intel Arc Pro B60", "int8", "matrix", 197),
        ("Apple M2 Max 38-core GPU", "fp32", "vector", 13.6),
    ],
)
def test_peaks_are_the_published_ones(name, precision, unit, published):
    peak = product_gpu(products()[name]).peak(precision, unit)
    assert peak.ops_per_second == pytest.approx(published * 1e12, rel=0.01)
