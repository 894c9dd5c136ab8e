"""A tuned torch module that the race of runtimes does not take, such as one that is used by `generate`."""

from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from precadvisor.core.errors import NoAnswer
from precadvisor.core.precisions import PRECISIONS
from precadvisor.core.setting import Setting
from precadvisor.libraries.torch.apply import convert
from precadvisor.runners.saved import RUN_FILE
from precadvisor.tuning.report import ModelSource
from precadvisor.workloads.models.base import Original

_GROSS_ERROR = 0.5  # The limit on the L2 error where the tolerance is in another metric.
_PREPARE = '''

def prepare(original):
    """A copy of the model. Give it floating-point inputs in {root}."""
    model = copy.deepcopy(original).to({low}).eval()
    wide = {{{wide}}}
    mix(model, original, {low}, wide)
    return model
'''
_LOAD = """

def load():
    import os

    from transformers import {kind}

    original = {kind}.from_pretrained(os.path.join(os.path.dirname(__file__), "model"))
    method = torch.no_grad()(prepare(original.to("{device}")).{method})
    return lambda *args, **kwargs: cast(method(*cast(args, {root}), **cast(kwargs, {root})), original.dtype)
"""


def _dtype_source(precision: str) -> str:
    """Return the code for a precision's dtype, such as "torch.float16"."""
    return f"torch.{PRECISIONS[precision].type_name}"


def _root_dtype_source(setting: Setting) -> str:
    """Return the code, such as "torch.float16", for the dtype of the outermost module and its inputs."""
    return _dtype_source(dict(setting.overrides).get("(model)", setting.precision))


def module_snippet(setting: Setting) -> str:
    """Return the source of `prepare(model)`, which copies a torch model into the setting's precisions.

    The imports and the helper functions that it needs are included.
    """
    text = files("precadvisor.libraries.torch").joinpath("mixed.py").read_text(encoding="utf-8")
    wide = "".join(
        f"\n        {name!r}: {_dtype_source(precision)}," for name, precision in setting.overrides
    )
    values = {
        "low": _dtype_source(setting.precision),
        "wide": f"{wide}\n    " if wide else "",
        "root": _root_dtype_source(setting),
    }
    return "import copy\n" + text[text.index("from functools") :] + _PREPARE.format(**values)


class TunedModule(NamedTuple):
    """Hands over a tuned module or method that was timed in torch alone."""

    source: ModelSource
    device: str
    original: Original

    def function(self, advice: Any, setting: Setting, *, check: bool) -> Any:
        """Return the tuned method, such as `forward`, of a copy of the module in the setting's precisions.

        With `check`, some calls are compared with the original module's, unless the method is `generate`.
        """
        from precadvisor.libraries.torch.module_function import ModuleFunction
        from precadvisor.libraries.torch.original import UsersModule

        method = self.source.method
        original = UsersModule(self.source.pickled, self.original, method)
        advised = convert(original.get(), setting, self.device, False)
        if method == "generate":  # Texts part ways at the first near tie, so they cannot be compared.
            return advised.generate
        function = ModuleFunction(advised, method)
        if check:
            function.check(original, setting, advice.tolerance if advice.metric == "l2" else _GROSS_ERROR)
        return function

    def write(self, advice: object, setting: Setting, folder: Path) -> None:
        """Save a transformers model in the folder, with a run.py that loads it in the setting."""
        from precadvisor.libraries.torch.original import UsersModule

        source = self.source
        if source.stock_class is None:
            raise NoAnswer(
                f"{source.method} cannot be exported with these arguments. Use the snippet, or apply."
            )
        UsersModule(source.pickled, self.original).get().save_pretrained(folder / "model")
        values = {"kind": source.stock_class, "method": source.method, "root": _root_dtype_source(setting)}
        text = module_snippet(setting) + _LOAD.format(device=self.device, **values)
        (folder / RUN_FILE).write_text(text, encoding="utf-8")
