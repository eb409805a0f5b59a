"""`Policy`: a causal language model that samples responses and scores them."""

import copy
import os
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from credit.core.errors import CreditError, require, wrap_errors
from credit.core.rollouts import Rollouts
from credit.envs.environment import EnvRunner
from credit.envs.rollout import play
from credit.models import capabilities
from credit.models.attention import response_attention
from credit.models.implicit import ImplicitRewardModel
from credit.models.loading import load_tokenizer, model_in, quietly
from credit.models.network import Network
from credit.oracle.true_credit import continued_rewards, true_credit
from credit.rewards.reward import Reward
from credit.sampling.builtin import respond
from credit.sampling.generate import draw
from credit.text.prompts import Example, as_examples, as_starts, encode, examples_of


class Policy:
    """A Hugging Face causal LM with its tokenizer. The model is kept in eval mode, so dropout never applies.

    Attributes:
        sample_batch: the most responses decoded at once.
        sampled: how many `responses` and `tokens` it and its frozen copies have sampled.
    """

    def __init__(self, model: Any, tokenizer: Any = None) -> None:
        capabilities.require_causal(model.eval())
        self.network, self.tokenizer, self.sample_batch = Network(model), tokenizer, 512
        self.sampled = Counter[str]()

    @classmethod
    def load(
        cls, model: Any, tokenizer: Any = None, *, device: torch.device | str | None = None, dtype: Any = torch.float32
    ) -> "Policy":
        """Load by hub name, folder or run folder, on CUDA if there is one; or wrap a model object where it is."""
        from transformers import AutoModelForCausalLM

        if isinstance(model, str | os.PathLike):
            name, device = os.fspath(model_in(model)), device or ("cuda" if torch.cuda.is_available() else "cpu")
            with (
                wrap_errors(f"Cannot load the model {name!r}", "Give the hub name or the folder of a causal LM."),
                quietly(name),
            ):
                model, loading = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, output_loading_info=True)
            missing = sorted(loading["missing_keys"])
            require(not missing, f"{name} has no weights for {missing[:3]}. Give a trained causal LM.")
        require(
            hasattr(model, "get_output_embeddings") and model.get_output_embeddings() is not None,
            f"model must be a hub name, a folder or a transformers causal LM, not a {type(model).__name__}.",
        )
        tokenizer = load_tokenizer((model.name_or_path or None) if tokenizer is None else tokenizer)
        with wrap_errors(f"Cannot use the device {device!r}", "Choose cpu, cuda or cuda:N."):
            model = model.to(device) if device else model
        return cls(model, tokenizer)

    @property
    def model(self) -> Any:
        return self.network.model

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def stop_ids(self) -> Tensor:
        named = [getattr(owner, "eos_token_id", None) for owner in (self.tokenizer, self.model.generation_config)]
        stops = {stop for ids in named if ids is not None for stop in ([ids] if isinstance(ids, int) else ids)}
        return torch.tensor(sorted(stops), dtype=torch.long, device=self.device)

    def sample(
        self,
        prompts: Any,
        group_size: int = 8,
        reward: Any = None,
        *,
        max_new_tokens: int = 64,
        temperature: float = 1.0,
        greedy: bool = False,
        chat: bool = False,
        seed: int | None = None,
        branching: Sequence[int] = (),
        branch_tokens: int | None = None,
    ) -> Rollouts:
        """Sample `group_size` responses to each prompt, recording their log-probabilities and entropy.

        Args:
            prompts: texts, chat messages or token ids; or dicts or a `Dataset` with those under "prompt".
            reward: a function in TRL's signature, "file.py:name", a reward model's name, or a list of them.
            chat: put text prompts through the chat template, as a user's message.
            seed: None draws from torch's global generator.
            branching, branch_tokens: sample a tree with this many children at each level, and tokens in each node. Its
                leaves, `group_size` of them, are the responses; fewer if some nodes end early. Adds the signal `node`.
        """
        require(min(group_size, max_new_tokens) >= 1, "group_size and max_new_tokens must be at least 1.")
        require(temperature > 0, "temperature must be positive. For the likeliest tokens, pass greedy=True.")
        examples = as_examples(prompts)
        if reward is not None:
            reward = reward if isinstance(reward, Reward) else Reward(reward, device=self.device)
            reward.check(examples[0])
        options: dict[str, Any] = {"temperature": temperature, "greedy": greedy, "chat": chat, "seed": seed}
        options |= {"max_new_tokens": max_new_tokens, "branching": branching, "branch_tokens": branch_tokens}
        rollouts = respond(self, examples, group_size, **options)
        return rollouts if reward is None else reward.score(rollouts, [examples[n] for n in rollouts.groups.tolist()])

    def play(
        self,
        environment: Any,
        starts: Any = 1,
        group_size: int = 8,
        reward: Any = (),
        *,
        max_turns: int = 16,
        max_new_tokens: int = 64,
        temperature: float = 1.0,
        greedy: bool = False,
        chat: bool = False,
        seed: int | None = None,
        timeout: float | None = 60.0,
    ) -> Rollouts:
        """Play `group_size` episodes from each start, a row an episode. See docs/environments.md.

        Args:
            environment: a class with `reset` and `step`, a function that makes one, or "file.py:name".
            starts: rows of data, each given to `reset` as `options`; or how many seeds to start from.
            reward: functions as for `sample`, which score whole episodes on top of the environment's rewards.
            max_new_tokens: for each turn.
            timeout: the seconds after which a call to the environment counts as failed.
        """
        require(group_size >= 1 and temperature > 0, "group_size must be at least 1, and temperature above 0.")
        arena, examples = EnvRunner(environment, max_turns, max_new_tokens, chat, timeout), as_starts(starts)
        reward = Reward(reward, device=self.device, arena=arena)
        reward.check(examples[0])
        episodes = play(self, arena, examples, group_size, temperature=temperature, greedy=greedy, seed=seed)
        return reward.score(episodes, examples_of(episodes))

    def read(self, rollouts: Rollouts, temperature: float | None = None) -> dict[str, Tensor]:
        """`logprobs` and `entropy` of the responses, each [B, T], by default at their sampling temperature."""
        here = rollouts.to(self.device)
        self._require_readable(here)
        outputs = self.network.read(here, temperature or here.temperature)
        return {name: values.to(rollouts.device) for name, values in outputs.items()}

    @torch.no_grad()
    def read_head(self, rollouts: Rollouts) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """What enters the head for each action, [N, d] in the order of `action_mask`; and the head, to logits."""
        here, network = rollouts.to(self.device), self.network
        self._require_readable(here)
        head = network.head or capabilities.linear_head(self.model)
        if head is None:
            raise CreditError(f"The head of {self!r} is not one linear layer. Supply the signals hidden and logits.")
        places = here.action_mask.flatten().cumsum(0).view_as(here.action_mask) - 1
        hidden = head.layer.weight.new_zeros(int(here.action_mask.sum()), head.layer.in_features)
        for batch in network.micro_batches(here, here.action_mask):
            hidden[batch.pick(places)] = network.hidden_states(batch).to(hidden.dtype)
        return hidden, head.logits

    def read_attention(
        self, rollouts: Rollouts, layers: Callable[[int], Collection[int]], reduce: Callable[[Tensor], Tensor]
    ) -> dict[int, Tensor]:
        """See `attention.response_attention`. `layers` chooses from the number that the model has."""
        here = rollouts.to(self.device)
        self._require_readable(here)
        require(here.prompt_lengths.min() > 0, "A model can only read responses that have prompts. Pass prompts=.")
        return dict(response_attention(self.network, here, layers, reduce))

    def true_credit(self, reward: Reward, rollouts: Rollouts, *settings: Any) -> tuple[Tensor, Tensor | None]:
        """See `truth.true_credit`."""
        self._require_readable(rollouts)
        with self.network.autocast():
            return true_credit(self, reward, rollouts, *settings)

    def continued_rewards(self, reward: Reward, rollouts: Rollouts, *settings: Any) -> Tensor:
        """See `truth.continued_rewards`."""
        self._require_readable(rollouts)
        with self.network.autocast():
            return continued_rewards(self, reward, rollouts, *settings)

    def frozen_copy(self) -> "Policy":
        frozen = copy.copy(self)
        frozen.network = self.network.clone()
        frozen.model.requires_grad_(False)
        return frozen

    def trainable_copy(self, lr: float, **settings: Any) -> ImplicitRewardModel:
        return ImplicitRewardModel(self.network.clone(), lr, **settings)

    def weight_sample(self) -> Tensor:
        """A few values of each weight: enough to tell a model from itself after an update."""
        return torch.cat([weight.detach().flatten()[:2].float() for weight in self.model.parameters()])

    def encode(self, examples: Sequence[Example], max_new_tokens: int, chat: bool) -> list[list[int]]:
        """Each prompt's token ids, having checked that it leaves room for a response."""
        encoded = encode([example["prompt"] for example in examples], self.tokenizer, chat)
        limit, vocabulary = capabilities.context_length(self.model), self._vocabulary
        for number, (ids, example) in enumerate(zip(encoded, examples, strict=True), 1):
            if not ids or len(ids) + max_new_tokens > limit or min(ids) < 0 or max(ids) >= vocabulary:
                which = f"Prompt {number} ({example['prompt']!r:.60})"
                require(ids, f"{which} has no tokens. Remove it.")
                require(
                    len(ids) + max_new_tokens <= limit,
                    f"{which} is too long: its {len(ids)} tokens and max_new_tokens={max_new_tokens} exceed the "
                    f"model's context of {limit}. Shorten or remove it, or lower max_new_tokens.",
                )
                raise CreditError(f"{which} has ids outside the model's {vocabulary}. Use the model's own tokenizer.")
        return encoded

    def choose(
        self, logits: Tensor, uniform: Tensor | None, temperature: float, position: int, rows: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The next token of the responses `rows`, its log-probability and the entropy. Override for another sampler."""
        return draw(logits, uniform, temperature)

    def __repr__(self) -> str:
        return f"Policy({self.model.name_or_path or type(self.model).__name__}, {self.device})"

    @property
    def _vocabulary(self) -> int:
        return self.model.get_input_embeddings().weight.shape[0]

    def _require_readable(self, rollouts: Rollouts) -> None:
        longest = int((rollouts.prompt_lengths + rollouts.response_lengths).max())
        limit = capabilities.context_length(self.model)
        require(longest <= limit, f"A prompt and response of {longest} tokens exceed the model's context of {limit}.")
        require(
            all((ids < self._vocabulary).all() for ids in (rollouts.prompt_ids, rollouts.response_ids)),
            f"The rollouts hold ids beyond this model's {self._vocabulary}. Use a model with their tokenizer.",
        )
