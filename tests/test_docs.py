import dataclasses
import inspect
import pkgutil
import re
import shutil

import pytest
import yaml

import credit
from credit import Objective, Task, estimators
from credit.batches.parts import Batches, Curriculum
from credit.cli.arguments import make_parser
from credit.cli.methods import methods
from credit.cli.settings_help import every_section
from credit.cli.words import preset_and_settings
from credit.config.config import Config
from credit.core.recipes import recipes
from credit.dpo.config import DPOConfig
from credit.dpo.losses import PairLoss
from credit.kernels import head
from credit.models.speedups import SPEEDUPS
from credit.paper_figures import gallery
from credit.planning.plan import make_plan
from credit.planning.run_roles import check_roles
from credit.sweeps.grid import expand
from credit.sweeps.search_config import SearchConfig
from docs.site.settings_page import code_names, names_beside_trls, settings_markdown
from experiments import readme
from tests.helpers import ROOT, python
from tests.manual import commands, stand_ins
from tests.manual.pages import GENERATED, MANUAL, PAGES, blocks_of, commands_of, languages_of, name_of, prose_of

SETTINGS_PAGE = ROOT / "docs/settings.md"
GALLERY = ROOT / "paper_figures/README.md"
WRITTEN = [page for page in MANUAL if page not in GENERATED]
SLOW_EXAMPLES = ("tutorial.md", "trl.md", "attention.md", "shap_lime.md")  # these download models, or take long
every_page = pytest.mark.parametrize("page", PAGES, ids=name_of)


def keys(*classes):
    return [field.name for cls in classes for field in dataclasses.fields(cls)]


def built_in(base):
    return base.registry.built_in_classes()


def not_named_in(pages, names):
    text = "".join(page.read_text() for page in pages)
    return [name for name in names if not re.search(rf"`(\w+=)?{name}[`(]", text)]


@pytest.fixture(scope="module")
def readers_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reader")
    stand_ins.write_readers_files(folder)
    return folder


@pytest.fixture
def as_a_reader(page, readers_files, tmp_path, monkeypatch):
    """Work in a folder with stand-ins for the reader's own files, where every run is short."""
    shutil.copytree(readers_files, tmp_path, symlinks=True, dirs_exist_ok=True)
    stand_ins.write_files_shown_in(page, tmp_path)
    stand_ins.shorten(monkeypatch)
    monkeypatch.chdir(tmp_path)


@pytest.mark.integration
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=name_of(page), marks=[pytest.mark.slow] if page.name in SLOW_EXAMPLES else [])
        for page in PAGES
        if blocks_of(page, "python")
    ],
)
def test_the_examples_run(page, as_a_reader):
    exec("\n".join(blocks_of(page, "python")), {"__name__": "example"})


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in MANUAL if commands_of(page)], ids=name_of)
def test_the_commands_run(page, as_a_reader, tmp_path, monkeypatch):
    stand_ins.shorten_warm_starts(monkeypatch, tmp_path / "cache")
    for words in commands_of(page):
        commands.run(words)


@pytest.mark.slow
@pytest.mark.parametrize("page", [GALLERY], ids=name_of)
def test_the_gallerys_commands_run(page, as_a_reader, model_folder, tmp_path, monkeypatch):
    """They work on a copy of the gallery, and recompute at the size of `--small`."""
    from tests.hosts.test_way_back import train_trl

    shutil.copytree(GALLERY.parent, tmp_path / "paper_figures")
    monkeypatch.setattr(gallery, "find_checkout", lambda: tmp_path)
    stand_ins.shorten_warm_starts(monkeypatch, tmp_path / "cache")
    for name, estimator in {"grpo": "grpo", "ktae": "ktae(threshold=0.5)"}.items():
        train_trl(model_folder, tmp_path / "trl-runs" / name, estimator)

    for words in commands_of(page):
        if "--recompute" in words:
            words += ["--small", "--out", "small"]
        commands.run(words)
    drawn = {file.stem for file in tmp_path.glob("mine/images/*.png")}
    assert drawn == {"entropy_histogram", "thr_density", "tempo_training", "ktae_training"}


@every_page
def test_commands_are_understood(page, tmp_path, monkeypatch):
    """This is quick, and sees the settings at their full sizes."""
    monkeypatch.chdir(tmp_path)
    for line in commands_of(page):
        if line[0] != "credit":
            continue
        args, extra = make_parser().parse_known_args(line[1 : line.index(">") if ">" in line else None])
        assert all("=" in word and not word.startswith("-") for word in extra), line
        if args.command == "train" and not args.resume and ".yaml" not in " ".join(line):
            check_roles(make_plan(*preset_and_settings([*args.words, *extra])))


@every_page
def test_commands_in_the_prose_have_those_options(page):
    for module, rest in re.findall(r"python -m ((?:experiments|tests)\.[\w.]+)([^`\n]*)", page.read_text()):
        source = (ROOT / f"{module.replace('.', '/')}.py").read_text()
        assert [option for option in re.findall(r"--(?!help)[\w-]+", rest) if f'"{option}"' not in source] == [], module

    (subcommands,) = make_parser()._subparsers._group_actions
    for command, rest in re.findall(r"`credit (\w+)([^`]*)`", prose_of(page)):
        usage = subcommands.choices[command].format_help()
        assert set(re.findall(r"--[\w-]+", rest)) <= set(re.findall(r"--[\w-]+", usage)), command + rest


@pytest.mark.parametrize("page", MANUAL, ids=name_of)
def test_every_block_is_of_a_kind_that_is_tested(page):
    assert languages_of(page) <= {"python", "sh", "yaml", "text"}


@pytest.mark.parametrize("page", [page for page in MANUAL if blocks_of(page, "yaml")], ids=name_of)
def test_the_yaml_blocks_are_sweeps_or_settings(page, as_a_reader, tmp_path):
    for block in blocks_of(page, "yaml"):
        (tmp_path / "block.yaml").write_text(block)
        (expand if "grid" in yaml.safe_load(block) else make_plan)("block.yaml", {})


def test_the_written_pages_are_short():
    assert sum(len(page.read_text().split()) for page in WRITTEN) <= 30_000


def test_every_page_that_the_source_names_exists():
    folders = ("credit", "estimators", "kernels", "paper_figures", "examples", "experiments", "notebooks", "tests")
    suffixes = (".py", ".md", ".yaml", ".sh", ".html", ".js", ".jinja", ".ipynb")
    files = [file for folder in folders for file in (ROOT / folder).rglob("*") if file.suffix in suffixes]
    named = {
        (name, file.name)
        for file in [*files, *ROOT.glob("*.md")]
        for name in re.findall(r"\bdocs/[\w/]+\.md", file.read_text())
    }
    assert len(named) > 10
    assert sorted((name, file) for name, file in named if not (ROOT / name).exists()) == []


def test_the_sites_navigation_has_every_page():
    in_navigation = re.findall(r"^ +- .*: (\S+\.md)$", (ROOT / "mkdocs.yml").read_text(), re.MULTILINE)
    notebooks = [notebook.with_suffix(".md") for notebook in ROOT.glob("notebooks/*.ipynb")]
    assert sorted(in_navigation) == sorted(map(name_of, [*PAGES, *notebooks]))


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("training.md", [*built_in(Task).keys() - {"custom"}, *Task.registry.aliases]),
        ("families/implicit_rewards.md", list(built_in(PairLoss))),
        ("batches.md", [*built_in(Curriculum), *built_in(Batches)]),
        ("performance.md", SPEEDUPS),
    ],
    ids=["presets", "pair losses", "batches", "speed-ups"],
)
def test_everything_is_documented(page, names):
    assert not_named_in([ROOT / "docs" / page], names) == []


def test_every_method_is_listed_and_explained():
    """The reference is enough for a method that cites its paper. Any other must be on a written page."""
    rows = [line.split("|") for line in (ROOT / "docs/methods.md").read_text().splitlines() if line.startswith("| ")]
    listed = {row[1].strip() for row in rows}
    assert [name for name in [*built_in(credit.Stage), *recipes()] if name not in listed] == []
    explained = {method.name for method in methods() if method.paper}
    others = [name for name in [*built_in(credit.Stage), *recipes()] if name not in explained]
    assert not_named_in(WRITTEN, [*others, *built_in(Objective)]) == []


def test_every_setting_has_one_heading_and_a_meaning():
    headings = re.findall(r"^### (.*)", SETTINGS_PAGE.read_text(), re.MULTILINE)
    names = keys(Config, SearchConfig, DPOConfig, *built_in(Task).values(), *built_in(Objective).values())
    assert [name for name in names if headings.count(name) != 1] == []
    assert [setting.name for section in every_section().values() for setting in section if not setting.help] == []


def generated_settings_page():
    introduction, marker, _ = SETTINGS_PAGE.read_text().partition("-->\n\n")
    return introduction + marker + settings_markdown()


def test_the_settings_page_is_generated_from_the_source():
    assert SETTINGS_PAGE.read_text() == generated_settings_page(), "Run: python -m tests.test_docs"


@pytest.mark.parametrize("page", [*PAGES, *sorted(ROOT.glob("experiments/results/**/*.md"))], ids=name_of)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor and not target.name.startswith("api"):  # `make docs` checks those
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], path


def test_the_readme_says_which_of_the_seven_rest_on_a_summary():
    stated = re.search(r"Some methods, among them (.*?), rest on a summary", (ROOT / "README.md").read_text())[1]
    on_a_summary = {method.name for method in methods() if "summary" in method.evidence}
    assert set(re.findall(r"`(\w+)`", stated)) == on_a_summary & set(readme.HEADLINE)


@pytest.mark.integration
def test_the_benchmarks_tables_are_those_of_the_recorded_results():
    for page, tables in readme.tables().items():
        for table in tables.values():
            assert table.strip() in page.read_text(), "Run: python -m experiments.readme"


def has_own_docstring(value):
    if not inspect.isclass(value):
        return bool(inspect.getdoc(value))
    return bool(value.__doc__) and not value.__doc__.startswith(f"{value.__name__}(")  # a dataclass makes one up


def in_the_reference():
    """Return each object that the reference pages show, with the members shown for it. A missing name raises."""
    text = (ROOT / "docs/api.md").read_text() + (ROOT / "docs/api_estimators.md").read_text()
    shown = {}
    for name, members in re.findall(r"^::: (credit\S+)(?:\n .*members: \[(.*)\])?", text, re.M):
        value = pkgutil.resolve_name(name)
        names = value.__all__ if inspect.ismodule(value) else re.findall(r"\w+", members)
        shown[value] = [getattr(value, member) for member in names]
    return shown


def test_every_exported_name_is_in_the_reference():
    shown = in_the_reference()
    assert [name for name in credit.__all__ if getattr(credit, name) not in shown] == []
    assert set(shown[estimators]) == set(built_in(credit.Stage).values())


def test_everything_in_the_reference_has_a_docstring():
    shown = in_the_reference()
    members = [member for members in shown.values() for member in members]
    methods_and_classes = [member for member in members if callable(member) or isinstance(member, property)]
    in_head = [getattr(head, name) for name in head.__all__]
    assert [value for value in [*shown, *methods_and_classes, *in_head] if not has_own_docstring(value)] == []


@pytest.mark.integration
def test_the_table_of_names_pairs_real_settings_with_trls():
    from trl import GRPOConfig

    rows = names_beside_trls()
    assert len(rows) > 10
    for ours, trls in rows:
        assert set(code_names(ours)) <= {*keys(Config, credit.Clip), *built_in(credit.Stage)}
        assert set(code_names(trls)) <= set(keys(GRPOConfig))
        for name in set(code_names(trls)) - set(code_names(ours)):
            with pytest.raises(credit.CreditError, match=f"ours is .*({'|'.join(code_names(ours))})"):
                make_plan("chain", {name: 1})


if __name__ == "__main__":
    methods_page = ROOT / "docs/methods.md"
    introduction, marker, _ = methods_page.read_text().partition("-->\n\n")
    methods_page.write_text(introduction + marker + python("-m", "credit", "methods", "--markdown").stdout)
    SETTINGS_PAGE.write_text(generated_settings_page())
