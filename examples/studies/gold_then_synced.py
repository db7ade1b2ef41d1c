"""Talk: on-policy training after GOLD adds little."""

import study

experiment = study.begin()
gold = experiment.train("gold_s", method="gold_s", label_smoothing_factor=0.0)
from_gold = {"model_name_or_path": gold.model, "teacher_forcing_steps": 0, "start_dir": None}
own = {"output_dir": str(experiment.output_dir / "after_gold"), "max_steps": -(-experiment.options["max_steps"] // 2)}
second = study.Study(**experiment.options | from_gold | own)
rewards = {"induced": {"reward_model": [experiment.start().model]}, "bleu": {"reward": "bleu"}}
gains = {
    name: study.gain(experiment, second.train(name, method="synced", **reward), gold)
    for name, reward in rewards.items()
}
figure = study.plot_gains(experiment, {"GOLD-s, then synced": gains}, "GOLD-s", "reward")
study.end(experiment, "gold_then_synced", gains, figure)
