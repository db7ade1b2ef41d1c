"""The load-balancing loss of a mixture of experts, computed for each row separately."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..devices import to_device


def balancing_coefficient(model: PreTrainedModel) -> float:
    """Return the weight of the balancing loss. As in TRL, it comes from the model's config."""
    config = model.config.get_text_config(decoder=True)
    routes = hasattr(config, "output_router_logits") or config.is_encoder_decoder
    return (getattr(config, "router_aux_loss_coef", None) or 0.0) if routes else 0.0


def require_usual_balancing(model: PreTrainedModel) -> None:
    """Refuse encoder-decoders and Doge with a balancing loss, since they route tokens in other ways."""
    if balancing_coefficient(model) and (model.config.is_encoder_decoder or getattr(model.config, "is_moe", False)):
        raise ValueError(
            f"{type(model).__name__}'s balancing loss is not supported. "
            "Set router_aux_loss_coef=0 in its config to train without it."
        )


@contextmanager
def taking_router_logits(model: PreTrainedModel) -> Iterator[list[Sequence[Tensor]]]:
    """Collects each pass's router logits, and hides them from the model, whose own loss cannot read packed rows."""
    taken: list[Sequence[Tensor]] = []

    def take(_module: Any, _inputs: Any, outputs: Any) -> None:
        taken.append(outputs.get("router_logits") or ())
        outputs["router_logits"] = None

    with model.base_model.register_forward_hook(take):
        yield taken


def balancing_losses(router_logits: Sequence[Tensor], paths: Sequence[np.ndarray] | None, top_k: int) -> Tensor:
    """Return, for each row, the `aux_loss` that the model would give it alone (Switch Transformers, equation 4).

    `paths` holds the positions of each row's tokens in the pass. It is None if the pass read a single row.
    """
    device, experts = router_logits[0].device, router_logits[0].shape[-1]
    layers = [logits.reshape(-1, experts).to(device).float().softmax(-1) for logits in router_logits]
    chosen = [torch.zeros_like(layer).scatter_(1, layer.topk(top_k).indices, 1.0) for layer in layers]
    paths = paths or [np.arange(len(layers[0]))]
    tokens, lengths = to_device(np.concatenate(paths), device), [len(path) for path in paths]
    probabilities, loads = (
        torch.stack([row.mean(0) for row in torch.stack(values).mean(0)[tokens].split(lengths)])
        for values in (layers, chosen)
    )
    return experts * (probabilities * loads).sum(-1)
