"""`Episode`: the tokens of one game as it is played, and the environment that answers them."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from credit.core.errors import require, wrap_errors
from credit.core.row_values import stable_number
from credit.envs.environment import Environment, EnvRunner, EpisodeError
from credit.text.prompts import encode

START, ENDING, ERROR = "episode_start", "episode_ending", "episode_error"
PER_TOKEN = ("ids", "actions", "logprobs", "entropy", "turn", "turn_rewards", "state")
_ACTION = "\ue000action\ue000"  # private-use characters, which no template or observation holds


class ObservationEncoder:
    """Observations as ids. What the policy wrote is never encoded again."""

    def __init__(self, tokenizer: Any, chat: bool, stops: set[int], context: int) -> None:
        require(tokenizer is not None, "An environment reads text, but this model has no tokenizer. Pass tokenizer=.")
        self.tokenizer, self.chat, self.stops, self.context = tokenizer, chat, stops, context
        self._known: dict[str, list[int]] = {}

    def between_turns(self, observation: Any, last: int, chat: bool) -> list[int]:
        """What follows an action whose `last` token is this. In a chat, all that the template puts before the next."""
        if (key := repr((observation, last in self.stops and last, chat))) not in self._known:
            require(
                chat or isinstance(observation, str), "An observation is messages, but the first was not. Set chat."
            )
            with wrap_errors(f"The tokenizer failed on the observation {observation!r:.60}"):
                text = self._templated(observation, last) if chat else observation
                self._known[key] = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return self._known[key]

    def _templated(self, observation: Any, last: int) -> str:
        reply = [{"role": "user", "content": observation}] if isinstance(observation, str) else observation
        messages = [{"role": "user", "content": "."}, {"role": "assistant", "content": _ACTION}, *reply]
        whole = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        require(_ACTION in whole, "The chat template drops earlier answers, so it cannot hold an episode.")
        after, stop = whole.partition(_ACTION)[2], self.tokenizer.decode([last]) if last in self.stops else ""
        return after.lstrip(" ").removeprefix(stop) if after.lstrip(" ").startswith(stop) and stop else after


class Episode:
    """`ending` is None while it goes on, and then "finished", "cut off" or "failed".

    Attributes:
        tokens: a list for each of `PER_TOKEN`.
        unread: the last of its ids, which the model has yet to read.
    """

    def __init__(self, arena: EnvRunner, wording: ObservationEncoder, start: Mapping[str, Any]) -> None:
        self._arena, self._wording, self.start = arena, wording, start
        self.tokens: dict[str, list[Any]] = {name: [] for name in PER_TOKEN}
        self.ending: str | None = None
        self.error: EpisodeError | None = None
        self._environment: Environment | None = None
        self.rewards, self.unread, self._action = list[float](), list[int](), list[int]()
        self.observation, self.prompt = start["options"]["prompt"], [0]  # stand-ins, should reset fail
        try:
            self._environment = environment = arena.call(arena.make)
            first = arena.reset(environment, start)
        except EpisodeError as error:
            self.end("failed", error)
            return
        self.observation, self._state = first.observation, stable_number(first.state)
        self._chat = wording.chat or not isinstance(first.observation, str)
        (self.prompt,) = encode([first.observation], wording.tokenizer, wording.chat)

    @property
    def reward(self) -> float | None:
        return None if self.ending == "failed" else math.fsum(self.rewards)

    @property
    def place(self) -> int:
        """Which of its random numbers the next token takes. Each turn has its own run of them."""
        return len(self.rewards) * self._arena.max_new_tokens + len(self._action)

    def act(self, token: int, logprob: float = 0.0, entropy: float = 0.0) -> None:
        self._add(token, True, logprob, entropy)
        self._action.append(token)
        if token in self._wording.stops or len(self._action) == self._arena.max_new_tokens:
            self.submit(self._action)

    def submit(self, action: list[int]) -> None:
        """End the turn with this action, and take in the environment's answer."""
        assert self._environment is not None
        arena, wording, self._action = self._arena, self._wording, []
        try:
            step = arena.step(self._environment, wording.tokenizer.decode(action, skip_special_tokens=True))
        except EpisodeError as error:
            self.end("failed", error)
            return
        if self.tokens["ids"]:
            self.tokens["turn_rewards"][-1] = step.reward
        seen = [] if step.terminated else wording.between_turns(step.observation, (action or [-1])[-1], self._chat)
        fits = len(self.prompt) + len(self.tokens["ids"]) + len(seen) + arena.max_new_tokens <= wording.context
        for token in seen if fits else ():
            self._add(token, False, 0.0, 0.0)
        self.rewards.append(step.reward)
        self._state = stable_number(step.state)
        if step.terminated or step.truncated or not fits or len(self.rewards) == arena.max_turns:
            self.end("finished" if step.terminated else "cut off")

    def end(self, ending: str, error: EpisodeError | None = None) -> None:
        if self.ending is None:
            self.ending, self.error = ending, error
            with suppress(EpisodeError):  # its result stands
                self._arena.close(self._environment)

    def _add(self, token: int, written: bool, logprob: float, entropy: float) -> None:
        values = (token, written, logprob, entropy, len(self.rewards), 0.0, self._state)
        for held, value in zip(self.tokens.values(), values, strict=True):
            held.append(value)
        self.unread.append(token)
