"""iBLEU as an `evaluate` metric that needs no download."""

import datasets
import evaluate

from .metrics import score_rows


class IBLEU(evaluate.Metric):
    """`compute(predictions=, references=, sources=)` gives `bleu2`, `bleu4`, `self_bleu4` and `ibleu4`, 0 to 100.

    iBLEU (Sun and Zhou, 2012) is 0.9 × BLEU − 0.1 × BLEU against the sources. BLEU is NLTK's corpus score on
    lowercased `wordpunct_tokenize` tokens, with one reference for each row. In a script without spaces, such as
    Chinese, each character is a token.
    """

    def __init__(self, **kwargs: object) -> None:
        super().__init__(**{"keep_in_memory": kwargs.get("num_process", 1) == 1, **kwargs})  # type: ignore[arg-type]

    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(
            description="BLEU against the references, minus a tenth of BLEU against the sources.",
            citation="Hong Sun and Ming Zhou. Joint Learning of a Dual SMT System for Paraphrase Generation. ACL 2012.",
            features=datasets.Features(
                {name: datasets.Value("string") for name in ("predictions", "references", "sources")}
            ),
        )

    def _compute(self, predictions: list[str], references: list[str], sources: list[str]) -> dict[str, float]:
        return score_rows(
            ("bleu2", "bleu4", "self_bleu4", "ibleu4"), list(predictions), list(references), list(sources)
        )
