from importlib.metadata import version

import pytest

from tests.fakes.gpu import FakeGpu

ROUND_TRIP = """
from precadvisor.backends.cuda.driver import Allocation, open_driver
driver = open_driver()
driver.activate(0)
memory = Allocation(driver, 6)
memory.write(b"ab\\0cde")
event = driver.call("cuEventCreate", 0)
driver.call("cuEventRecord", event, 0)
driver.route.name, memory.read(), memory.read(3, 2), driver.call("cuEventElapsedTime", event, event)
"""


@pytest.mark.parametrize("cuda_version", [10020, 11040, 12020, 12090, 13000])
def test_the_bindings_are_used_only_on_a_driver_as_new_as_they_are(cuda_version):
    suited = int(version("cuda-bindings").split(".")[0]) <= cuda_version // 1000
    route, *results = FakeGpu(cuda_version=cuda_version).evaluate(ROUND_TRIP)
    assert route == ("cuda-bindings" if suited else "ctypes")
    assert results == [b"ab\0cde", b"cd", 0]


def test_ctypes_stands_in_for_missing_bindings():
    route, content, *_ = FakeGpu().evaluate("import sys\nsys.modules['cuda'] = None" + ROUND_TRIP)
    assert (route, content) == ("ctypes", b"ab\0cde")


@pytest.mark.parametrize("use_bindings", [True, False])
def test_a_status_becomes_an_exception(use_bindings):
    errors = FakeGpu(fail={"cuCtxSynchronize": 999}, free_bytes=1).evaluate(f"""
from precadvisor.backends.cuda.driver import Allocation, Driver
driver, errors = Driver(use_bindings={use_bindings}), []
for action in (driver.synchronize, lambda: Allocation(driver, 2)):
    try:
        action()
    except Exception as error:
        errors.append(repr(error))
errors
""")
    assert errors == [
        "CudaError('cuCtxSynchronize failed with CUDA_ERROR_UNKNOWN (999)')",
        "MemoryError('the GPU is out of memory')",
    ]


PREPARED_CALLS = """
from ctypes import c_uint64
from precadvisor.backends.cuda.driver import Allocation, CurrentDevice, Launch, open_driver
from precadvisor.backends.cuda.row_copy import RowCopy, Rows
from precadvisor.core.resources import PROBES
driver, errors = open_driver(), []
driver.activate(1)
with CurrentDevice(driver, 0):
    kernel = driver.kernel(driver.load_module((PROBES / "gpu" / "utilities.ptx").read_text()), "copy")
    source, copied, padded = (Allocation(driver, 16) for _ in range(3))
    source.write(b"abcdefghijklmnop")
    padded.write(b"." * 16)
    launch = Launch(driver, kernel, [1], [1], c_uint64(), c_uint64())
    launch(2**40, source.address, copied.address)
    RowCopy(Rows(1, 4), Rows(padded.address, 5), 2, 3)(2**40, 0, source.address)
try:
    launch()  # The other GPU is current again.
except Exception as error:
    errors.append(error.code)
driver.route.name, copied.read(), padded.read(), errors
"""


@pytest.mark.parametrize(("cuda_version", "route"), [(11040, "ctypes"), (13000, "cuda-bindings")])
def test_both_routes_launch_copy_rows_and_restore_the_current_device(cuda_version, route):
    results = FakeGpu(cuda_version=cuda_version, count=2).evaluate(PREPARED_CALLS)
    assert results == (route, b"abcdefghijklmnop", b"bc...fg...jk....", [1])
