"""Our reason for departing from the thesis: the gradient's variance over samples, on one batch of prompts."""

from itertools import islice

import study
import torch
from transformers import TrainerCallback

from trl_induced_reward import SyncedReinforceConfig, SyncedReinforceTrainer

DRAWS, PROMPTS = 32, 8
experiment = study.begin()


class Moments(TrainerCallback):
    total = squares = 0.0

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        gradient = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]).double()
        self.total, self.squares = self.total + gradient, self.squares + gradient.square().sum().item()


def measure(make_config, **overrides) -> dict:
    """With a learning rate of 0, every step draws new samples from the same policy for the same prompts."""
    fixed = {"max_steps": DRAWS, "learning_rate": 0.0, "max_grad_norm": 0.0, "num_generations": 2, "optim": "sgd"}
    quiet = {"target_length": None, "collapse_guard": "off", "save_strategy": "no", "logging_strategy": "no"}
    view = {name: experiment.options.get(name) for name in ("template", "max_completion_length")}
    config = make_config(str(experiment.output_dir / "variance"), **fixed, **quiet, **view, **overrides)
    moments, prompts = Moments(), list(islice(experiment.data.unlabeled, PROMPTS))
    SyncedReinforceTrainer(experiment.start().model, None, config, prompts, callbacks=[moments]).train()
    mean_squared = (moments.total / DRAWS).square().sum().item()
    variance = (moments.squares - DRAWS * mean_squared) / (DRAWS - 1)
    signal = mean_squared - variance / DRAWS  # unbiased, so it can fall below 0 when noise drowns it
    return {"variance": variance, "squared mean": signal, "share of noise": variance / (variance + signal)}


numbers = {
    "default": measure(SyncedReinforceConfig),
    "no exact term": measure(SyncedReinforceConfig, exact_term=False),
    "Algorithm 1": measure(SyncedReinforceConfig.thesis),
}
figure, [axes] = study.panels()
axes.bar(list(numbers), [100 * entry["share of noise"] for entry in numbers.values()])
axes.set(ylabel="noise, % of the squared gradient")
study.end(experiment, "gradient_variance", numbers, figure)
