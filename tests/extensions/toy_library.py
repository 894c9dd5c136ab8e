"""A library that is one file, with a build step. It runs a gemm, and an ONNX model that is one product."""

import os

from precadvisor.backends.arrays import from_numpy, to_numpy
from precadvisor.core.precisions import PRECISIONS
from precadvisor.core.trial import Installation
from precadvisor.runners.base import Library, Run, Runner
from precadvisor.runners.network import NetworkRunner
from precadvisor.runners.operation import OperationRunner


class _Toy(Runner):
    def build(self, setting, operands, folder):
        with open(os.environ["TOY_BUILD_LOG"], "a") as log:
            print(self.family, setting.precision, file=log)

    def snippet(self, setting, language):
        return f"print('toy {setting.precision}')"


class _Gemm(_Toy, OperationRunner):
    family = "gemm"

    def build_key(self, setting, data):
        return "a product"

    def build(self, setting, operands, folder):
        super().build(setting, operands, folder)
        (folder / "kernel").write_text("lambda a, b: a @ b")

    def prepare(self, setting, given):
        kernel, (a, b) = eval((given.build / "kernel").read_text()), map(to_numpy, given.operands)
        return Run(lambda: kernel(a, b), from_numpy)


class _Network(_Toy, NetworkRunner):
    precisions = ("fp32", "fp16")

    def can_try(self, setting):
        return bool(self.workload.model.path)

    def build_key(self, setting, data):
        return self.workload.model.digest

    def build(self, setting, operands, folder):
        import numpy as np
        import onnx

        super().build(setting, operands, folder)
        [weights] = map(onnx.numpy_helper.to_array, onnx.load(self.workload.model.path).graph.initializer)
        np.save(folder / "weights.npy", weights.astype(PRECISIONS[setting.precision].type_name))

    def prepare(self, setting, given):
        import numpy as np

        weights, [(_, x)] = np.load(given.build / "weights.npy"), given.operands
        return Run(lambda: x.astype(weights.dtype) @ weights, lambda y: [y])


LIBRARY = Library(
    name="toy",
    title="Toy",
    kinds=("cpu", "toy"),
    locate=lambda: Installation("1", None, ("cpu", "toy")),
    install_command=lambda device: "pip install toy",
    runners=(_Gemm, _Network),
)
