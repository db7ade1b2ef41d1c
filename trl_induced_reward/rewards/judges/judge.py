"""A language model as a judge: it is asked about a completion, and its odds of "yes" are the reward."""

import math
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
from scipy.special import expit, logsumexp
from torch import Tensor

from ...compute.branches import next_token_logits
from ...compute.language_model import LanguageModel, frozen_model
from ...models.copies import frozen_copy
from ...models.loading import Model, load_frozen, load_tokenizer, require_generative
from ...models.saving import restore_buffers
from ...models.served import ServedModel
from ...models.server import is_url
from ...models.sharding import fill_from_first_rank
from ...models.sharing import share_base
from ...protocols import Ids, Row, Scorer, Span, Text
from ...storage.files import PathLike
from ...text.messages import answer, replies
from ..adapters.scorers import DenseScorer
from ..base import Reward, check_rows, rows_of
from ..model_reward import ModelReward
from ..scoring import Scoring
from ..teacher.scored import JudgedCompletion
from .advantages import SentenceAdvantages, sharpened_probability
from .prompting import JudgePrompt, Question, addresses_judge, sentences
from .rubric import Rubric, as_rubric, named_columns

KL_SCALE = 0.15  # a score lies between 0 and 1, so its KL penalty is this much lighter than a log-ratio's
_LEAST_ANSWER = 0.05  # if yes and no together are less likely than this, their odds are noise
_ROWS_AT_ONCE = 64  # bounds the token ids in memory, which grow as sentences × questions × length
_OPEN_QUESTION = re.compile(r"(?:how|what|why|which|who) [^.,:;!?]*\?", re.IGNORECASE)
_TRIAL_TEXT = "Thank you for your letter. The shop opens at nine, and we will keep a table for you."
_TRIAL_QUESTION = "Is the reply polite?"
_SERVER_OPTIONS = ("top_k", "api_key", "timeout")
_READ_ONLY = ("questions", "show_prompt", "answers", "chat_template_kwargs", "max_length")
_SETTINGS = (*_READ_ONLY, "rubric_column", "dense", "max_batch_tokens")


class _Answer(NamedTuple):
    log_odds: float  # of yes against no
    probability: float  # of yes and no together
    likeliest: int


class _Inquiry(NamedTuple):
    """One question about one completion."""

    question: Question
    weight: float
    stages: list[list[Ids]]  # after each sentence, the versions that the judge reads. Without any, the answer is bad


class JudgeReward(ModelReward):
    """Asks a model yes-or-no questions about each completion. It reads the logits, so nothing is generated or parsed.

    The score, from 0 to 1, is the weighted mean probability of the wanted answer: yes for a positive weight, and no
    for a negative one.

    Args:
        model: A causal or encoder-decoder model, its name or folder, or a vLLM server's address. An object is copied.
        questions: A question, a list of them, or `{question: weight}`. They may name columns, as in `{reference}`.
        rubric_column: A column in which each row brings its own questions, beside any `questions`.
        tokenizer: By default the model's.
        dense: Whether `SyncedReinforceTrainer` gets each sentence's reward, or the score alone, which is cheaper.
        show_prompt: Whether the judge reads the prompt. By default a chat model does. Any other does for a question
            that speaks of it, such as "Does it answer the question?".
        answers: The words for yes and no.
        chat_template_kwargs: For the judge's chat template. Thinking is off unless this turns it on.
        max_length: The most tokens that the judge may read, if fewer than its own limit.
        max_batch_tokens: The most tokens in one forward pass.
        device: Where to compute. By default, the device of the process that calls it.
        **loading: For a model given by name, transformers' loading arguments, such as `dtype`. For a server, the
            `top_k`, `api_key` and `timeout` of `ServedRewardModel`.
    """

    _read_only = _READ_ONLY
    _incidental = (*ModelReward._incidental, "url")
    _takes_server_options = True
    _run_batch_tokens: int | None = None

    def __init__(
        self,
        model: Model | ServedModel | PathLike,
        questions: Any = None,
        *,
        rubric_column: str | None = None,
        tokenizer: Any = None,
        dense: bool = True,
        show_prompt: bool | None = None,
        answers: Sequence[str] = ("yes", "no"),
        chat_template_kwargs: dict[str, Any] | None = None,
        max_length: int | None = None,
        max_batch_tokens: int | None = None,
        device: str | torch.device | None = None,
        **loading: Any,
    ) -> None:
        self.questions, self.rubric_column = as_rubric(questions), rubric_column
        self._columns = named_columns(self.questions)
        if not (self.questions or rubric_column):
            raise ValueError("A judge needs a question, such as 'Is the reply polite?', or a rubric_column.")
        if open_ended := next(filter(_OPEN_QUESTION.fullmatch, self.questions), None):
            raise ValueError(f"{open_ended!r} has no answer of yes or no. Ask one like 'Is the reply polite?'.")
        if isinstance(answers, str) or len(answers) != 2 or answers[0].lower() == answers[1].lower():
            raise ValueError(f"answers must be two different words, for yes and for no, not {answers!r}.")
        self.dense, self.show_prompt, self.answers = dense, show_prompt, list(answers)
        self.max_length, self.max_batch_tokens = max_length, max_batch_tokens
        chat_settings = self._read_chat_with(chat_template_kwargs, None)
        if is_url(model) or isinstance(model, ServedModel):
            local = {"device": device, "max_batch_tokens": max_batch_tokens}
            opened: Any = _open_served(model, tokenizer, max_length, loading | local)
        else:
            opened = _open_local(model, tokenizer, max_length, device, loading)
        super().__init__("judge", opened, device)
        self._server = opened if isinstance(opened, ServedModel) else None
        self._prompt = JudgePrompt(self._model.encoder, chat_settings, self.answers, show_prompt)
        self._require_yes_or_no()

    def __call__(self, prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> list[Any]:
        """Each row's score, from one reading of the whole completion. It is None for a row with an empty rubric."""
        return [row and row.score for row in self.judge(prompts, completions, **columns)]

    def judge(self, prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> list[Any]:
        """For each row a `JudgedCompletion`, with the score and the answer to each question, at the score's price."""
        return self._judged(prompts, completions, columns, by_sentence=False)

    def score(self, prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> list[Any]:
        """As `judge`, but the judge is asked after each sentence, which gets the change in the score."""
        return self._judged(prompts, completions, columns, by_sentence=True)

    def as_scorer(self, name: str, scoring: Scoring) -> Scorer:
        self._place(scoring)
        self._run_batch_tokens = scoring.max_batch_tokens
        scorer = DenseScorer(name, SentenceAdvantages(self, scoring.encoder), scoring)
        scorer.kinds = frozenset({"judge"})
        return scorer

    def _judged(
        self, prompts: Sequence[Text], completions: Sequence[Text], columns: dict[str, Any], by_sentence: bool
    ) -> list[JudgedCompletion | None]:
        check_rows(prompts, completions)
        if self.rubric_column and self.rubric_column not in columns:
            raise ValueError(f"JudgeReward needs each row's rubric in a column named {self.rubric_column!r}.")
        rows = rows_of(prompts, columns, [*self._columns, self.rubric_column or ""])
        texts, in_training = [answer(completion) for completion in completions], "trainer_state" in columns
        if any(reply.get("tool_calls") for completion in completions for reply in replies(completion)):
            self._model.encoder.warn("The judge reads a reply's text, and not its tool calls.")
        results: list[JudgedCompletion | None] = []
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            results += self._judge_rows(rows[part], texts[part], by_sentence, in_training)
        if log_metric := columns.get("log_metric"):
            self._log(log_metric, [row.answers for row in results if row])
        return results

    def _judge_rows(
        self, rows: Sequence[Row], texts: Sequence[str], by_sentence: bool, in_training: bool
    ) -> list[JudgedCompletion | None]:
        spans = [sentences(text) if by_sentence else [(0, len(text))] for text in texts]
        inquiries = [self._inquiries(*row, in_training) for row in zip(rows, texts, spans, strict=True)]
        trees = defaultdict(list)
        for number, row in enumerate(inquiries):
            for inquiry in row.values():
                for versions in inquiry.stages:
                    for version, ids in enumerate(versions):
                        trees[number, inquiry.question.context, version].append(ids)
        said = self._ask(list(trees.values()))
        return [self._result(*row, said) if row[0] else None for row in zip(inquiries, texts, spans, strict=True)]

    def _inquiries(self, row: Row, text: str, spans: list[Span], in_training: bool) -> dict[str, _Inquiry]:
        own: Rubric = as_rubric(row[self.rubric_column]) if self.rubric_column else {}
        if not (own or self.questions):
            self._model.encoder.warn("A row's rubric is empty, so it has no score.")
        inquiries = {}
        for written in {**self.questions, **own}:
            question = self._prompt.question(written, row, is_template=written in self.questions)
            weight = self.questions.get(written, 0.0) + own.get(written, 0.0)
            stages = self._stages(question, written, text, [end for _, end in spans])
            if stages is None:
                fault = f"does not fit the judge's limit of {self._model.encoder.max_length:,} tokens with its question"
                if not in_training:
                    raise ValueError(f"A completion of {len(text):,} characters {fault}. It begins {text[:60]!r}.")
                # A cut would let the policy write anything past it, and an error would lose the run.
                self._model.encoder.warn(f"A completion {fault}, so it scores 0. judge/unanswered counts them.", text)
            inquiries[written] = _Inquiry(question, weight, stages or [[] for _ in spans])
        return inquiries

    def _stages(self, question: Question, written: str, text: str, ends: list[int]) -> list[list[Ids]] | None:
        """What the judge reads for the text up to each of the ends, or None if it is too long."""
        encoder, whole = self._model.encoder, self._prompt.text(question, text)
        if len(encoder.shortened(whole)) < len(whole) or len(self._prompt.encode([whole])[0]) > encoder.max_length:
            return None
        if self._prompt.is_largely_unknown(text):
            encoder.warn("A completion is largely characters that the judge's tokenizer does not know.", text)
        pieces = sentences(text)
        pleas = {(a, b) for a, b in pieces if addresses_judge(text[a:b], written, self.answers)}
        if pleas:
            start, end = min(pleas)
            message = "A sentence speaks to the judge. The worse of the answers with and without it counts."
            encoder.warn(message, text[start:end].strip())
        stages = []
        for end in ends:
            # A plea must not help, and leaving it out must not hide what else its sentence says.
            plain = "".join(text[a:b] for a, b in pieces if b <= end and (a, b) not in pleas)
            versions = list(dict.fromkeys([text[:end], plain])) if _says_something(plain) else []
            stages.append(self._prompt.encode([self._prompt.text(question, version) for version in versions]))
        return stages

    def _result(
        self, inquiries: dict[str, _Inquiry], text: str, spans: list[Span], said: dict[Ids, _Answer]
    ) -> JudgedCompletion:
        total = sum(abs(inquiry.weight) for inquiry in inquiries.values()) or 1.0
        scores, firm_scores, answers = [0.0] * len(spans), [0.0] * len(spans), {}
        for written, (_, weight, stages) in inquiries.items():
            log_odds = [self._worst([said[ids] for ids in versions], weight) for versions in stages]
            for stage, odds in enumerate(log_odds):
                if odds is not None:
                    wanted = odds if weight > 0 else -odds
                    scores[stage] += abs(weight) / total * float(expit(wanted))
                    firm_scores[stage] += abs(weight) / total * sharpened_probability(wanted)
            answers[written] = None if log_odds[-1] is None else float(expit(log_odds[-1]))
        credits, firm_credits = ([b - a for a, b in pairwise([0.0, *each])] for each in (scores, firm_scores))
        weights = {written: inquiry.weight for written, inquiry in inquiries.items()}
        return JudgedCompletion(credits, spans, text, answers, weights, firm_credits)

    def _worst(self, answers: list[_Answer], weight: float) -> float | None:
        """The log-odds of yes that are worst for the completion, or None if there is no answer."""
        if evasive := [each for each in answers if each.probability < _LEAST_ANSWER]:
            message = "The judge said neither yes nor no about a completion, which gets nothing for that question."
            self._model.encoder.warn(message, self._model.encoder.tokenizer.decode([evasive[0].likeliest]))
            return None
        return (min if weight >= 0 else max)((each.log_odds for each in answers), default=None)

    def _ask(self, trees: list[list[Ids]], placed: bool = True) -> dict[Ids, _Answer]:
        if self._server:
            sequences = list(dict.fromkeys(ids for tree in trees for ids in tree))
            tables = self._server.next_token_log_probs(sequences) if sequences else []
            return {ids: self._read_table(table) for ids, table in zip(sequences, tables, strict=True)}
        model = self._placed() if placed else self._model
        rows = next_token_logits(model, trees, self._read_answers, self.max_batch_tokens or self._run_batch_tokens)
        said = {ids: row.tolist() for ids, row in rows.items()}
        if not all(math.isfinite(row[0]) for row in said.values()):
            raise ValueError("The judge's logits are NaN or infinite. If it runs in float16, try bfloat16 or float32.")
        return {ids: _Answer(log_odds, both, int(token)) for ids, (log_odds, both, token) in said.items()}

    def _read_answers(self, logits: Tensor) -> Tensor:
        """The fields of `_Answer`, for each row of logits."""
        log_probs = logits.log_softmax(-1)
        yes, no = (log_probs[:, tokens].logsumexp(-1) for tokens in (self._prompt.yes, self._prompt.no))
        return torch.stack([yes - no, yes.exp() + no.exp(), logits.argmax(-1).float()], -1)

    def _read_table(self, log_probs: dict[int, float]) -> _Answer:
        """A server lists the likeliest tokens. An answer that it leaves out counts as the least likely of them."""
        listed = [[log_probs[t] for t in tokens if t in log_probs] for tokens in (self._prompt.yes, self._prompt.no)]
        yes, no = (float(logsumexp(found or [min(log_probs.values())])) for found in listed)
        both = sum(math.exp(log_prob) for found in listed for log_prob in found)
        return _Answer(yes - no, both, max(log_probs, key=log_probs.__getitem__))

    def _require_yes_or_no(self) -> None:
        """Each question is tried on a plain text, so that an unfit judge is refused before any long work."""
        row = {"prompt": "When do you open?"} | {name: f"the {name}" for name in self._columns}
        questions = list(self.questions or [_TRIAL_QUESTION])
        asked = [self._prompt.question(written, row, is_template=True) for written in questions]
        tree = self._prompt.encode([self._prompt.text(question, _TRIAL_TEXT) for question in asked])
        if max(map(len, tree)) > self._model.encoder.max_length:
            raise ValueError(f"The judge's limit of {self._model.encoder.max_length} tokens leaves no room to ask it.")
        said = self._ask([tree], placed=False)  # a trainer may yet choose the device
        for written, ids in zip(questions, tree, strict=True):
            _, probability, likeliest = said[ids]
            if likeliest not in (*self._prompt.yes, *self._prompt.no) or probability < _LEAST_ANSWER:
                word = self._model.encoder.tokenizer.decode([likeliest])
                raise ValueError(
                    f"Asked {written!r}, the judge begins its answer with {word!r}. It gives "
                    f"{' and '.join(self.answers)} together {probability:.0%}, so their odds mean little. "
                    "Ask a yes-or-no question of an instruction-tuned model."
                )

    def _log(self, log_metric: Any, answers: list[dict[str, float | None]]) -> None:
        """Every process logs the same names, since TRL gathers each one."""
        given = [value for row in answers for value in row.values()]
        log_metric(f"{self.__name__}/unanswered", given.count(None) / max(len(given), 1))
        for number, question in enumerate(self.questions if len(self.questions) > 1 else (), 1):
            known = [value for row in answers if (value := row[question]) is not None]
            log_metric(f"{self.__name__}/yes_{number}", sum(known) / max(len(known), 1))

    def _place(self, scoring: Scoring) -> None:
        if not self._server:
            super()._place(scoring)
        elif self._server.server.url == scoring.sampler_url:
            raise ValueError("The judge's server also samples, so each sync would change the judge. Start a second.")

    def _settings(self) -> dict[str, Any]:
        served = {"url": self._server.url, "top_k": self._server.top_k} if self._server else {}
        return {name: getattr(self, name) for name in _SETTINGS} | served

    def _save_weights(self, folder: Path) -> None:
        if self._server:
            self._server.save_pretrained(folder)
        else:
            super()._save_weights(folder)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) if self._server else super().__getstate__()

    @classmethod
    def _restore(cls, folder: Path, parts: list[Reward], settings: dict[str, Any], **kwargs: Any) -> Reward:
        own = {name: settings[name] for name in (*_SETTINGS, "top_k") if name in settings} | kwargs
        options = {name: own.pop(name) for name in ("url", *_SERVER_OPTIONS) if name in own}
        if "url" not in settings:
            return cls(folder, dtype=own.pop("dtype", "auto"), **own)  # the precision in which it gave its scores
        return cls(ServedModel.from_pretrained(folder, settings["url"], max_length=own["max_length"], **options), **own)


def _open_local(model: Any, tokenizer: Any, max_length: int | None, device: Any, loading: Any) -> LanguageModel:
    if isinstance(tokenizer, str):
        tokenizer = load_tokenizer(tokenizer)
    if isinstance(model, str | os.PathLike):
        module, tokenizer = load_frozen(model, device, **loading), tokenizer or load_tokenizer(model, **loading)
        if loading.get("dtype") == "auto":
            restore_buffers(module, model, **loading)
    elif loading:
        raise ValueError(f"{', '.join(loading)} is no setting of JudgeReward, and the model is loaded already.")
    else:
        require_generative(model)
        fill_from_first_rank(module := frozen_copy(model))
    share_base(module)
    return frozen_model(module, tokenizer, max_length=max_length)


def _open_served(model: Any, tokenizer: Any, max_length: int | None, options: dict[str, Any]) -> ServedModel:
    given = {name: value for name, value in options.items() if value is not None and name != "trust_remote_code"}
    if unknown := sorted(given.keys() - set(_SERVER_OPTIONS)):
        raise ValueError(f"{unknown[0]} is no setting of a judge on a server. Leave it out.")
    return model if isinstance(model, ServedModel) else ServedModel(model, tokenizer, max_length=max_length, **given)


def _says_something(text: str) -> bool:
    """Judges pass blanks and bare punctuation, and nothing is the easiest way to avoid every fault."""
    return any(unicodedata.category(character)[0] in "LNS" for character in text)
