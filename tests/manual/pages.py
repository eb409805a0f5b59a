"""The manual's pages, and the code in them."""

import re
import shlex

from tests.helpers import ROOT

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", ROOT / "paper_figures/README.md"]
GENERATED = [ROOT / "docs" / name for name in ("api.md", "api_estimators.md", "methods.md", "settings.md")]
_FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
# In a sentence, `credit train`, `credit explain --step` and `credit methods NAME` are names, and not whole commands.
_WHOLE_COMMAND = re.compile(r"`(credit \w+ [a-z][^`A-Z]*|pip install [^`]*|make [\w-]+)`")


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def languages_of(page):
    return {language for language, _ in _FENCED.findall(page.read_text())}


def blocks_of(page, *languages):
    return [code for language, code in _FENCED.findall(page.read_text()) if language in languages]


def prose_of(page):
    return _FENCED.sub("", page.read_text())


def commands_of(page):
    """Return the words of each command in the page's shell blocks, and then of those in its prose."""
    lines = "".join(blocks_of(page, "sh")).replace("\\\n", " ").splitlines()
    lines += _WHOLE_COMMAND.findall(prose_of(page))
    commands = [shlex.split(part, comments=True) for line in lines for part in line.split(" && ")]
    return [words for words in commands if words]


def script_commands():
    """Return, for each script of `experiments` that a page names, the arguments that the pages give it."""
    commands = {}
    for page in PAGES:
        for script, arguments in re.findall(r"`python -m experiments\.(\w+)([^`]*)`", prose_of(page)):
            commands.setdefault(script, set()).add(tuple(arguments.split()))
    return {script: sorted(arguments) for script, arguments in commands.items()}


def files_shown_in(page):
    """Return, by file name, the blocks that begin with a comment such as `# grid.yaml`."""
    first_lines = {code: re.match(r"# (\w+\.(?:py|yaml))\b", code) for code in blocks_of(page, "python", "yaml")}
    return {line[1]: code for code, line in first_lines.items() if line}
