"""The tools and environments that a policy may call, with the meanings that they have in TRL's `GRPOTrainer`."""

import copy
import inspect
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from transformers.utils import get_json_schema

from ..protocols import Messages, Row
from ..text.messages import plain, printable
from .running import Job, Outcome, Worker, run_all

logger = logging.getLogger(__name__)

Factory = Callable[[], Any]
MALFORMED_CALL = {"type": "malformed"}  # stands for a call that could not be parsed
_PARTS = ("text", "image", "audio", "video")  # the types of a message's content parts


class Session(NamedTuple):
    """What one episode may call. Its environment stays in one thread, because a database connection may need that."""

    tools: dict[str, Job]
    environment: Any = None
    worker: Worker | None = None


class Toolbox:
    """Lends each episode an environment, and runs the episodes' calls."""

    def __init__(self, tools: Sequence[Any] | None, factory: Factory | Mapping[str, Factory] | None, args: Any) -> None:
        self._functions, self._args, self._warned = list(tools or ()), args, set[tuple[str, type]]()
        self.is_routed, self.has_environments = isinstance(factory, Mapping), factory is not None
        self._factories: dict[Any, Any] = dict(factory) if isinstance(factory, Mapping) else {None: factory}
        if not all(callable(tool) and hasattr(tool, "__name__") for tool in self._functions):
            raise ValueError("The trainer's tools must be functions. To only show schemas, use the config's tools.")
        self._pools = {name: [self._new_session(name)] for name in self._factories}
        self._schemas = {
            name: [get_json_schema(tool) for tool, _ in pool[0].tools.values()] for name, pool in self._pools.items()
        }

    def schemas(self, row: Row) -> list[dict[str, Any]]:
        """The JSON schemas of the tools that the row's episodes may call."""
        return self._schemas[self._environment_name(row)]

    def lend(self, rows: Sequence[Row]) -> list[Session]:
        """A session for each row. Environments are reused, so this takes back the sessions that were lent before."""
        for pool in self._pools.values():
            pool[:] = [session for session in pool if not (session.worker and session.worker.has_hung)]
        lent, sessions = Counter[Any](), []
        for name in map(self._environment_name, rows):
            if lent[name] == len(self._pools[name]):
                self._pools[name].append(self._new_session(name))
            sessions.append(self._pools[name][lent[name]])
            lent[name] += 1
        return sessions

    def reset(self, session: Session, row: Row) -> Messages:
        """Reset the environment, and return the row's prompt with the environment's observation appended."""
        if session.environment is None:
            return row["prompt"]
        columns = {name: value for name, value in row.items() if not (self.is_routed and name == "environment")}
        [observation] = self._required([(partial(session.environment.reset, **columns), session.worker)])
        *earlier, last = row["prompt"]
        if observation is None:
            return row["prompt"]
        return [*earlier, {**last, "content": plain([last]) + plain([{"content": observation}])}]

    def run(self, sessions: Sequence[Session], calls: Sequence[Sequence[Row]]) -> list[list[tuple[Row, bool]]]:
        """Run each episode's calls. Return a tool message for each call, and whether the call failed."""
        rounds: dict[int, dict[tuple[int, int], Job]] = defaultdict(dict)
        for episode, (session, own) in enumerate(zip(sessions, calls, strict=True)):
            synchronous = 0  # an episode's synchronous calls run in order, one in each round
            for place, call in enumerate(own):
                job = _job(session, call)
                is_async = inspect.iscoroutinefunction(job[0])
                rounds[0 if is_async else synchronous][episode, place] = job
                synchronous += not is_async
        outcomes: dict[tuple[int, int], Outcome] = {}
        for _, jobs in sorted(rounds.items()):
            outcomes.update(zip(jobs, self._run(list(jobs.values())), strict=True))
        return [
            [self._result(session, call, outcomes[episode, place]) for place, call in enumerate(own)]
            for episode, (session, own) in enumerate(zip(sessions, calls, strict=True))
        ]

    def rewards(self) -> list[Callable[..., list[float | None]]]:
        """A reward function for each class of environment that has `get_reward`, named after the class."""
        classes = dict.fromkeys(type(pool[0].environment) for pool in self._pools.values())
        return [self._reward_of(each) for each in classes if hasattr(each, "get_reward")]

    def _reward_of(self, environment_class: Any) -> Any:
        def reward(environments: Sequence[Any], **_: Any) -> list[float | None]:
            workers = {id(session.environment): session.worker for pool in self._pools.values() for session in pool}
            jobs = [(each.get_reward, workers[id(each)]) for each in environments if type(each) is environment_class]
            scores = iter(self._required(jobs))
            return [next(scores) if type(each) is environment_class else None for each in environments]

        reward.__name__ = environment_class.__name__
        vars(reward).update(kind=getattr(environment_class.get_reward, "kind", None))
        return reward

    def _environment_name(self, row: Row) -> Any:
        if (name := row.get("environment") if self.is_routed else None) not in self._factories:
            raise ValueError(f"A row has environment={name!r}. environment_factory has: {list(self._factories)}.")
        return name

    def _new_session(self, name: Any) -> Session:
        mode, environment = self._args.threaded_tools, None
        worker = None if mode == "none" else Worker()  # its thread starts at its first job
        jobs: list[Job] = [(function, worker if mode == "all" else None) for function in self._functions]
        if factory := self._factories[name]:
            [environment] = self._required([(factory, worker)])
            methods = [method for method, _ in inspect.getmembers(type(environment), inspect.isfunction)]
            if "reset" not in methods:
                raise ValueError(f"The environment {type(environment).__name__} needs a reset method.")
            public = [method for method in methods if method not in ("reset", "get_reward") and method[0] != "_"]
            jobs += [(getattr(environment, method), worker) for method in public]
        if repeated := [name for name, count in Counter(tool.__name__ for tool, _ in jobs).items() if count > 1]:
            raise ValueError(f"Two tools are named {repeated[0]!r}, so the policy cannot choose between them.")
        return Session({job[0].__name__: job for job in jobs}, environment, worker)

    def _run(self, jobs: Sequence[Job]) -> list[Outcome]:
        return run_all(jobs, self._args.tool_timeout, self._args.max_concurrent_tool_calls)

    def _required(self, jobs: Sequence[Job]) -> list[Any]:
        """Run an environment's own code. A failure there is not the policy's doing, so it is raised."""
        outcomes = self._run(jobs)
        for _, error in outcomes:
            if error is not None:
                raise error
        return [outcome.value for outcome in outcomes]

    def _result(self, session: Session, call: Row, outcome: Outcome) -> tuple[Row, bool]:
        name, (value, error) = call.get("function", call).get("name", "unknown"), outcome
        if error is not None:
            value = {"error": str(error)}
            if name in session.tools and (name, type(error)) not in self._warned:
                self._warned.add((name, type(error)))
                logger.warning(
                    f"The tool {name} raised {printable(repr(error)[:200])}. The policy reads "
                    "the error as the result. Further errors are counted in tools/failure_frequency."
                )
        is_parts = (
            isinstance(value, list) and value and all(isinstance(x, Mapping) and x.get("type") in _PARTS for x in value)
        )
        content = plain([{"content": value}]) if is_parts else str(value)
        # A tokenizer refuses the lone surrogates that undecodable file names and output leave in a string.
        name, content = (text.encode(errors="replace").decode() for text in (name, content))
        return {"role": "tool", "name": name, "content": content}, error is not None


def with_prompts(dataset: Any) -> Any:
    """Add an empty prompt to a data set that has none, for environments whose `reset` returns the whole task."""
    empty = {"prompt": [{"role": "user", "content": ""}]}
    if isinstance(dataset, Mapping):
        return {name: with_prompts(part) for name, part in dataset.items()}
    if isinstance(dataset, list):
        return [empty | row if isinstance(row, dict) else row for row in dataset]
    lacks_prompts = hasattr(dataset, "map") and "prompt" not in next(iter(dataset), empty)
    return dataset.map(lambda _: empty) if lacks_prompts else dataset


def _job(session: Session, call: Row) -> Job:
    def refuse(reason: str) -> None:
        raise ValueError(reason)

    function = call.get("function", call)
    if call is MALFORMED_CALL or not isinstance(function["arguments"], Mapping):
        return partial(refuse, "The tool call is malformed."), None
    if function["name"] not in session.tools:
        return partial(refuse, f"Tool {function['name']} not found."), None
    tool, worker = session.tools[function["name"]]
    return partial(tool, **copy.deepcopy(function["arguments"])), worker
