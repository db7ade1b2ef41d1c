"""Thesis, figure 4.1: sentence BLEU and its regression sit near 0, while the induced reward is spread out."""

import numpy as np
import study

from trl_induced_reward import InducedRewardModel, ReferenceReward, RegressionRewardModel

experiment = study.begin()
start, template = experiment.start(), experiment.options.get("template")
rows = experiment.sources(), experiment.predictions(start, "temperature=1")

experiment.train("regression", method="regression")  # fits the regression reward, and keeps it beside the start
folder = f"{start.folder}-regression"


def to_go(credits):
    return np.concatenate([np.cumsum(row[::-1]) for row in credits])


induced = InducedRewardModel.from_pretrained(start.model, template=template).score(*rows)
bleu = ReferenceReward("bleu")(*rows, reference=experiment.references())
returns = {
    "sentence BLEU": np.repeat(bleu, [len(row.rewards) for row in induced]),
    "regression": to_go(row.credits for row in RegressionRewardModel.from_pretrained(folder).score(*rows)),
    "induced, divided by 100": to_go(row.rewards for row in induced) / 100,
}
figure, [axes] = study.panels()
for name, values in returns.items():
    axes.hist(values.clip(-1, 1), np.linspace(-1, 1, 61), density=True, histtype="step", label=name)
axes.set(xlabel="each token's return", ylabel="density")
axes.legend()
numbers = {
    name: {"std": values.std(), "within 0.05 of 0": (abs(values) < 0.05).mean()} for name, values in returns.items()
}
study.end(experiment, "reward_spread", numbers, figure)
