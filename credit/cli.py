"""The `credit` command."""

import argparse
import io
import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import credit
from credit.core.errors import CreditError, require

_TRAIN_EXAMPLES = """examples:
  credit train chain estimator=tempo
  credit train sentiment estimator="kl_penalty | gae" steps=50 --out runs/ppo
  credit train model=NAME data=prompts.jsonl reward=my.py:score
  credit train --resume --out runs/ppo steps=100
"""
_DPO_EXAMPLES = """examples:
  credit dpo chain --out runs/dpo                   pairs made of the task's own rollouts
  credit dpo model=NAME data=pairs.jsonl beta=0.1   columns prompt, chosen and rejected
  credit train chain recipe=rto dpo=runs/dpo
"""
_EXPLAIN_EXAMPLES = """examples:
  credit explain runs/chain-1/rollouts/step-000001.parquet --estimator tempo --estimator ktae
  credit explain trl-output/completions --model NAME --estimator ktae --out credit.html
  credit explain graded.csv --model NAME --prompt question --response answer --reward correct --out credit.jsonl
"""
_AUDIT_EXAMPLES = """examples:
  credit audit tempo my.py:mine --task chain
  credit audit probe "red | group_returns(gamma=0)" --task lookup decisions=16 --train --out audit.csv
  credit audit ktae model=NAME data=prompts.csv reward=my.py:score batches=8 samples=32
"""
_SEARCH_EXAMPLES = """examples:
  credit search chain reward=chain_model estimator="mix(budget=32) | gae" steps=20 --out runs/search
  credit search --resume --out runs/search trials=40
"""


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args, extra = parser.parse_known_args(argv)  # settings may follow the flags, too
    if extra and ("words" not in args or any(word.startswith("-") for word in extra)):
        parser.error(f"unrecognized arguments: {' '.join(extra)} (a setting is written key=value, without dashes)")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # responses hold characters that some terminals lack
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
    parser.add_argument("--version", action="version", version=credit.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command, summary, examples in (
        ("train", _train, "train a model", _TRAIN_EXAMPLES),
        ("dpo", _dpo, "train a DPO model, whose implicit reward dpo_reward reads", _DPO_EXAMPLES),
        ("search", _search, "choose the weights of the estimator mix by Bayesian optimisation", _SEARCH_EXAMPLES),
    ):
        run = commands.add_parser(
            name, help=summary, epilog=examples, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        run.add_argument(
            "words",
            nargs="*",
            metavar="PRESET_OR_FILE key=value",
            help="chain, sentiment, gsm8k or a YAML file; settings",
        )
        run.add_argument("--out", metavar="DIR", help="the run folder (default: a new one under runs/)")
        run.add_argument("--resume", action="store_true", help="go on with the run in DIR")
        run.add_argument("--traceback", action="store_true", help="show where an error in your own code arose")
        run.set_defaults(command=command)
    _add_explain(commands)
    _add_audit(commands)
    _add_sweep(commands)
    _add_report(commands)
    _add_figures(commands)
    _add_methods(commands)
    return parser


def _add_explain(commands: Any) -> None:
    explain = commands.add_parser(
        "explain",
        help="estimate and draw the credit in a file of rollouts",
        epilog=_EXPLAIN_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = explain.add_argument
    add("file", metavar="FILE", help="our own rollouts, a dump of TRL or verl or their folder, or a table")
    add("--model", metavar="NAME", help="the policy; only its tokenizer is loaded, unless the estimator reads it")
    add("--estimator", metavar="CHAIN", action="append", help="default: grpo; give it again to compare several")
    add("--out", metavar="PATH", help=".html, .parquet, .jsonl, .pdf, .png or .svg (default: the terminal)")
    add("--show", metavar="NAME", action="append", help="a signal or a detail to draw in place of the advantages")
    for column in ("prompt", "response", "reward", "group"):
        add(
            f"--{column}",
            metavar="COLUMN",
            help=f"the column that holds the {column}" + "; a,b sums two" * (column == "reward"),
        )
    add("--reward-weights", metavar="W", type=float, nargs="+", default=(), help="for several reward columns")
    add("--chat", action="store_true", help="put text prompts through the chat template")
    add("--tokenizer", metavar="NAME", help="if not the model's")
    add("--scorer", metavar="NAME", help="the reward model or file.py:name that abc, shap and the like explain")
    for role in ("reference", "dpo", "dpo-reference"):
        add(f"--{role}", metavar="NAME", help=f"the {role} model, for an estimator that reads one")
    add("--traceback", action="store_true", help="show where an error in your own code arose")
    explain.set_defaults(command=_explain)


def _add_audit(commands: Any) -> None:
    audit = commands.add_parser(
        "audit",
        help="measure estimators against the true credit",
        epilog=_AUDIT_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = audit.add_argument
    add("words", nargs="+", metavar="CHAIN key=value", help="estimators; settings of the audit and of credit train")
    add("--task", metavar="NAME", help="chain (the default), lookup, relay, pivot, memo, another preset or a YAML file")
    add("--train", action="store_true", help="also find how many responses each needs to reach target=0.9")
    add("--runs", metavar="DIR", help="keep those runs in this new folder")
    add("--add-to", metavar="FILE", help="a .csv of audits: add the rows that it lacks, and make no others again")
    add("--out", metavar="PATH", action="append", help=".csv, .md, .tex; .pdf, .png, .svg; or .html. May be repeated")
    add("--traceback", action="store_true", help="show where an error in your own code arose")
    audit.set_defaults(command=_audit)


def _add_sweep(commands: Any) -> None:
    sweep = commands.add_parser("sweep", help="train a grid of runs; the same command again finishes what is left")
    add = sweep.add_argument
    add("file", metavar="FILE", help="YAML with preset, base (keys to values), grid (keys to lists) and seeds")
    add("--out", metavar="DIR", help="where the run folders go (default: runs/ and the file's name)")
    add("--workers", metavar="N", type=int, help="runs at once (default: one for each GPU, or else each core)")
    add("--threads", metavar="N", type=int, help="CPU threads for each run")
    add("--ray", action="store_true", help="run on the Ray cluster that RAY_ADDRESS names, or on a local one")
    add("--dry-run", action="store_true", help="check and list the runs, and start none")
    sweep.set_defaults(command=_sweep)


def _add_report(commands: Any) -> None:
    report = commands.add_parser("report", help="compare a sweep's methods with a baseline")
    add = report.add_argument
    add("folder", metavar="DIR", help="the sweep's folder")
    add("--metric", metavar="NAME", help="default: eval/reward, or reward if nothing is held out")
    add("--lower-is-better", action="store_true")
    add("--by", metavar="KEY", help="the key of the grid that names the methods (default: estimator)")
    add("--baseline", metavar="VALUE", help="default: the first method")
    add("--tune-seeds", metavar="N", type=int, help="how many seeds choose each method's lr (default: a third)")
    add("--x", default="steps", choices=("steps", "tokens", "seconds"), help="what the curves are drawn against")
    add("--out", metavar="PATH", action="append", help=".md, .tex, .csv; .pdf, .png, .svg; or .html. May be repeated")
    report.set_defaults(command=_report)


def _add_figures(commands: Any) -> None:
    figures = commands.add_parser("figures", help="redraw the papers' figures, in a checkout")
    add = figures.add_argument
    add("words", nargs="*", metavar="key=value", help="settings for the runs of a training figure")
    add("--recompute", metavar="NAME", action="append", default=[], help="make its data again; or all. May be repeated")
    add("--model", metavar="NAME", help="in place of an analysis figure's pretrained model")
    add("--data", metavar="FILE", help="a local copy of GSM8K's training questions")
    add("--small", action="store_true", help="a quick trial, too small to mean anything")
    add("--runs", metavar="DIR", help="keep the runs and rollouts here, and reuse those that it holds")
    add("--out", metavar="DIR", help="where the data, the images and the gallery go (default: paper_figures)")
    figures.set_defaults(command=_figures)


def _add_methods(commands: Any) -> None:
    methods = commands.add_parser("methods", help="list the estimators and recipes, or explain one")
    add = methods.add_argument
    add("name", nargs="?", metavar="NAME", help="show its formula, settings and evidence")
    add("--kind", help="outcome, reward, baseline, modifier or recipe")
    add("--needs", metavar="WHAT", help="a signal, a model or a column, such as entropy or reward; or nothing")
    add(
        "--evidence",
        metavar="LEVEL",
        help="authors, implementation, follows, summary or ours: that of its weakest part",
    )
    add("--markdown", action="store_true", help="as a table")
    methods.set_defaults(command=_methods)


def _leads() -> bool:
    """Under a launcher, only the first process speaks."""
    return os.environ.get("RANK", "0") == "0"


def _show_log() -> logging.Logger:
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    logger = logging.getLogger("credit")
    logger.setLevel(logging.INFO if _leads() else logging.ERROR)
    logger.handlers = [logging.StreamHandler()]
    return logger


def _split(words: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """The bare words, and the settings."""
    bare, settings = [], {}
    for word in words:
        key, equals, value = word.partition("=")
        if equals and key.replace("-", "_").isidentifier():
            flag = key in ("out", "resume", "train", "runs", "add_to")
            require(not flag, f"Write {key} as a flag: --{key.replace('_', '-')}.")
            require(key not in settings, f"{key} is set twice. Keep one.")
            settings[key] = value
        else:
            bare.append(word)
    return bare, settings


def _run(function: str, args: argparse.Namespace, extra: list[str]) -> Any:
    """Call `credit.FUNCTION` with the command line's preset and settings, showing its log."""
    words = [*args.words, *extra]
    bare, settings = _split(words)
    source = bare.pop(0) if bare and bare[0] == words[0] else None
    for word in bare:
        raise CreditError(f"Cannot read {word!r}. Write key=value, with quotes around a value that has spaces.")

    from tqdm.contrib.logging import logging_redirect_tqdm

    with logging_redirect_tqdm([_show_log()]):
        return getattr(credit, function)(source, out=args.out, resume=args.resume, **settings)


def _train(args: argparse.Namespace, extra: list[str]) -> None:
    run = _run("train", args, extra)
    if not _leads():
        return
    if len(run.evaluations) > 1:
        first, last = run.evaluations[0], run.evaluations[-1]
        print(f"Held-out reward: {_figure(first['reward'])} -> {_figure(last['reward'])} in {last['step']} steps.")
    print(f"The run is in {run.folder}, and the trained model in {run.folder / 'model'}.")
    print(f"See its curves and where the credit went: {run.folder / 'report.html'}")


def _dpo(args: argparse.Namespace, extra: list[str]) -> None:
    run = _run("train_dpo", args, extra)
    for row in run.evaluations[-1:]:
        print(f"Of {row['pairs']} held-out pairs, it ranks {row['accuracy']:.0%} rightly.")
    print(f"The run is in {run.folder}. Use it with: credit train ... recipe=rto dpo={run.folder}")


def _search(args: argparse.Namespace, extra: list[str]) -> None:
    best = max(_run("search", args, extra), key=lambda row: row["score"])
    print(f"Trial {best['trial']} was best, with {best['score']:.3f} held out: {best['weights']}")


def _explain(args: argparse.Namespace, extra: list[str]) -> None:
    from credit.interop.explain import explain

    _show_log()
    layout = {key: getattr(args, key) for key in ("prompt", "response", "reward", "group", "reward_weights", "chat")}
    models = {role: getattr(args, role) for role in ("reference", "dpo", "dpo_reference")}
    models |= {"policy": args.model, "reward": args.scorer}
    print(explain(args.file, args.estimator or ["grpo"], args.out, args.show or [], args.tokenizer, layout, models))


def _audit(args: argparse.Namespace, extra: list[str]) -> None:
    from credit.views.tables import require_report_file

    chains, settings = _split([*args.words, *extra])
    require(chains, "Name an estimator to audit, as in: credit audit tempo")
    require(args.task is None or "task" not in settings, "task is set twice. Keep one.")
    for path in args.out or ():
        require_report_file(path)
    _show_log()
    audit = credit.audit(chains, **{"task": args.task} | settings, train=args.train, runs=args.runs, add_to=args.add_to)
    print(audit)
    for path in args.out or ():
        audit.save(path)


def _sweep(args: argparse.Namespace, extra: list[str]) -> None:
    from tqdm.contrib.logging import logging_redirect_tqdm

    options = {key: getattr(args, key) for key in ("out", "workers", "threads", "ray", "dry_run")}
    with logging_redirect_tqdm([_show_log()]):
        sweep = credit.sweep(args.file, **options)
    print(sweep if args.dry_run else f"{sweep!r}\nCompare them with: credit report {sweep.folder}")
    require(
        args.dry_run or not sweep.failed,
        f"{len(sweep.failed)} of the runs failed. See why in {sweep.folder / '*.failed.txt'}; the same command tries "
        "them again.",
    )


def _report(args: argparse.Namespace, extra: list[str]) -> None:
    from credit.views.tables import require_report_file

    for path in args.out or ():
        require_report_file(path)
    options = {key: getattr(args, key) for key in ("by", "baseline", "tune_seeds", "x", "lower_is_better")}
    report = credit.load_sweep(args.folder).report(args.metric, **options)
    print(report, *([report.curves] if sys.stdout.isatty() else []), sep="\n\n")
    for path in args.out or ():
        report.save(path)


def _figures(args: argparse.Namespace, extra: list[str]) -> None:
    places = (Path(credit.__file__).parent.parent, Path.cwd())
    checkouts = [place for place in places if (place / "paper_figures/gallery.py").is_file()]
    require(checkouts, "The figures' scripts and data are not installed with the package. Run this in a checkout.")
    bare, settings = _split([*args.words, *extra])
    for word in bare:
        raise CreditError(f"Cannot read {word!r}. Write --recompute NAME, or a setting as key=value.")
    sys.path.append(str(checkouts[0]))
    _show_log()
    swaps = {"model": args.model, "data": args.data, "small": args.small, "settings": settings}
    print(f"See {import_module('paper_figures.gallery').make(args.recompute, args.out, args.runs, swaps)}")


def _methods(args: argparse.Namespace, extra: list[str]) -> None:
    from credit.core.catalogue import methods
    from credit.views.tables import markdown

    found = methods(args.name, args.kind, args.needs, args.evidence)
    require(found, "No method fits all of those. Drop a filter.")
    if args.markdown:
        rows = [[m.name, m.kind, m.summary.replace("`", ""), ", ".join(m.needs), m.paper, m.evidence] for m in found]
        print(markdown([["Name", "Kind", "What it does", "Needs", "arXiv", "Evidence"], *rows], []).rstrip())
    elif args.name:
        print(*found, sep="\n\n")
    else:
        for method in found:
            paper = f"arXiv {method.paper}; " if method.paper else ""
            print(f"{method.name:<22}{method.kind:<10}{method.summary}\n{'':<32}{paper}{method.evidence}")


def _figure(value: float | None) -> str:
    return "unscored" if value is None else f"{value:.3f}"
