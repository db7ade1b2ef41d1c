"""Thesis, figure 4.4: the method holds up with a tenth of the labeled pairs."""

import study

experiment = study.begin()
most = min(len(experiment.data.pairs), experiment.settings.max_pairs)
gains = {"teacher forcing": {}, "synced": {}}
for size in (max(most // 10, 1), max(most // 3, 1), most):
    fewer = {"max_pairs": size} if size < most else {}
    if fewer and (steps := experiment.settings.teacher_forcing_steps):
        fewer["teacher_forcing_steps"] = max(steps * size // most, min(steps, 50))  # as many epochs, if they are enough
    trained = experiment.train(f"synced-pairs{size}" if fewer else "synced", method="synced", **fewer)
    for name, run in (("teacher forcing", experiment.start(**fewer)), ("synced", trained)):
        gains[name][str(size)] = study.gain(experiment, run, experiment.start())
study.end(experiment, "pairs_size", gains, study.plot_gains(experiment, gains, "the full start", "labeled pairs"))
