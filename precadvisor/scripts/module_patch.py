"""Writes a setting for a torch module's call, or for a training step, as edits."""

import ast
from pathlib import Path
from typing import NamedTuple

from precadvisor.core.precisions import HALVES, PRECISIONS
from precadvisor.core.setting import Setting
from precadvisor.core.templates import render_template
from precadvisor.libraries.torch import LIBRARY
from precadvisor.libraries.torch.variants import TorchOption
from precadvisor.scripts.patch import Edit, Unpatchable
from precadvisor.scripts.source import Region
from precadvisor.tuning.functions.editing import Editor

_TF32 = "torch.backends.cuda.matmul.allow_tf32"
# FP16 would also need a GradScaler around the backward pass and the optimiser.
STEP_SETTINGS = (Setting(LIBRARY.name, "bf16", (TorchOption.AUTOCAST,)), Setting(LIBRARY.name, "tf32"))


class ModuleCall(NamedTuple):
    """What the code around a module's call depends on."""

    callee: str  # The user's expression for the module.
    precision: str  # Of its weights.
    is_plain: bool  # Whether it takes one tensor, and gives one of floating-point numbers.
    takes_floats: bool  # Whether that first tensor holds such numbers.
    may_be_copied: bool  # Whether it is called often, and its weights never change.

    @property
    def settings(self) -> tuple[Setting, ...]:
        """The precisions and options that a source patch can apply to this torch module's call."""
        layouts = [(), (TorchOption.CHANNELS_LAST,)] if self.is_plain else [()]
        found = [Setting(LIBRARY.name, p, (TorchOption.AUTOCAST,)) for p in HALVES]
        found += [Setting(LIBRARY.name, p, x) for p in ("fp32", "tf32", *HALVES) for x in layouts]
        found = [each for each in found if each != Setting(LIBRARY.name, self.precision)]
        return tuple(each for each in found if self.may_be_copied or not _needs_a_copy(each))


def _needs_a_copy(setting: Setting) -> bool:
    """Return whether a setting needs a copy of the torch module, with cast or channels-last weights."""
    is_cast = setting.precision != "tf32" and TorchOption.AUTOCAST not in setting.options
    return is_cast or TorchOption.CHANNELS_LAST in setting.options


def _dtype(precision: str) -> str:
    """Return the source text of a precision's torch dtype, such as "torch.float16" for "fp16"."""
    return f"torch.{PRECISIONS[precision].type_name}"


def call_edits(region: Region, call: ModuleCall, setting: Setting, device: str) -> list[Edit]:
    """Return the source edit that runs a statement's calls of a torch module in `setting`.

    It routes them through a generated wrapper function, such as `in_fp16(model, x)`.
    """
    [statement], file, copies = region.statements, region.file, _needs_a_copy(setting)
    name = file.new_name(f"in_{setting.precision}")
    helper = render_template(
        Path(__file__).with_name("module_call.py.tmpl"),
        name=name,
        device=device,
        copies=copies,
        dtype=_dtype(setting.precision),
        own_dtype=_dtype(call.precision),
        tf32=setting.precision == "tf32",
        autocast=TorchOption.AUTOCAST in setting.options,
        channels_last=TorchOption.CHANNELS_LAST in setting.options,
        **call._asdict(),
    )
    imports = ["torch", *(("copy", "functools") if copies else ())]
    if taken := [module for module in imports if file.means_something_else(module, module)]:
        raise Unpatchable(f"`{taken[0]}` means something else in that file")
    editor = Editor("".join(file.lines))
    for each in statement.calls:
        if ast.unparse(each.func) == call.callee:
            editor.pass_as_first_argument(each, each.func, name)
    lines = str(editor).split("\n")[region.first - 1 : region.last]
    text = "".join(f"{line}\n" for line in lines)
    return [Edit(file, region.first, region.last, text, tuple(f"import {x}" for x in imports), (helper,))]


def step_edits(region: Region, setting: Setting, device: str, floats: list[str]) -> list[Edit]:
    """Return the edits that run a training step's forward pass in autocast, or both passes in TF32.

    `floats` names the tensors that later code reads, which are cast back to FP32 after the autocast block.
    """
    file, indent = region.file, region.statements[0].indent
    if file.means_something_else("torch", "torch"):
        raise Unpatchable("`torch` means something else in that file")
    if setting.precision == "tf32":
        after = region.updates[0].last + 1
        return [
            Edit(file, region.first, region.first - 1, f"{indent}{_TF32} = True\n", ("import torch",)),
            Edit(file, after, after - 1, f"{indent}{_TF32} = False\n"),
        ]
    deeper = "\t" if indent.startswith("\t") else "    "
    lines = [deeper * bool(line.strip()) + line for line in file.lines[region.first - 1 : region.last]]
    text = f'{indent}with torch.autocast("{device}", dtype={_dtype(setting.precision)}):\n' + "".join(lines)
    # Later code gets the types that it had. NumPy, for one, has no BF16.
    for name in floats:
        text += f"{indent}{name} = {name}.float()\n"
    return [Edit(file, region.first, region.last, text, ("import torch",))]
