"""The `credit` command."""

import argparse
import logging
import sys
from collections.abc import Sequence

from credit import __version__
from credit.core.errors import CreditError, require

_TRAIN_EXAMPLES = """examples:
  credit train chain estimator=tempo
  credit train sentiment estimator="kl_penalty | gae" steps=50 --out runs/ppo
  credit train model=NAME data=prompts.jsonl reward=my.py:score
  credit train --resume --out runs/ppo steps=100
"""


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args, extra = parser.parse_known_args(argv)  # settings may follow the flags, too
    if extra and (args.command is not _train or any(word.startswith("-") for word in extra)):
        parser.error(f"unrecognized arguments: {' '.join(extra)} (a setting is written key=value, without dashes)")
    try:
        args.command(args, extra)
    except (CreditError, OSError) as error:
        if getattr(args, "traceback", False):
            raise
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="credit", description="Token-level credit assignment for language models.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    train = commands.add_parser(
        "train", help="train a model", epilog=_TRAIN_EXAMPLES, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    train.add_argument(
        "words", nargs="*", metavar="PRESET_OR_FILE key=value", help="chain, sentiment, gsm8k or a YAML file; settings"
    )
    train.add_argument("--out", metavar="DIR", help="the run folder (default: a new one under runs/)")
    train.add_argument("--resume", action="store_true", help="go on with the run in DIR")
    train.add_argument("--traceback", action="store_true", help="show where an error in your own code arose")
    train.set_defaults(command=_train)
    commands.add_parser("methods", help="list the estimators").set_defaults(command=_methods)
    return parser


def _train(args: argparse.Namespace, extra: list[str]) -> None:
    source, settings = None, {}
    for index, word in enumerate([*args.words, *extra]):
        key, equals, value = word.partition("=")
        if equals and key.replace("-", "_").isidentifier():
            require(key not in ("out", "resume"), f"Write {key} as a flag: --{key}.")
            require(key not in settings, f"{key} is set twice. Keep one.")
            settings[key] = value
        else:
            require(index == 0, f"Cannot read {word!r}. Write key=value, with quotes around a value that has spaces.")
            source = word

    from tqdm.contrib.logging import logging_redirect_tqdm
    from transformers.utils.logging import disable_progress_bar

    from credit.training.loop import train

    disable_progress_bar()
    logger = logging.getLogger("credit")
    logger.setLevel(logging.INFO)
    logger.handlers = [logging.StreamHandler()]
    with logging_redirect_tqdm([logger]):
        run = train(source, out=args.out, resume=args.resume, **settings)
    if len(run.evaluations) > 1:
        first, last = run.evaluations[0], run.evaluations[-1]
        print(f"Held-out reward: {_figure(first['reward'])} -> {_figure(last['reward'])} in {last['step']} steps.")
    print(f"The run is in {run.folder}, and the trained model in {run.folder / 'model'}.")


def _methods(args: argparse.Namespace, extra: list[str]) -> None:
    from credit.core.stages import Stage

    for name, stage in sorted(Stage.registry.classes().items()):
        assert issubclass(stage, Stage)
        paper = f"arXiv {stage.paper}; " if stage.paper else ""
        summary = (stage.__doc__ or "").partition("\n")[0]
        print(f"{name:<15}{stage.kind:<10}{summary}\n{'':<25}{paper}{stage.evidence}")


def _figure(value: float | None) -> str:
    return "unscored" if value is None else f"{value:.3f}"
