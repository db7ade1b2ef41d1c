"""Greedy decoding of a few fixed prompts. Greedy length is what users get, and it can move while sampled does not."""

from collections.abc import Sequence
from statistics import fmean, median

from ..compute.inference import generate
from ..compute.language_model import LanguageModel
from ..protocols import Decoding, Probe, Row
from ..text.messages import request


def probe(policy: LanguageModel, rows: Sequence[Row], max_new_tokens: int) -> Probe:
    outputs = generate(policy, rows, Decoding(max_new_tokens))
    return Probe(
        prompts=[request(row["prompt"]) for row in rows],
        outputs=[policy.encoder.decode(ids) for ids in outputs],
        length=typical_length([len(ids) for ids in outputs]),
        truncated=fmean(map(policy.encoder.is_truncated, outputs)),
    )


def typical_length(lengths: Sequence[int]) -> float:
    """The mean, with outliers capped: a few loops must not pass for longer answers."""
    cap = 3 * median(lengths)
    return fmean(min(length, cap) for length in lengths)
