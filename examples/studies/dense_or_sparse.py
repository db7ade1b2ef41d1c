"""Thesis, tables 4.3 and 4.4: a reward for each token beats the same total given at the end."""

import study

experiment = study.begin()
gains = {
    reward: study.gain(experiment, experiment.train(dense, method=dense), experiment.train(sparse, method=sparse))
    for reward, dense, sparse in [("induced", "synced", "sparse"), ("regression", "regression", "regression_sparse")]
}
study.end(experiment, "dense_or_sparse", gains, study.plot_gains(experiment, {"dense": gains}, "sparse", "reward"))
