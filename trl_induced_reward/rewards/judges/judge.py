"""A language model as a judge. It is asked about each completion, and its expected answer is the reward."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from ...compute.language_model import LanguageModel
from ...models.chat_api import ChatAPI
from ...models.interface import LocalOrServedModel
from ...models.loading import Model, load_tokenizer
from ...models.served import ServedModel
from ...models.server import base_url as server_of
from ...models.server import is_url
from ...protocols import Row, Scorer, Span, Text
from ...storage.files import PathLike
from ...text.messages import answer, request
from ..adapters.calling import reference_columns
from ..base import Reward, check_rows, rows_of
from ..model_reward import ModelReward, open_frozen
from ..scoring import Scoring
from ..teacher.scored import JudgedCompletion
from .hosted import HostedReader
from .local import LocalReader
from .prompting import Question, message, question_for
from .rubric import as_rubric, named_columns
from .scale import Answer, Answers, Scale
from .scorer import JudgeScorer
from .transcript import MOST_READINGS, Block, in_reasoning, readings, says_something

logger = logging.getLogger(__name__)

_ROWS_AT_ONCE = 256  # limits the memory for messages, of which a row has one for each sentence and question
_TRIAL_REPLY = [("assistant", "Thank you for your letter. The shop opens at nine, and we will keep a table for you.")]
_SHORTEST_REPLY = [("assistant", "Yes.")]
_TRIAL_QUESTION = "Is the reply polite?"
_SERVER_OPTIONS = ("top_k", "api_key", "timeout")
_HOSTED_OPTIONS = ("top_k", "timeout", "max_concurrency", "extra_body")
_READ_ONLY = ("questions", "show_prompt", "answers", "chat_template_kwargs", "max_length")
_SETTINGS = (*_READ_ONLY, "rubric_column", "dense", "max_batch_tokens")

Questions = dict[str, tuple[Question, float]]  # by each question as it was written: how it is asked, and its weight
Stages = list[tuple[Span, list[Block]]]  # each sentence, with what the judge reads up to its end


class JudgeReward(ModelReward):
    """Asks a model questions about each completion, and scores the completion by the probabilities of the answers.

    With yes-or-no questions, the score is the weighted mean probability of the wanted answer, from 0 to 1. The wanted
    answer is yes for a positive weight and no for a negative one. No text is generated or parsed.

    Args:
        model: A causal or encoder-decoder model, its name or folder, or a vLLM server's address. An object is copied.
            With `base_url`, it is the provider's name for the model.
        questions: A question, a list of them, or `{question: weight}`. They may name columns, as in `{reference}`.
        rubric_column: A column that holds each row's own questions. They are asked in addition to `questions`.
        tokenizer: By default the model's.
        dense: Whether training asks the judge after each sentence, or only at the end, which is cheaper. The default
            is True, and False for a hosted judge. `score` of a hosted judge follows this setting too.
        show_prompt: Whether the judge reads the prompt. By default it does.
        answers: The words for yes and no. For a graded scale, a mapping from each word to its value, such as
            `{"1": 0, "2": 0.5, "3": 1}`. A question's score is then the expected value.
        chat_template_kwargs: For the judge's chat template. A local judge has thinking off unless this turns it on.
        max_length: The most tokens that a local judge may read, if that is fewer than the model's own limit.
        max_batch_tokens: The most tokens in one forward pass.
        device: Where to compute. By default, the device of the process that calls it.
        base_url: The address of an OpenAI-compatible chat API, such as `https://api.openai.com/v1`.
        api_key: The key for that API or for a vLLM server. By default `OPENAI_API_KEY` or `VLLM_API_KEY` respectively.
        **loading: For a model given by name, transformers' loading arguments, such as `dtype`. For a vLLM server,
            `top_k` and `timeout`. For a chat API, also `max_concurrency` and `extra_body`.
    """

    _read_only = _READ_ONLY
    _incidental = (*ModelReward._incidental, "url", "base_url", "separate_prompt")
    _takes_server_options = True
    _run_batch_tokens: int | None = None
    _has_begun = False  # whether one of TRL's trainers has called it
    _separate_prompt = False  # set for some judges that were saved in format 3, so that they keep their scores
    _model: Any

    def __init__(
        self,
        model: Model | ServedModel | ChatAPI | PathLike,
        questions: Any = None,
        *,
        rubric_column: str | None = None,
        tokenizer: Any = None,
        dense: bool | None = None,
        show_prompt: bool | None = None,
        answers: Answers = ("yes", "no"),
        chat_template_kwargs: dict[str, Any] | None = None,
        max_length: int | None = None,
        max_batch_tokens: int | None = None,
        device: str | torch.device | None = None,
        base_url: str | None = None,
        api_key: str | None = None,
        **loading: Any,
    ) -> None:
        self.questions, self.rubric_column = as_rubric(questions), rubric_column
        self._columns = named_columns(self.questions)
        if not (self.questions or rubric_column):
            raise ValueError("A judge needs a question, such as 'Is the reply polite?', or a rubric_column.")
        self.scale = scale = Scale(answers)
        self.answers = dict(zip(scale.words, scale.values, strict=True)) if scale.is_graded else scale.words
        self.show_prompt, self.max_length, self.max_batch_tokens = show_prompt, max_length, max_batch_tokens
        chat_settings = self._read_chat_with(chat_template_kwargs, None)
        local_settings = {"device": device, "max_batch_tokens": max_batch_tokens}
        opened: Any
        if base_url is not None or isinstance(model, ChatAPI):
            options = loading | local_settings | {"tokenizer": tokenizer, "max_length": max_length}
            opened = _open_hosted(model, base_url, api_key, self.chat_template_kwargs, options)
        elif is_url(model) or isinstance(model, LocalOrServedModel):  # `_restore` opens a saved judge's server itself
            given = _remote_options(loading | local_settings | {"api_key": api_key}, _SERVER_OPTIONS)
            opened = ServedModel(model, tokenizer, max_length=max_length, **given) if isinstance(model, str) else model
        elif api_key is not None:
            raise ValueError("api_key is for a hosted judge. Give the API's address as base_url.")
        elif loading and not isinstance(model, str | os.PathLike):
            raise ValueError(f"{', '.join(loading)} is not a setting of JudgeReward, and the model is already loaded.")
        else:
            tokenizer = load_tokenizer(tokenizer) if isinstance(tokenizer, str) else tokenizer
            opened = open_frozen(model, tokenizer, max_length, device, loading)
        super().__init__("judge", opened, device)
        self.api = opened if isinstance(opened, ChatAPI) else None
        self.dense = not self.api if dense is None else dense
        self._reader: Any = HostedReader(scale) if self.api else LocalReader(opened.encoder, chat_settings, scale)
        self._is_chat = bool(self.api or opened.encoder.chat)
        self._warnings: set[str] = set()
        with self._briefly_placed():
            self._require_answers()

    def __call__(self, prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> list[Any]:
        """Each row's score. It is None for a row that has no question, or that the judge gave no answer about."""
        return [row and row.score for row in self.judge(prompts, completions, **columns)]

    def judge(self, prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> list[Any]:
        """For each row a `JudgedCompletion`, which has the score and the answer to each question."""
        return self._judged(prompts, completions, columns, by_sentence=False)

    def score(self, prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> list[Any]:
        """As `judge`, but the judge is asked after each sentence. A sentence's credit is the change in the score."""
        return self._judged(prompts, completions, columns, by_sentence=self.dense or not self.api)

    def as_scorer(self, name: str, scoring: Scoring) -> Scorer:
        self._place(scoring)
        self._run_batch_tokens = scoring.max_batch_tokens
        return JudgeScorer(name, self, scoring.encoder)

    def check_rows(self, rows: Iterable[Row]) -> int:
        """Refuse a data set if a row has a bad rubric, lacks a column, or leaves the judge no room for a reply.

        Returns the largest number of questions that a row has.
        """
        places, messages, seen, most = [], [], 0, 0
        for seen, row in enumerate(rows, 1):
            place = f"Row {seen} of the data set, with the prompt {request(row['prompt'])[:60]!r}"
            try:
                asked = self._questions({**row, **{name: x for name, [x] in reference_columns([row]).items()}})
            except ValueError as error:
                raise ValueError(f"{place}: {error}") from None
            if asked:
                most = max(most, len(asked))
                places.append(place)
                messages.append(
                    max((self._message(question, _SHORTEST_REPLY) for question, _ in asked.values()), key=len)
                )
        if seen and not messages:
            raise ValueError(f"No row of the data set has a rubric in its column {self.rubric_column!r}.")
        if messages and (long := self._reader.too_long(self._model, messages)):
            raise ValueError(
                f"{places[long[0]]}, leaves no room for a reply. With its question, it "
                f"{self._reader.limit(self._model)}. Shorten or remove such rows, or use a judge that reads more. If "
                "the question does not need the prompt, pass show_prompt=False."
            )
        return most

    def announce(self, completions: int, questions: int) -> None:
        """Print how many requests a hosted judge will make for completions with this many questions each."""
        if self.api:
            self._warn(
                f"The judge will send up to {completions * questions:,} requests to {self.api.name}, for "
                f"{completions:,} completions."
                + (f" Scoring by sentence multiplies this by up to {MOST_READINGS}." if self.dense else "")
            )

    def _begin_trl_run(self, trainer: Any, state: Any, questions: int) -> None:
        """TRL's trainers tell a reward nothing in advance, so the run is checked and announced at their first call."""
        if self in getattr(trainer, "reward_funcs", ()) and hasattr(trainer.train_dataset, "__len__"):
            questions = self.check_rows(trainer.train_dataset)
        if (args := trainer.args).should_log:
            step = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
            self.announce((state.max_steps - state.global_step) * step // getattr(args, "num_iterations", 1), questions)
        self._has_begun = True

    def _judged(
        self, prompts: Sequence[Text], completions: Sequence[Text], columns: dict[str, Any], by_sentence: bool
    ) -> list[JudgedCompletion | None]:
        """With the keyword `keep_beginnings`, a completion whose end has no score gets a result for its beginning."""
        check_rows(prompts, completions)
        if self.rubric_column and self.rubric_column not in columns:
            raise ValueError(f"JudgeReward needs each row's rubric in a column named {self.rubric_column!r}.")
        rows = rows_of(prompts, columns, [*self._columns, self.rubric_column or ""])
        questions, states = [*map(self._questions, rows)], in_reasoning(prompts, columns)
        if not all(questions):
            self._warn("A row's rubric is empty, so it has no score.")
        trainer = getattr(log_metric := columns.get("log_metric"), "__self__", None)
        if hasattr(trainer, "args") and not self._has_begun:
            self._begin_trl_run(trainer, columns["trainer_state"], max(map(len, questions)))

        results: list[JudgedCompletion | None] = []
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            places = range(start, min(start + _ROWS_AT_ONCE, len(rows)))
            stages = {i: readings(completions[i], states[i], by_sentence) for i in places}
            said = self._ask([(questions[i], stages[i]) for i in places])
            for i in places:
                self._report_failures(questions[i], stages[i][-1][1], said, "trainer_state" in columns)
                results.append(self._result(questions[i], answer(completions[i]), stages[i], said))
        whole = [row if row and row.is_whole else None for row in results]
        if log_metric:
            self._log(log_metric, [row for row, asked in zip(whole, questions, strict=True) if asked])
        return results if columns.get("keep_beginnings") is True else whole

    def _ask(self, rows: Sequence[tuple[Questions, Stages]]) -> dict[str, Answer]:
        """The answer to each message. A row's messages with the same context begin alike, so they form a group."""
        groups: dict[object, list[str]] = defaultdict(list)
        for number, (questions, stages) in enumerate(rows):
            replies = [reply for _, reply in stages if says_something(reply)]
            for question, _ in questions.values():
                groups[number, question.context] += [self._message(question, reply) for reply in replies]
        return self._reader.ask(self._placed(), list(groups.values()), self.max_batch_tokens or self._run_batch_tokens)

    def _questions(self, row: Row) -> Questions:
        own = as_rubric(row.get(self.rubric_column)) if self.rubric_column else {}
        return {
            text: (
                question_for(text, row, self.scale, self.show_prompt is not False, is_template=text in self.questions),
                self.questions.get(text, 0.0) + own.get(text, 0.0),
            )
            for text in {**self.questions, **own}
        }

    def _message(self, question: Question, reply: Sequence[Block]) -> str:
        as_one_text = not (self._is_chat or self._separate_prompt) and self._model.encoder.is_encoder_decoder
        return message(question, reply, self.scale, as_one_text)

    def _result(
        self, questions: Questions, text: str, stages: Stages, said: dict[str, Answer]
    ) -> JudgedCompletion | None:
        """A sentence after which the judge left any question unanswered is joined to the next one."""
        scale, weights = self.scale, {written: weight for written, (_, weight) in questions.items()}
        if not any(sizes := [abs(weight) for weight in weights.values()]):
            return None
        ends, scores, training_scores = [0], [0.0], [0.0]
        values: dict[str, float | None] = dict.fromkeys(questions)
        for (_, end), reply in stages:
            score, training_score = scale.lowest, 0.0  # saying nothing would be the easiest way to avoid every fault
            if says_something(reply):
                found = (said.get(self._message(question, reply)) for question, _ in questions.values())
                answers = [each for each in found if each and each.is_on_scale]
                if len(answers) < len(questions):
                    continue
                expected = [scale.expected(each) for each in answers]
                values = dict(zip(questions, expected, strict=True))
                score = fmean(map(scale.wanted, expected, weights.values()), sizes)
                training_score = fmean(map(scale.training_score, answers, weights.values()), sizes)
            ends.append(end)
            scores.append(score)
            training_scores.append(training_score)
        if not (spans := list(pairwise(ends))):
            return None
        credits, training_credits = ([b - a for a, b in pairwise(each)] for each in (scores, training_scores))
        return JudgedCompletion(credits, spans, text, values, weights, training_credits, scale.is_graded)

    def _report_failures(
        self, questions: Questions, reply: list[Block], said: dict[str, Answer], in_training: bool
    ) -> None:
        """A text is never cut to fit, because the policy could then write anything after the cut."""
        for question, _ in questions.values() if says_something(reply) else ():
            asked = self._message(question, reply)
            if (found := said.get(asked)) is None:
                length = sum(len(text) for _, text in reply)
                fault = (
                    f"With its prompt and question, a completion of {length:,} characters "
                    f"{self._reader.limit(self._model)}. The judge's message begins {asked[:60]!r}."
                )
                if not in_training:  # in training, an error would lose the run
                    raise ValueError(fault)
                self._warn(
                    f"{fault} Such a completion has no score, and judge/unanswered counts it. If that share grows, "
                    "lower max_completion_length or use a judge that reads more.",
                    once_for="too long",
                )
            elif not found.is_on_scale:
                self._warn(
                    f"The judge began an answer with {found.other!r} in place of {self.scale}, so that completion has "
                    "no score.",
                    once_for="no answer",
                )

    def _require_answers(self) -> None:
        """Try each question on an ordinary text, so that an unfit judge is refused before any long work."""
        row = {"prompt": "When do you open?"} | {name: f"the {name}" for name in self._columns}
        show_prompt = self.show_prompt is not False and self._is_chat
        asked = {
            text: self._message(question_for(text, row, self.scale, show_prompt, is_template=True), _TRIAL_REPLY)
            for text in self.questions or [_TRIAL_QUESTION]
        }
        # The model is not moved yet, since a trainer may choose its device.
        said = self._reader.ask(self._model, [list(asked.values())])
        for text, trial in asked.items():
            if (found := said.get(trial)) is None:
                raise ValueError(f"Even with a short reply, the question {text!r} {self._reader.limit(self._model)}.")
            if found.other is not None or not found.is_on_scale:
                raise ValueError(
                    f"Asked {text!r}, the judge begins its answer with {found.other!r}. The probability of "
                    f"{self.scale} is only {sum(found.probabilities):.0%}. Use an instruction-tuned model with its "
                    "thinking turned off, and a question that one of these words answers."
                )

    def _warn(self, text: str, once_for: str | None = None) -> None:
        if (once_for or text) not in self._warnings:
            self._warnings.add(once_for or text)
            logger.warning(text)

    def _log(self, log_metric: Any, rows: list[JudgedCompletion | None]) -> None:
        """Every process must log the same names, since TRL gathers each one."""
        log_metric(f"{self.__name__}/unanswered", rows.count(None) / max(len(rows), 1))
        for number, question in enumerate(self.questions if len(self.questions) > 1 else (), 1):
            known = [value for row in rows if row and (value := row.answers[question]) is not None]
            log_metric(f"{self.__name__}/yes_{number}", sum(known) / max(len(known), 1))
        if self.api:
            log_metric(f"{self.__name__}/requests", self.api.requests)
            log_metric(f"{self.__name__}/tokens", self.api.tokens)

    @property
    def truncated_prompts(self) -> int:
        """Always 0, because a judge never cuts a text."""
        return 0

    def _place(self, scoring: Scoring) -> None:
        if isinstance(self._model, LanguageModel):
            super()._place(scoring)
        elif server_of(self.api.base_url if self.api else self._model.url) == scoring.sampler_url:
            raise ValueError("The judge's server also samples, so each sync would change the judge. Start another.")

    def _settings(self) -> dict[str, Any]:
        settings = {name: getattr(self, name) for name in _SETTINGS}
        if self._separate_prompt:
            settings["separate_prompt"] = True
        if self.api:
            return settings | {name: getattr(self.api, name) for name in ("model", "base_url", "top_k", "extra_body")}
        return settings | self._model.server_settings

    def _checksums(self) -> Sequence[str]:
        return () if self.api else super()._checksums()

    def _save_weights(self, folder: Path) -> None:
        if not self.api:
            super()._save_weights(folder)

    @classmethod
    def _restore(cls, folder: Path, parts: list[Reward], settings: dict[str, Any], **kwargs: Any) -> Reward:
        own = {name: settings[name] for name in (*_SETTINGS, "top_k", "extra_body") if name in settings} | kwargs
        if "base_url" in settings:
            saved, given = settings["base_url"], own.pop("base_url", None) or own.get("url")
            if isinstance(given, dict):
                given = {server_of(old): new for old, new in given.items()}.get(server_of(saved))
            options = {name: own[name] for name in ("api_key", *_HOSTED_OPTIONS) if name in own}
            api = ChatAPI(settings["model"], given or saved, trusted=bool(given), **options)
            return cls(api, **{name: own[name] for name in _SETTINGS})  # loading arguments are for local models
        options = {name: own.pop(name) for name in ("url", *_SERVER_OPTIONS) if name in own}
        if "url" in settings:
            judge = cls(
                ServedModel.from_pretrained(folder, settings["url"], max_length=own["max_length"], **options), **own
            )
        else:
            judge = cls(folder, dtype=own.pop("dtype", "auto"), **own)  # the precision in which it gave its scores
        judge._separate_prompt = settings.get("separate_prompt", False)
        if "note_without_chat" in settings and not judge._is_chat and judge.show_prompt is None:
            logger.warning(f"{folder}: {settings['note_without_chat']}")
        return judge


def _open_hosted(model: Any, base_url: Any, api_key: str | None, chat_template_kwargs: Any, options: Any) -> ChatAPI:
    given = _remote_options(options, _HOSTED_OPTIONS)
    if isinstance(model, ChatAPI):
        return model
    if not isinstance(model, str) or is_url(model):
        raise ValueError("With base_url, the model is the provider's name for it, such as 'gpt-4.1-mini'.")
    if chat_template_kwargs:
        given["extra_body"] = {"chat_template_kwargs": chat_template_kwargs, **given.get("extra_body", {})}
    return ChatAPI(model, base_url, api_key, **given)


def _remote_options(options: dict[str, Any], known: Sequence[str]) -> dict[str, Any]:
    given = {name: value for name, value in options.items() if value is not None and name != "trust_remote_code"}
    if unknown := sorted(given.keys() - set(known)):
        raise ValueError(f"{unknown[0]} is not a setting of a judge on a server. Leave it out.")
    return given
