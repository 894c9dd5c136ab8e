"""The step that PyTorch's trials of decoding time."""

from precadvisor.core.setting import Setting
from tests.language_models import TINY
from tests.optional import require_module


def test_a_weight_only_step_can_outlast_its_cache_and_stays_near_the_model():
    for name in ("transformers", "torchao"):
        require_module(name)
    import torch
    import transformers

    from precadvisor.libraries.torch.advised import AdvisedModule
    from precadvisor.libraries.torch.decoding import compiled_step

    torch.manual_seed(0)
    model, context = (
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY)),
        torch.arange(3, 19)[None],
    )
    exact = model(context[:, -1:]).logits
    advised = AdvisedModule(model, Setting("torch", "int8", ("weight_only", "compiled")), "cpu", False)
    with torch.compiler.set_stance("force_eager"):  # Compiling would take a minute.
        step = compiled_step(advised.module, context)
        errors = [(step() - exact).norm() / exact.norm() for _ in range(40)]
    assert all(1e-4 < error < 0.05 for error in errors)  # Copies of one token all give the same.
    settings = advised.generation_config, model.generation_config
    assert [each.cache_implementation for each in settings] == ["static", None]
