"""The metrics and the decoding of each task."""

from typing import NamedTuple


class Task(NamedTuple):
    metrics: tuple[str, ...]  # the first one chooses checkpoints and gets a confidence interval
    decoding: str


TASKS = {
    "generic": Task(("bleu4", "bleu2", "rougeL"), "greedy"),
    "paraphrase": Task(("ibleu4", "bleu4", "self_bleu4"), "num_beams=5"),
    "dialogue": Task(("bleu2", "bleu4", "distinct1", "distinct2"), "greedy"),
    "question_generation": Task(("bleu4", "rougeL"), "num_beams=5"),
    "translation": Task(("sacrebleu", "chrf"), "num_beams=5"),
    "summarization": Task(("rouge2", "rouge1", "rougeL"), "num_beams=5"),
}

_DECODING_TYPES = {"temperature": float, "top_k": int, "top_p": float, "num_beams": int, "stop_bias": float}


def parse_decoding(text: str) -> dict[str, float]:
    """Parse `greedy`, or settings such as `temperature=0.7,top_k=20`. `top_k` or `top_p` alone implies sampling."""
    if text == "greedy":
        return {}
    try:
        parts = [part.split("=") for part in text.split(",")]
        settings = {name.strip(): _DECODING_TYPES[name.strip()](value) for name, value in parts}
    except (KeyError, ValueError):
        raise ValueError(
            f"A decoding is 'greedy' or sets {', '.join(_DECODING_TYPES)} with '='; not {text!r}."
        ) from None
    return {"temperature": 1.0, **settings} if {"top_k", "top_p"} & settings.keys() else settings
