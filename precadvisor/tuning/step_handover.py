"""A tuned training step: its code, and the callable that trains the user's own module."""

from pathlib import Path
from typing import Any, NamedTuple

from precadvisor.core.errors import NoAnswer
from precadvisor.core.precisions import PRECISIONS
from precadvisor.core.setting import Setting
from precadvisor.runners.templates import Snippet
from precadvisor.workloads.models.base import Objective

LOSS = "(loss)"  # The name of the loss function's step.


def step_code(setting: Setting, device: str) -> Snippet:
    """Return the source of a PyTorch training step in the setting's precisions. The loss runs in FP32."""
    wide = [(repr(name), PRECISIONS[own].type_name) for name, own in setting.overrides if name != LOSS]
    values = {"device": device, "dtype": PRECISIONS[setting.precision].type_name, "tf32": False}
    return Snippet("torch_train.py", [setting.precision, *map(str, setting.options)], values).adding(
        overrides=wide
    )


class TunedStep(NamedTuple):
    """Hands over a tuned training step."""

    module: Any  # The user's own.
    objective: Objective
    device: str

    def function(self, advice: object, setting: Setting, *, check: bool) -> Any:
        """Return a callable that runs one training step in the setting, updating the user's own module."""
        return self.make(setting, self.objective.loss, self.objective.optimizer)

    def make(self, setting: Setting, loss: Any, optimizer: Any) -> Any:
        """Return a callable that runs one training step in the setting, with this loss and optimiser."""
        make_step = step_code(setting, self.device).adding("sets_tf32").execute()["make_step"]
        step = make_step(self.module, loss, optimizer)
        step.target = self.objective.target or step.target
        return step

    def write(self, advice: object, setting: Setting, folder: Path) -> None:
        """Always raise `NoAnswer`, as a tuned training step cannot be exported to a folder."""
        raise NoAnswer("A training step cannot be exported. Use the snippet, function or apply.")
