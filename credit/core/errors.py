"""The error that bad input raises, and helpers for its messages."""

import difflib
import logging
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cache

from credit.core.stopping import Terminated

_MOST_LISTED = 20


class CreditError(ValueError):
    """Bad input. The message names the cause and the remedy; the command line prints it without a traceback."""


class DivergedError(CreditError):
    """The model's own numbers stopped being finite, as they do at too high a learning rate."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise CreditError(message)


def unknown(what: str, name: object, known: Iterable[str], listed_by: str = "") -> CreditError:
    """Return an error for a name that is not among `known`.

    It suggests a name only for a likely typo. It never prints a long list: `listed_by` is a command that does.
    """
    known = sorted(known)
    nearest = likely_meant(name, known)
    message = f"Unknown {what} {name!r}."
    if nearest:
        message += f" Did you mean {nearest!r}?"
    if len(known) <= _MOST_LISTED:
        return CreditError(f"{message} Choose from: {', '.join(known) or 'nothing'}.")
    if listed_by:
        return CreditError(f"{message} `{listed_by}` lists them all.")
    if nearest:
        return CreditError(message)
    similar = difflib.get_close_matches(str(name).lower(), known, n=_MOST_LISTED, cutoff=0)
    return CreditError(f"{message} Choose from {len(known)}, which include: {', '.join(sorted(similar))}.")


def likely_meant(name: object, known: Collection[str]) -> str | None:
    """Return the known name of which this is probably a typo or an abbreviation, if there is one."""
    typed = str(name).lower()
    longer = [other for other in known if other.startswith(f"{typed}_")]
    if len(longer) == 1:  # gspo is short for gspo_token, and no typo of sapo
        return longer[0]
    return next(iter(difflib.get_close_matches(typed, known, n=1, cutoff=_typo_cutoff(typed))), None)


def _typo_cutoff(name: str) -> float:
    """In a short name, two swapped letters already cost much of the similarity."""
    return 0.65 if len(name) <= 4 else 0.75


def require_known(what: str, names: Iterable[str], known: Collection[str]) -> None:
    """Raise `unknown` for the first of `names` that is not among `known`."""
    unknown_names = [name for name in names if name not in known]
    if unknown_names:
        raise unknown(what, unknown_names[0], known)


def require_known_version(found: object, newest: int, path: object) -> None:
    """Raise unless `found`, the format version stored in `path`, is at most the `newest` that this code writes."""
    text = str(found).removesuffix(".0")  # a table's numbers are read as floats
    require(
        re.fullmatch("[0-9]{1,9}", text),
        f"{path} has the format version {text:.40}, which is not a whole number. Restore the file.",
    )
    require(
        int(text) <= newest,
        f"{path} has format version {text}, and this release reads up to {newest}. Upgrade token-credit to read it.",
    )


@contextmanager
def wrap_errors(culprit: str, remedy: str = "") -> Iterator[None]:
    """Turn whatever a user's code or a loader raises into a `CreditError` that says whose fault it was."""
    try:
        yield
    except (CreditError, Terminated):
        raise
    except (Exception, SystemExit) as error:
        raise CreditError(f"{culprit}: {type(error).__name__}: {str(error).strip()}\n{remedy}".strip()) from error


@cache
def warn_once(message: str) -> None:
    """Log a warning only once, where it would otherwise be repeated at every step."""
    logging.getLogger("credit").warning(message)
