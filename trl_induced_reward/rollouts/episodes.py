"""Episodes: a model replies, the tools that it called run, and it replies again, until it calls no tool."""

import json
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object

from ..compute.inference import on_every_process
from ..compute.sampling import derive_seed
from ..protocols import Decoding, Episode, Ids, Rollout, Row, Sample, Tokens, Turns
from ..text.chat_settings import POLICY_SETTINGS, settings_for
from ..text.encoding import Encoder
from ..text.tool_calls import ReplyParser, result_ids
from .tools import MALFORMED_CALL, Session, Toolbox

Draw = Callable[[Sequence[Ids], Decoding, Sequence[int]], list[Sample]]  # as `Sampler.sample`

EPISODE_FILES = "episodes-*.json"  # in a checkpoint, one for each process


@dataclass
class _Running:
    """An episode that is being played."""

    row: Row
    seed: int
    session: Session
    episode: Episode
    context: Ids  # all that the model reads before its next reply
    limit: int  # the length that the prompt, the replies and the results may reach together
    turns: list[Tokens] = field(default_factory=list)
    log_probs: list[torch.Tensor] = field(default_factory=list)
    truncated: bool = False


class Episodes:
    """Plays episodes with any model, and keeps the last ones that training asked for, so that none is played twice.

    Args:
        toolbox: The tools and environments.
        policy: The policy's encoder.
        max_iterations: The most replies whose calls are run in one episode.
        read_environments: Calls the reward functions on episodes that still have their environments.

    Attributes:
        at_once: The most episodes that are under way together, each with an environment of its own.
    """

    def __init__(
        self,
        toolbox: Toolbox,
        policy: Encoder,
        max_iterations: int | None,
        read_environments: Callable[[Sequence[Rollout]], None],
    ) -> None:
        self._read_environments, self.at_once = read_environments, 1
        self.toolbox, self._policy, self._max_iterations = toolbox, policy, max_iterations
        self._parser = cache(ReplyParser)
        self._parser(policy)  # refuses a model that cannot call tools before the run starts
        self._kept: dict[int, dict[str, Any]] = {}  # by seed, which is different for each of a run's episodes

    def with_tools(self, row: Row) -> Row:
        """The row, with the tools' schemas for the chat template of any model that reads it."""
        if isinstance(row["prompt"], str):
            raise ValueError("With tools, a prompt must be a list of messages, such as [{'role': 'user', ...}].")
        schemas = self.toolbox.schemas(row)
        row = {**row, POLICY_SETTINGS: ({"tools": schemas} if schemas else {}) | self._policy.chat_settings}
        shown = {tool.get("function", tool)["name"] for tool in self._shown(self._policy, row)}
        if hidden := [name for tool in schemas if (name := tool["function"]["name"]) not in shown]:
            raise ValueError(
                f"The policy would not see the tool {hidden[0]!r}, because the config's `tools` or a `tools` column "
                "lists other tools. Remove that list, or add this tool to it."
            )
        return row

    def opened(self, rows: Sequence[Row]) -> list[Row]:
        """The rows as the policy reads them before its first reply. An environment is reset, and no tool runs."""
        return [self._reset(self.toolbox.lend([row])[0], row, seed) for seed, row in enumerate(rows)]

    def play(
        self,
        encoder: Encoder,
        draw: Draw,
        rows: Sequence[Row],
        seeds: Sequence[int],
        decoding: Decoding,
        states: Sequence[Any] | None = None,
        first_reply_only: bool = False,
        in_lockstep: bool = False,
    ) -> list[Rollout]:
        """An episode for each row, in the tokens of the model that `encoder` and `draw` belong to.

        The episodes advance together: all replies are sampled in one batch, and then all their calls run.

        Args:
            states: The `trainer_state` for each episode. Without them, the episodes are not scored.
            first_reply_only: Whether to end each episode before any tool runs.
            in_lockstep: Whether every process must call `draw` equally often, as those that share a vLLM engine must.
        """
        rollouts, iterations = [], 0 if first_reply_only else self._max_iterations
        for start in range(0, len(rows), self.at_once):
            part = slice(start, start + self.at_once)
            ended = self._run(encoder, draw, rows[part], seeds[part], decoding, iterations, in_lockstep)
            own = [_rollout(encoder, each, states and states[place]) for place, each in enumerate(ended, start)]
            if states and self.toolbox.has_environments:
                self._read_environments(own)
            for each in ended:
                each.episode.environment = None
            rollouts += own
        return rollouts

    def once(
        self, rows: Sequence[Row], seeds: Sequence[int], play: Callable[[list[int]], list[Rollout]]
    ) -> list[Rollout]:
        """An episode for each row. `play` is asked only for the places whose episodes a checkpoint did not hold."""
        new = [place for place, seed in enumerate(seeds) if seed not in self._kept]
        self._kept = {seed: self._kept[seed] for seed in seeds if seed in self._kept}
        self._kept |= {seeds[place]: _record(rollout) for place, rollout in zip(new, play(new), strict=True)}
        return [_restored(self.with_tools(row), self._kept[seed]) for row, seed in zip(rows, seeds, strict=True)]

    def forget(self) -> None:
        """Drop the kept episodes, because the behavior policy that wrote them has changed."""
        self._kept = {}

    def save(self, folder: Path, process: int, processes: int) -> None:
        """Every process writes its own file into the checkpoint."""
        folder.mkdir(parents=True, exist_ok=True)
        for stale in folder.glob(EPISODE_FILES):  # from an earlier attempt with more processes
            if int(stale.stem.partition("-")[2]) >= processes:
                stale.unlink(missing_ok=True)
        with (folder / EPISODE_FILES.replace("*", str(process))).open("w") as file:
            json.dump(self._kept, file, default=str)

    def load(self, folder: Path) -> None:
        """Read every process's file, since the number of processes may have changed."""
        files = (json.loads(file.read_bytes()) for file in folder.glob(EPISODE_FILES))
        self._kept = {int(seed): record for kept in files for seed, record in kept.items()}

    def _run(
        self,
        encoder: Encoder,
        draw: Draw,
        rows: Sequence[Row],
        seeds: Sequence[int],
        decoding: Decoding,
        iterations: int | None,
        in_lockstep: bool,
    ) -> list[_Running]:
        checked: Any = on_every_process if in_lockstep else lambda work: work()
        everyone: Any = gather_object if in_lockstep else list
        waiting = running = checked(lambda: self._begin(encoder, rows, seeds, decoding.max_new_tokens))
        while any(everyone([bool(waiting)])):
            # A batch has one length limit, which must fit the model after each of its contexts.
            room = max(everyone([max((each.limit - len(each.context) for each in waiting), default=1)]))
            batch = [each for each in waiting if len(each.context) + room <= encoder.max_length]
            later = [each for each in waiting if len(each.context) + room > encoder.max_length]
            advance = partial(self._advance, encoder, draw, batch, replace(decoding, max_new_tokens=room), iterations)
            waiting = later + checked(advance)
        return running

    def _begin(self, encoder: Encoder, rows: Sequence[Row], seeds: Sequence[int], budget: int) -> list[_Running]:
        running = []
        for row, seed, session in zip(rows, seeds, self.toolbox.lend(rows), strict=True):
            row = self._reset(session, row, seed)
            prompt, episode = encoder.prompt(row, budget), Episode([], environment=session.environment)
            running.append(_Running(row, seed, session, episode, prompt, len(prompt) + budget))
        return running

    def _reset(self, session: Session, row: Row, seed: int) -> Row:
        # An environment that draws its task at random must draw the same one in a resumed run.
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        return {**self.with_tools(row), "prompt": self.toolbox.reset(session, row)}

    def _advance(
        self, encoder: Encoder, draw: Draw, batch: list[_Running], decoding: Decoding, iterations: int | None
    ) -> list[_Running]:
        """Sample a reply in each episode and run its calls. Return the episodes that go on."""
        seeds = [derive_seed(each.seed, len(each.turns)) for each in batch]
        calling, calls = [], []
        for each, sample in zip(batch, draw([each.context for each in batch], decoding, seeds), strict=True):
            ids = tuple(sample.ids[: each.limit - len(each.context)])
            message, malformed = self._parser(encoder).parse(each.context, ids, self._shown(encoder, each.row) or None)
            each.episode.messages.append(message)
            each.turns.append(Tokens(each.context, ids))
            each.log_probs.append(sample.log_probs[: len(ids)])
            each.context, each.truncated = each.context + ids, encoder.is_truncated(ids)
            own = [MALFORMED_CALL] if malformed else message.get("tool_calls")
            if own and not each.truncated and (iterations is None or len(each.turns) <= iterations):
                calling.append(each)
                calls.append(own)
        for each, outcomes in zip(calling, self.toolbox.run([each.session for each in calling], calls), strict=True):
            results = [dict(result) for result, _ in outcomes]
            each.episode.failed_calls += [failed for _, failed in outcomes]
            each.context += result_ids(encoder, each.row, results)
            each.truncated = len(each.context) >= each.limit
            if not each.truncated:
                each.episode.messages += results
        return [each for each in calling if not each.truncated]

    @staticmethod
    def _shown(encoder: Encoder, row: Row) -> list[dict[str, Any]]:
        return settings_for(row, encoder.chat_settings).get("tools") or []


def _rollout(encoder: Encoder, ended: _Running, state: Any) -> Rollout:
    text = "\n".join(encoder.decode(turn.completion) for turn in ended.turns)
    return Rollout(
        ended.row, Turns.of(ended.turns), torch.cat(ended.log_probs), text, ended.truncated, state, ended.episode
    )


def _record(rollout: Rollout) -> dict[str, Any]:
    """The rollout as JSON values, without its environment. Each turn's prompt is a prefix of `ids`."""
    assert rollout.episode
    last = rollout.tokens.turns[-1]
    return {
        "prompt": rollout.row["prompt"],
        "ids": last.prompt + last.completion,
        "replies": [(len(prompt), len(prompt) + len(reply)) for prompt, reply in rollout.tokens.turns],
        "log_probs": rollout.log_probs.tolist(),
        "text": rollout.text,
        "truncated": rollout.truncated,
        "episode": vars(rollout.episode),
    }


def _restored(row: Row, record: dict[str, Any]) -> Rollout:
    ids, episode = tuple(record["ids"]), Episode(**record["episode"])
    tokens = Turns.of([Tokens(ids[:start], ids[start:end]) for start, end in record["replies"]])
    row, log_probs = {**row, "prompt": record["prompt"]}, torch.tensor(record["log_probs"])
    return Rollout(row, tokens, log_probs, record["text"], record["truncated"], None, episode)


def tool_metrics(rollouts: Sequence[Rollout]) -> dict[str, list[Any]]:
    """Columns whose means are TRL's metrics: the calls in an episode, and the share of calls that failed."""
    failed = [rollout.episode.failed_calls for rollout in rollouts if rollout.episode]
    return {"tools/call_frequency": list(map(len, failed)), "tools/failure_frequency": failed} if failed else {}
