"""Every library must compute the same thing, edges and all, in the precision that it claims."""

import numpy as np
import pytest

from precadvisor.core.precisions import PRECISIONS, QUANTISED
from precadvisor.core.setting import Setting
from precadvisor.libraries import LIBRARIES
from precadvisor.runners.base import TrialInputs
from precadvisor.runners.matrix_options import Sums
from precadvisor.workloads.gemm import Gemm
from tests.libraries.cases import (
    allowed_error,
    local_device,
    open_memory,
    pairings,
    require_library,
    supported_settings,
)
from tests.references import reference, relative_error


@pytest.mark.parametrize(("workload", "library", "kind"), pairings())
def test_output_matches_the_definition(workload, library, kind, tmp_path):
    require_library(library, kind)
    memory = open_memory(local_device(kind))
    rng = np.random.default_rng(1)
    operands = [rng.standard_normal(shape) for shape in workload.operand_shapes]
    wanted = memory.upload(reference(workload, *operands))

    errors = {}
    runner = LIBRARIES[library].runner(workload, memory.device)
    for setting in supported_settings(workload, library, memory.device):
        precision, variant = setting.precision, setting.variant
        scales = [
            PRECISIONS[precision].largest / np.abs(x).max() if precision in QUANTISED else 1 for x in operands
        ]
        stored = "fp32" if precision == "tf32" else precision
        arrays = [memory.cast(memory.upload(x), stored, s) for x, s in zip(operands, scales, strict=True)]
        runner.build(setting, (), tmp_path)
        runner.preload(setting, memory)  # The worker would hide its errors.
        run = runner.prepare(setting, TrialInputs(arrays, memory, tmp_path))
        run.activate()
        run.call()
        output = run.output(run.call())  # A second call must find its buffers as the first did.
        memory.synchronize()
        assert output.size == wanted.size
        errors[precision, variant] = memory.compare(output, wanted, 1 / np.prod(scales), 0).error

    wrong = {key: e for key, e in errors.items() if e is None or e > allowed_error(workload, key[0])}
    assert not wrong
    # A 16-bit type that was silently promoted would be too accurate.
    assert all(error > 1e-5 for (precision, _), error in errors.items() if PRECISIONS[precision].bytes <= 2)


@pytest.mark.gpu
def test_half_sums_work_although_only_old_gpus_and_geforces_are_offered_them():
    gemm, setting, memory = (
        Gemm((64, 80, 96)),
        Setting("cublas", "fp16", (Sums.HALF,)),
        open_memory(local_device("gpu")),
    )
    runner, names = LIBRARIES["cublas"].runner(gemm, memory.device), {}
    exec(str(runner.snippet(setting, "python")), names)
    wanted = reference(gemm, names["a"], names["b"])
    operands = [memory.cast(memory.upload(names[name]), "fp16", 1) for name in "ab"]
    run = runner.prepare(setting, TrialInputs(operands, memory))
    assert memory.compare(run.output(run.call()), memory.upload(wanted), 1, 0).error < 3e-3
    assert relative_error(names["c"], wanted) < 3e-3
