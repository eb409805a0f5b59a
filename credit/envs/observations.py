"""Turns an environment's observations into token ids. What the policy wrote is never encoded again."""

from collections.abc import Mapping, Sequence
from typing import Any

from credit.core.errors import require, wrap_errors
from credit.core.tokenize import encode_continuation, hidden_ids
from credit.sampling.stop_strings import StopStrings
from credit.text.encoding import as_messages, render_chat

_ACTION_MARKER = "\ue000action\ue000"  # private-use characters, which no template or observation holds


class ObservationEncoder:
    """Holds what a batch of episodes needs to know of the model.

    Attributes:
        chat: whether text observations go through the chat template.
        stop_ids, stop_strings: what ends a turn.
        context_length: the most tokens in an episode, its first observation included.
    """

    def __init__(
        self, tokenizer: Any, chat: bool, stop_ids: set[int], context_length: int, stop: Sequence[str] = ()
    ) -> None:
        require(tokenizer is not None, "An environment reads text, but this model has no tokenizer. Pass tokenizer=.")
        self.tokenizer = tokenizer
        self.chat = chat
        self.stop_ids = stop_ids
        self.stop_strings = StopStrings(stop, tokenizer)
        self.context_length = context_length
        self._encoded: dict[str, list[int]] = {}
        self._hidden_ids = hidden_ids(tokenizer)

    def decode(self, action: list[int]) -> str:
        return self.tokenizer.decode([token for token in action if token not in self._hidden_ids])

    def between_turns(self, observation: Any, action: list[int], chat: bool, options: Mapping[str, Any]) -> list[int]:
        """The ids that follow an action. In a chat, they are all that the template puts before the next action.

        `options` are the columns of the data that go to the template.
        """
        stop_id = action[-1] if action and action[-1] in self.stop_ids else None
        key = repr((observation, stop_id, chat, options))
        if key not in self._encoded:
            require(
                chat or isinstance(observation, str), "An observation is messages, but the first was not. Set chat."
            )
            stop_text = "" if stop_id is None else self.tokenizer.decode([stop_id])
            text = self._templated(observation, stop_text, options) if chat else observation
            with wrap_errors(f"The tokenizer failed on the observation {observation!r:.60}"):
                self._encoded[key] = encode_continuation(self.tokenizer, text, after=stop_text)
        return self._encoded[key]

    def _templated(self, observation: Any, stop_text: str, options: Mapping[str, Any]) -> str:
        opening = [{"role": "user", "content": "."}, {"role": "assistant", "content": _ACTION_MARKER}]
        messages = [*opening, *as_messages(observation)]
        whole = render_chat(messages, options, self.tokenizer, add_generation_prompt=True)
        _, marker, after_action = whole.partition(_ACTION_MARKER)
        require(marker, "The chat template drops earlier answers, so it cannot hold an episode.")
        # If the policy has written the template's end-of-turn token itself, it is not written again.
        if stop_text and after_action.lstrip(" ").startswith(stop_text):
            return after_action.lstrip(" ").removeprefix(stop_text)
        return after_action
