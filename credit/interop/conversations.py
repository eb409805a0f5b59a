"""A response of several chat messages as one text, and which parts of it the policy wrote."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from credit.core.errors import CreditError, wrap_errors
from credit.text.prompts import is_chat


class ResponseText(NamedTuple):
    """`observations` are the (start, end) character spans that the policy did not write, such as a tool's messages."""

    text: str
    observations: list[tuple[int, int]]

    def action_mask(self, tokens: Sequence[str]) -> list[bool]:
        """For tokens that join to `text`. A token is the policy's if its last character is."""
        mask = []
        for token_end in accumulate(map(len, tokens)):
            in_observation = any(start < token_end <= end for start, end in self.observations)
            mask.append(not in_observation)
        return mask


def response_text(prompt: Any, response: Any, tokenizer: Any) -> ResponseText:
    """`prompt` and `response` are each text or chat messages."""
    if isinstance(response, str):
        return ResponseText(response, observations=[])
    if len(response) == 1 and _has_only_content(response[0]):
        return ResponseText(response[0]["content"] or "", observations=[])
    prompt_messages = prompt if is_chat(prompt) else [{"role": "user", "content": prompt}]
    return _render_response(prompt_messages, response, tokenizer)


def join_messages(messages: Sequence[Any]) -> str:
    """What stands in for a chat template if the tokenizer has none."""
    return "".join(f"{message['content'] or ''}\n" for message in messages)


def _has_only_content(message: Any) -> bool:
    """False if it has tool calls, say, which only the chat template can write out."""
    return not any(value for key, value in message.items() if key not in ("role", "content"))


def _render_response(prompt: Sequence[Any], response: Sequence[Any], tokenizer: Any) -> ResponseText:
    """Finds where each of the assistant's messages begins and ends by rendering the conversation up to there."""

    def render(message_count: int, add_generation_prompt: bool) -> str:
        messages = [*prompt, *response[:message_count]]
        if not tokenizer.chat_template:
            return join_messages(messages)
        with wrap_errors(f"The chat template failed on {response!r:.80}"):
            return tokenizer.apply_chat_template(messages, add_generation_prompt=add_generation_prompt, tokenize=False)

    conversation = render(len(response), add_generation_prompt=False)
    prompt_length = len(render(0, add_generation_prompt=True))
    text = conversation[prompt_length:]

    gaps = []  # before, between and after the assistant's messages
    gap_start = 0
    for index, message in enumerate(response):
        if message["role"] != "assistant":
            continue
        before = render(index, add_generation_prompt=True)
        after = render(index + 1, add_generation_prompt=False)
        if not (conversation.startswith(before) and conversation.startswith(after)):
            raise CreditError(
                f"The chat template rewrites earlier turns of {response!r:.60}, so what the policy wrote cannot be "
                "told from the rest. Give the response as text."
            )
        gaps.append((gap_start, len(before) - prompt_length))
        gap_start = len(after) - prompt_length
    gaps.append((gap_start, len(conversation) - prompt_length))
    return ResponseText(text, observations=[(start, end) for start, end in gaps if end > start])
