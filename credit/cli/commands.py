"""What the `credit` command does."""

import argparse
import io
import logging
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import credit
from credit.cli.arguments import make_parser
from credit.cli.words import preset_and_settings, split_words
from credit.core.errors import CreditError, require, require_known
from credit.core.stopping import Terminated

_COLOUR_CODE = re.compile(r"\x1b\[[\d;]*m")


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    args, extra = parser.parse_known_args(argv)  # settings may follow the flags, too
    if extra and ("words" not in args or any(word.startswith("-") for word in extra)):
        parser.error(f"unrecognized arguments: {' '.join(extra)} (a setting is written key=value, without dashes)")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # responses hold characters that some terminals lack
    try:
        _COMMANDS[args.command](args, extra)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has seen enough, as `head` does. Python's own flush at exit must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (CreditError, OSError) as error:
        if args.traceback:
            raise
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except Terminated as stop:
        print("Terminated.", file=sys.stderr)
        return stop.status
    return 0


def _is_main_process() -> bool:
    """Return whether this process prints. Under a launcher, only rank 0 does."""
    return os.environ.get("RANK", "0") == "0"


def _show_log() -> logging.Logger:
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    logger = logging.getLogger("credit")
    logger.setLevel(logging.INFO if _is_main_process() else logging.ERROR)
    logger.handlers = [logging.StreamHandler()]
    return logger


def _run(function: str, args: argparse.Namespace, extra: list[str], **options: Any) -> Any:
    """Call `credit.FUNCTION` with the command line's preset and settings, showing its log."""
    source, settings = preset_and_settings([*args.words, *extra])

    from tqdm.contrib.logging import logging_redirect_tqdm

    with logging_redirect_tqdm([_show_log()]):
        flags = {flag: getattr(args, flag) for flag in ("out", "resume", "allow_changes") if flag in args}
        return getattr(credit, function)(source, **flags, **options, **settings)


def _train(args: argparse.Namespace, extra: list[str]) -> None:
    if args.dry_run:
        report = _run("dry_run", args, extra, gpus=args.gpus)
        print(report)
        require(report.fits, report.memory.shortfall)
        return
    require(
        args.gpus is None, "--gpus is for --dry-run. To train on several, use: torchrun --nproc-per-node N -m credit"
    )
    run = _run("train", args, extra)
    if not _is_main_process():
        return
    if len(run.evaluations) > 1:
        first = run.evaluations[0]
        last = run.evaluations[-1]
        print(f"Held-out reward: {_figure(first['reward'])} -> {_figure(last['reward'])} at step {last['step']}.")
    elif run.metrics:
        first = _figure(run.metrics[0]["reward"])
        last = _figure(run.metrics[-1]["reward"])
        print(f"Training reward: {first} -> {last}. To measure it on other prompts, set held_out=N.")
    saved = "model" if (run.folder / "model").exists() else "adapter"
    print(f"The run is in {run.folder}, and the trained {saved} in {run.folder / saved}.")
    print(f"See its curves and where the credit went: {run.folder / 'report.html'}")


def _eval(args: argparse.Namespace, extra: list[str]) -> None:
    metrics = _run("evaluate", args, extra)
    if not _is_main_process():
        return
    width = max(map(len, metrics))
    for name, value in metrics.items():
        print(f"{name:<{width}}  {value:.4g}")
    if args.out:
        print(f"The metrics and the responses are in {args.out}.")


def _dpo(args: argparse.Namespace, extra: list[str]) -> None:
    run = _run("train_dpo", args, extra)
    if run.evaluations:
        last = run.evaluations[-1]
        print(f"Of {last['pairs']} held-out pairs, it ranks {last['accuracy']:.0%} correctly.")
    print(f"The run is in {run.folder}. Use it with: credit train ... recipe=rto dpo={run.folder}")


def _search(args: argparse.Namespace, extra: list[str]) -> None:
    trials = _run("search", args, extra, dry_run=args.dry_run)
    if args.dry_run:
        return
    best = max(trials, key=lambda row: row["score"])
    print(f"Trial {best['trial']} was best, with {best['score']:.3f} held out: {best['weights']}")


def _explain(args: argparse.Namespace, extra: list[str]) -> None:
    from credit.cli.explain import explain

    _show_log()
    layout = {
        key: getattr(args, key)
        for key in ("prompt", "response", "reward", "group", "reward_weights", "chat", "allow_padding")
    }
    models = {role: getattr(args, role) for role in ("reference", "dpo", "dpo_reference", "teacher")}
    for word in args.role or ():
        role, _, name = word.partition("=")
        require(role and name, f"Cannot read --role {word}. Write ROLE=NAME.")
        models[role] = name
    models |= {"policy": args.model, "reward": args.scorer}
    estimators = args.estimator or ["grpo"]
    options = {"step": args.step, "window": args.window, "centred": args.centred}
    print(explain(args.file, estimators, args.out, args.show or [], args.tokenizer, layout, models, **options))


def _audit(args: argparse.Namespace, extra: list[str]) -> None:
    from credit.views.tables import require_report_file

    chains, settings = split_words([*args.words, *extra])
    require(chains, "Name an estimator to audit, as in: credit audit tempo")
    require(args.task is None or "task" not in settings, "task is set twice. Keep one.")
    for path in args.out or ():
        require_report_file(path)
    _show_log()
    settings.setdefault("task", args.task)
    flags = {key: getattr(args, key) for key in ("benchmark", "train", "runs", "add_to", "dry_run")}
    audit = credit.audit(chains, **settings, **flags)
    print(audit)
    for path in args.out if args.out and not args.dry_run else ():
        audit.save(path)
        _say_written(path)


def _benchmark(args: argparse.Namespace, extra: list[str]) -> None:
    preset, settings = preset_and_settings([*args.words, *extra])
    tasks = [task for task in (preset, args.task, settings.pop("task", None)) if task is not None]
    require(len(tasks) <= 1, "The task is set twice. Keep one.")
    _show_log()
    print(credit.make_benchmark(*tasks, out=args.out, dry_run=args.dry_run, **settings))


def _sweep(args: argparse.Namespace, extra: list[str]) -> None:
    from tqdm.contrib.logging import logging_redirect_tqdm

    if args.commands:
        from credit.sweeps.sweep import sweep_commands

        starts_runs = args.workers or args.threads or args.ray or args.dry_run or args.count_flops
        flags = "--workers, --threads, --ray, --count-flops and --dry-run"
        require(not starts_runs, f"--commands starts nothing, so drop {flags}.")
        _show_log()
        for command in sweep_commands(args.file, args.out, allow_changes=args.allow_changes):
            print(command)
        return
    keys = ("out", "workers", "threads", "ray", "dry_run", "allow_changes", "count_flops")
    options = {key: getattr(args, key) for key in keys}
    with logging_redirect_tqdm([_show_log()]):
        sweep = credit.sweep(args.file, **options)
    print(sweep if args.dry_run else f"{sweep!r}\nCompare them with: credit report {sweep.folder}")
    require(
        args.dry_run or not sweep.failed,
        f"{len(sweep.failed)} of the runs failed. See why in {sweep.folder / '*.failed.txt'}; the same command tries "
        "them again.",
    )


def _report(args: argparse.Namespace, extra: list[str]) -> None:
    from credit.runs.loading import find_dumps, is_run
    from credit.sweeps.results import MANIFEST
    from credit.views.tables import require_report_file

    folder = Path(args.folder).expanduser()
    if not args.more and (is_run(folder) or find_dumps(folder)):
        _report_on_one_run(folder, args)
        return
    reads_dumps = args.model or args.reward or args.reward_weights
    require(not reads_dumps, f"--model and --reward are for one folder of dumps, which {args.folder} is not.")
    for path in args.out or ():
        require_report_file(path)
    keys = ("by", "baseline", "tune_seeds", "x", "lower_is_better", "minimize", "spread")
    options = {key: getattr(args, key) for key in keys}
    is_sweep = (folder / MANIFEST).exists() and not args.more
    runs = credit.load_sweep(folder) if is_sweep else credit.load_runs(folder, *args.more)
    report = runs.report(args.metric, **options)
    print(report)
    if sys.stdout.isatty():
        print(f"\n{report.curves}")
    for path in args.out or ():
        report.save(path)
        _say_written(path)


def _report_on_one_run(folder: Path, args: argparse.Namespace) -> None:
    from credit.views.view import DRAWINGS, printable

    compares = args.by or args.baseline or args.tune_seeds is not None or args.x != "steps" or args.lower_is_better
    compares = compares or args.minimize or args.spread != "interval"
    require(
        not compares, f"{args.folder} is one run, so there is nothing to compare. Name more runs, or drop the options."
    )
    paths = list(map(Path, args.out or ()))
    require_known("kind of drawing", [path.suffix.lower() for path in paths], DRAWINGS)
    run = credit.load_run(folder, args.model, reward=args.reward, reward_weights=args.reward_weights)
    findings = [f"{finding.name}: {printable(str(finding))}" for finding in run.diagnose()]
    curves = run.reported_curves(*args.metric or ())
    sparklines = str(curves) if sys.stdout.isatty() else _COLOUR_CODE.sub("", str(curves))
    print(repr(run), *findings, sparklines, *run.notes, sep="\n\n")
    for path in paths:
        if path.suffix.lower() == ".html":
            run.write_report(path)
        else:
            curves.save(path)
        _say_written(path)


def _say_written(path: str | Path) -> None:
    print(f"Wrote {path}.", file=sys.stderr)  # so that the table can be piped alone


def _figures(args: argparse.Namespace, extra: list[str]) -> None:
    from credit.cli.figures import figures

    _show_log()
    print(f"See {figures(args, extra)}")


def _methods(args: argparse.Namespace, extra: list[str]) -> None:
    from credit.cli.methods import by_family, markdown_tables, methods

    found = methods(args.name, args.kind, args.needs, args.evidence)
    require(found, "No method fits all of those. Drop a filter.")
    if args.markdown:
        print(markdown_tables(found))
    elif args.name:
        print(*found, sep="\n\n")
    else:
        for heading, members in by_family(found).items():
            print(f"\n{heading}")
            for method in members:
                paper = f"arXiv {method.paper}; " if method.paper else ""
                if method.also_called:
                    paper = f"{method.also_called}; {paper}"
                print(f"  {method.name:<22}{method.kind:<10}{method.summary}\n{'':<34}{paper}{method.evidence}")


def _figure(value: float | None) -> str:
    return "unscored" if value is None else f"{value:.3f}"


_COMMANDS = {
    "train": _train,
    "eval": _eval,
    "explain": _explain,
    "audit": _audit,
    "benchmark": _benchmark,
    "sweep": _sweep,
    "report": _report,
    "methods": _methods,
    "dpo": _dpo,
    "search": _search,
    "figures": _figures,
}
