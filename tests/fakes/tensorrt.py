"""A stand-in for TensorRT's Python bindings. Like them, it has only the names of one release.

Its names were read from NVIDIA's bindings for 8.6, 10.0, 10.16 and 11.4; those for 7 are recalled.
`unknown_names` repeats that check. An engine is a pickled ONNX model, which onnx's own evaluator runs.
"""

import ctypes
import enum
import pickle
from types import SimpleNamespace

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

# The major releases that have a name, where not all of them do.
_RELEASES = {
    "BuilderFlag.FP16": range(11),
    "BuilderFlag.INT8": range(11),
    "BuilderFlag.BF16": range(9, 11),
    "NetworkDefinitionCreationFlag.EXPLICIT_BATCH": range(11),
    "NetworkDefinitionCreationFlag.STRONGLY_TYPED": range(9, 99),
    "ProfilingVerbosity.DETAILED": range(8, 99),
    "IInt8EntropyCalibrator2": range(11),
    "IBuilderConfig.int8_calibrator": range(11),
    "IBuilderConfig.set_calibration_profile": range(11),
    "IBuilderConfig.max_workspace_size": range(10),
    "Builder.build_engine": range(10),
    "Builder.build_serialized_network": range(8, 99),
}
_ENUMS = {
    "BuilderFlag": ["FP16", "BF16", "INT8", "TF32"],
    "NetworkDefinitionCreationFlag": ["EXPLICIT_BATCH", "STRONGLY_TYPED"],
    "ProfilingVerbosity": ["DETAILED"],
    "TensorIOMode": ["INPUT", "OUTPUT"],
    "LayerInformationFormat": ["JSON"],
}


class _Strict:
    """Only what a class declares can be read or set. Names with an underscore are the stand-in's own."""

    _trt = None  # The module of the release in use.

    def __getattribute__(self, name):
        if not (name.startswith("_") or _has(type(self)._trt._major, f"{type(self).__name__}.{name}")):
            raise AttributeError(name)
        return super().__getattribute__(name)

    def __setattr__(self, name, value):
        if not name.startswith("_"):
            getattr(self, name)
        super().__setattr__(name, value)


class Logger(_Strict):
    WARNING = 2

    def __init__(self, severity):
        self._severity = severity


class IInt8EntropyCalibrator2:
    pass


class INetworkDefinition(_Strict):
    num_inputs = 0

    def get_input(self, index):
        given = self._model.graph.input[index]
        sizes = [each.dim_value or -1 for each in given.type.tensor_type.shape.dim]
        return SimpleNamespace(name=given.name, shape=sizes)


class OnnxParser(_Strict):
    def __init__(self, network, logger):
        self._network = network

    def parse_from_file(self, path):
        self._network._model = onnx.load(path, "protobuf")
        self._network.num_inputs = len(self._network._model.graph.input)
        return True


class IOptimizationProfile(_Strict):
    def set_shape(self, name, least, usual, most):
        assert min(least) > 0


class IBuilderConfig(_Strict):
    int8_calibrator = max_workspace_size = profiling_verbosity = None

    def __init__(self):
        self._flags, self._profiles = {"TF32"}, []

    def set_flag(self, flag):
        self._flags.add(flag.name)

    def clear_flag(self, flag):
        self._flags.discard(flag.name)

    def add_optimization_profile(self, profile):
        self._profiles.append(profile)

    def set_calibration_profile(self, profile):
        assert profile in self._profiles


class Builder(_Strict):
    def __init__(self, logger):
        self._logger = logger

    def create_network(self, flags):
        return INetworkDefinition()

    def create_builder_config(self):
        return IBuilderConfig()

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def _plan(self, network, config):
        """Note the build in the module's `_built`, for the test."""
        calibrator, batches = vars(config).get("int8_calibrator"), 0
        while calibrator and calibrator.get_batch([each.name for each in network._model.graph.input]):
            batches += 1
        self._trt._built = SimpleNamespace(flags=config._flags, batches=batches, model=network._model)
        return pickle.dumps(network._model)

    def build_serialized_network(self, network, config):
        return self._plan(network, config)

    def build_engine(self, network, config):
        return ICudaEngine(self._plan(network, config))


class Runtime(_Strict):
    def __init__(self, logger):
        self._logger = logger

    def deserialize_cuda_engine(self, plan):
        return ICudaEngine(plan)


class ICudaEngine(_Strict):
    """It lists the outputs in another order than the file does, as a real one may."""

    num_io_tensors = 0

    def __init__(self, plan):
        self._plan, self._model = plan, pickle.loads(plan)
        self._inputs = [each.name for each in self._model.graph.input]
        self._names = [*self._inputs, *(each.name for each in reversed(self._model.graph.output))]
        self.num_io_tensors = len(self._names)

    def serialize(self):
        return self._plan

    def get_tensor_name(self, index):
        return self._names[index]

    def get_tensor_mode(self, name):
        return self._trt.TensorIOMode["INPUT" if name in self._inputs else "OUTPUT"]

    def get_tensor_dtype(self, name):
        return np.float32

    def create_execution_context(self):
        return IExecutionContext(self._model)

    def create_engine_inspector(self):
        return EngineInspector()


class EngineInspector(_Strict):
    def get_engine_information(self, format):
        return '{"Layers": []}'


class IExecutionContext(_Strict):
    def __init__(self, model):
        self._evaluator, self._arrays, self._addresses = ReferenceEvaluator(model), {}, {}

    def _run(self):
        outputs = self._evaluator.run(None, self._arrays)
        return dict(zip(self._evaluator.output_names, outputs, strict=True))

    def set_input_shape(self, name, shape):
        self._arrays[name] = np.zeros(shape, np.float32)

    def get_tensor_shape(self, name):
        return (self._arrays | self._run())[name].shape

    def set_tensor_address(self, name, address):
        self._addresses[name] = address

    def execute_async_v3(self, stream):
        for name, values in self._arrays.items():
            ctypes.memmove(values.ctypes.data, self._addresses[name], values.nbytes)
        for name, values in self._run().items():
            ctypes.memmove(self._addresses[name], values.tobytes(), values.nbytes)
        return True


def _has(major, name):
    return major in _RELEASES.get(name, [major])


def tensorrt_module(major):
    names = {kind.__name__: kind for kind in (*_Strict.__subclasses__(), IInt8EntropyCalibrator2)}
    for kind, members in _ENUMS.items():
        names[kind] = enum.IntEnum(kind, [name for name in members if _has(major, f"{kind}.{name}")])
    names = {name: value for name, value in names.items() if _has(major, name)}
    _Strict._trt = SimpleNamespace(
        __version__=f"{major}.2.0", _major=major, nptype=lambda kind: kind, **names
    )
    return _Strict._trt


def unknown_names(major, real):
    """Return the names on which the stand-in for that release and the real bindings disagree."""
    fake = tensorrt_module(major)
    names = set(_RELEASES)
    for owner, value in vars(fake).items():
        members = [*vars(value), *_ENUMS.get(owner, ())] if isinstance(value, type) else []
        names |= {owner, *(f"{owner}.{member}" for member in members if not member.startswith("_"))}

    def is_real(owner, _, member):
        return hasattr(getattr(real, owner, None), member) if member else hasattr(real, owner)

    return sorted(n for n in names if not n.startswith("_") and is_real(*n.partition(".")) != _has(major, n))


def cuda_driver():
    """Return a stand-in for `cuda.bindings.driver`, whose GPU memory is the host's."""
    buffers = []

    def allocate(size):
        buffers.append(ctypes.create_string_buffer(size))
        return 0, ctypes.addressof(buffers[-1])

    def copy(target, source, size):
        ctypes.memmove(target, source, size)
        return (0,)

    plain = "cuInit cuDeviceGet cuDevicePrimaryCtxRetain cuCtxSetCurrent cuStreamCreate cuStreamSynchronize"
    return SimpleNamespace(
        CUresult=SimpleNamespace(CUDA_SUCCESS=0),
        cuMemAlloc=allocate,
        cuMemcpyHtoD=copy,
        cuMemcpyDtoH=copy,
        **dict.fromkeys(plain.split(), lambda argument: (0, 1)),
    )
