"""Talk: on-policy training after GOLD adds little."""

import study

experiment = study.begin()
gold = experiment.train("gold_s", method="gold_s", label_smoothing_factor=0.0)
twice = {"method": "gold_synced", "max_steps": 2 * experiment.options["max_steps"]}
gains = {
    reward: study.gain(experiment, experiment.train(f"gold_then_{reward}", reward=reward, **twice), gold)
    for reward in ("induced", "bleu")
}
study.end(
    experiment,
    "gold_then_synced",
    gains,
    study.plot_gains(experiment, {"GOLD-s, then synced": gains}, "GOLD-s", "reward"),
)
