"""Thesis, figure 4.3: more unlabeled prompts help the induced reward more than they help self-training."""

import study

experiment = study.begin()
most = min(len(experiment.data.unlabeled), 8 * experiment.options["max_steps"])  # as many as a run can see
gains = {
    method: {
        str(size): study.gain(
            experiment,
            experiment.train(f"{method}-prompts{size}", method=method, max_unlabeled=size),
            experiment.start(),
        )
        for size in (max(most // 100, 1), max(most // 10, 1), most)
    }
    for method in ("synced", "self_training")
}
study.end(experiment, "unlabeled_size", gains, study.plot_gains(experiment, gains, "the start", "unlabeled prompts"))
