"""Talk: GOLD lessens exposure bias. A larger model's loss should grow less along GOLD's own outputs.

Name the larger model with `--reward_model`, and give it a prompt that it understands with `--reward_template`.
"""

import study

from trl_induced_reward import InducedRewardModel

experiment = study.begin()
settings = experiment.settings
texts = {"references": experiment.references()}
for method in ("teacher_forcing", "gold_s"):
    run = experiment.train(method, method=method, label_smoothing_factor=0.0, reward_model=None, reward_template=None)
    texts[method] = experiment.predictions(run, "temperature=1")

[larger] = settings.reward_model or ["google/flan-t5-base"]
template = settings.reward_template or experiment.options.get("template")
judge = InducedRewardModel.from_pretrained(larger, value="logsumexp", template=template)
figure, [axes] = study.panels()
numbers = {}
for name, completions in texts.items():
    numbers[name] = study.mean_by_position(
        [[-a for a in row.advantages] for row in judge.score(experiment.sources(), completions)]
    )
    axes.plot(numbers[name], label=name)
axes.set(xlabel="position", ylabel="the larger model's loss")
axes.legend()
study.end(experiment, "gold_exposure", numbers, figure)
