"""Keeps the gradients through bitsandbytes' 4-bit layers right.

On a CPU with AVX-512 bf16, such a layer repacks its weights the first time that it runs in eval mode on an input
without a gradient. The kernel for that layout has no backward pass, so it cuts every later gradient.
"""

from typing import Any

from torch import Tensor, nn

from credit.core.errors import require


def keep_differentiable(model: nn.Module) -> None:
    """Call it before the model first runs. A layer that is repacked already still works, but refuses a gradient."""
    layer: Any
    for layer in model.modules():
        if not getattr(layer, "support_avx512bf16_for_cpu", False):
            continue
        layer.support_avx512bf16_for_cpu = False
        if getattr(layer.weight.quant_state, "packing_format_for_cpu", False):
            layer.register_forward_pre_hook(_refuse_gradient)


def _refuse_gradient(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    require(
        not inputs[0].requires_grad,
        "This 4-bit model has run on the CPU before, so bitsandbytes has repacked its weights for inference, and "
        "its gradients would be wrong. Load it again and pass it before it runs, or give its name.",
    )
