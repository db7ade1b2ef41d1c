"""Talk: GOLD depends less on the decoder than teacher forcing does."""

import study

experiment = study.begin()
gold, plain = (experiment.train(m, method=m, label_smoothing_factor=0.0) for m in ("gold_s", "teacher_forcing"))
gains = {
    decoding: study.gain(experiment, gold, plain, decoding)
    for decoding in ("greedy", "num_beams=5", "top_k=5", "top_k=20")
}
study.end(experiment, "gold_decoders", gains, study.plot_gains(experiment, {"GOLD-s": gains}, "teacher forcing"))
