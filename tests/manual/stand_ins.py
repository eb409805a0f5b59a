"""Tiny stand-ins for the reader's models, data and code, and limits that shorten whatever the manual starts."""

import re
import shutil
from itertools import pairwise

import datasets
import pandas as pd
import yaml

import credit
from credit.audits import sample_efficiency
from credit.audits.sample_efficiency import SampleEfficiency
from credit.audits.settings import Sizes
from credit.config.config import Config
from credit.dpo.config import DPOConfig
from credit.sweeps import grid, sweep, workers
from credit.sweeps.search_config import SearchConfig
from credit.tasks import warm_start
from tests.helpers import ROOT, tiny_model
from tests.manual.pages import files_shown_in
from tests.runs.dumps import write_dumps
from tests.scorers import tiny_scorer
from tests.text.styles import byte_tokenizer

# A folder of that name is found before the hub is asked.
MODELS = (
    "NAME",
    "TEACHER",
    "MY_CHECKPOINT",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "distilbert/distilgpt2",
    "Qwen/Qwen3-1.7B",
    "Qwen/Qwen3-4B",
)
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
LIMITS = {
    Config: {"steps": 3, "prompts_per_step": 8, "group_size": 8, "eval_prompts": 8},
    DPOConfig: {"groups": 16},
    SearchConfig: {"trials": 2},
    Sizes: {"batches": 3, "samples": 16, "positions": 4},
    SampleEfficiency: {"max_responses": 64, "tune_seeds": 1, "seeds": 2},
}
MAX_NEW_TOKENS = 12
GRID_LIMITS = {"seed": 2, "lr": 1}

_CHAT_TEMPLATE = (
    "{% for message in messages %}<t>{{ message.role }}\n{{ message.content }}<e>\n{% endfor %}"
    "{% if add_generation_prompt %}<t>assistant\n{% endif %}"
)
_MY_CODE = """
import credit


def score(completions, **_):
    return [sum(map(str.isalpha, str(text))) % 2 for text in completions]


@credit.stage("modifier")
def mine(rollouts, so_far):
    return so_far.advantages / 2
"""
_GAME = """
class Countdown:
    def reset(self, *, seed, options):
        self.left = 2
        return "2", {}

    def step(self, action):
        self.left -= 1
        return str(self.left), len(action) % 2, self.left == 0, False, {}
"""


def questions(count=16):
    texts = [f"What is {number} + 1?" for number in range(count)]
    answers = [str(number + 1) for number in range(count)]
    return pd.DataFrame({"prompt": texts, "question": texts, "problem": texts, "answer": answers, "solution": answers})


def write_readers_files(folder):
    """Write the models, data, code and dumps that the manual speaks of as the reader's own."""
    tokenizer = byte_tokenizer(("<e>", "<t>"), _CHAT_TEMPLATE)
    model = tiny_model("llama", vocab_size=len(tokenizer), max_position_embeddings=32768)
    model.save_pretrained(folder / MODELS[0])
    tokenizer.save_pretrained(folder / MODELS[0])
    for name in MODELS[1:]:
        shutil.copytree(folder / MODELS[0], folder / name)
    classifier = tiny_scorer("bert", tokenizer, labels=2, id2label={0: "NEGATIVE", 1: "POSITIVE"}).model
    classifier.save_pretrained(folder / CLASSIFIER)
    tokenizer.save_pretrained(folder / CLASSIFIER)

    for name in ("prompts", "train", "test", "math-train", "math-test"):
        questions().to_csv(folder / f"{name}.csv", index=False)
        questions().to_json(folder / f"{name}.jsonl", orient="records", lines=True)
    pairs = questions()[["prompt"]].assign(chosen=questions()["answer"], rejected="none")
    pairs.to_json(folder / "pairs.jsonl", orient="records", lines=True)
    scored = [(f"What is {n} + 1?", f"It is {n + step}.", float(step == 1)) for n in range(4) for step in range(4)]
    pd.DataFrame(scored, columns=["question", "answer", "correct"]).to_csv(folder / "graded.csv", index=False)
    rollouts = pd.DataFrame(scored, columns=["prompt", "response", "reward"])
    rollouts.to_json(folder / "rollouts.jsonl", orient="records", lines=True)

    write_dumps(folder / "verl-dumps", steps=[1, 2])
    (folder / "trl-output/completions").mkdir(parents=True)
    for step in (1, 2):
        dump = pd.DataFrame(scored, columns=["prompt", "completion", "score"])
        dump.insert(0, "step", step)
        dump["advantage"] = (dump["score"] - 0.25) / 0.5
        dump.to_parquet(folder / f"trl-output/completions/completions_{step:05d}.parquet")

    (folder / "my.py").write_text(_MY_CODE)
    (folder / "game.py").write_text(_GAME)
    own_task = {"model": "NAME", "data": "prompts.csv", "reward": "my.py:score"}
    (folder / "settings.yaml").write_text(yaml.safe_dump(own_task))
    (folder / "grid.yaml").write_text(yaml.safe_dump({"base": own_task, "grid": {"estimator": ["grpo", "tempo"]}}))
    for name in ("examples", "experiments"):
        (folder / name).symlink_to(ROOT / name)


def write_files_shown_in(page, folder):
    """Save the files that the page shows. Its code is added to a stand-in of that name, and wins over it."""
    for name, text in files_shown_in(page).items():
        with (folder / name).open("a" if name.endswith(".py") else "w") as file:
            file.write(text)


def train_missing_runs(words, folder):
    """Train each run that a command reads and no earlier one wrote."""
    for before, word in pairwise(words):
        run = re.search(r"\bruns/[\w-]+", word)
        if run and before not in ("--out", "--runs") and not (folder / run[0]).exists():
            seed = re.search(r"-(\d)$", run[0])
            estimator = "tempo" if "tempo" in run[0] else "grpo"
            settings = {"estimator": estimator, "seed": seed[1] if seed else 0}
            if word.startswith("dpo="):
                credit.train_dpo("chain", out=run[0])
            else:
                credit.train("settings.yaml", held_out=4, **settings, out=run[0])


def shorten(monkeypatch):
    """Lower the sizes of runs, audits and sweeps, after they have been checked as written. Replace the hub's data."""
    for settings_class in LIMITS:
        monkeypatch.setattr(settings_class, "__post_init__", _then_limit(settings_class.__post_init__))
    whole_axis = grid._axis
    monkeypatch.setattr(grid, "_axis", lambda key, values: whole_axis(key, values)[: GRID_LIMITS.get(key)])
    monkeypatch.setattr(sample_efficiency, "_LR_FACTORS", (1,))
    monkeypatch.setattr(sweep, "run_locally", _run_in_this_process)
    monkeypatch.setattr(datasets, "load_dataset", _tiny_dataset)


def shorten_warm_starts(monkeypatch, cache):
    """Train the tasks' tiny models for a few steps, in a cache of their own. That of `chain` is kept, for its pairs."""
    chain = credit.Task.build("chain").model()
    shutil.copytree(chain, cache / chain.name)
    monkeypatch.setenv("CREDIT_CACHE", str(cache))
    fit = warm_start._fit
    monkeypatch.setattr(warm_start, "_fit", lambda model, loss, batch, steps, lr: fit(model, loss, batch, 30, lr))


def _then_limit(check):
    def check_and_limit(settings):
        check(settings)
        limits = LIMITS[type(settings)]
        if isinstance(settings, Config) and str(settings.model).endswith(MODELS):
            limits = limits | {"max_new_tokens": MAX_NEW_TOKENS}
        for key, limit in limits.items():
            if isinstance(getattr(settings, key), int):
                object.__setattr__(settings, key, min(getattr(settings, key), limit))

    return check_and_limit


def _run_in_this_process(jobs, *_):
    for job in jobs:
        yield job.folder.name, workers.run_job(job._replace(threads=1))


def _tiny_dataset(name, config=None, split=None):
    table = datasets.Dataset.from_pandas(questions())
    return table if split else datasets.DatasetDict(train=table, test=table)
