"""The error that bad input raises, and helpers for its messages."""

import difflib
import logging
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cache

from credit.core.stopping import Terminated

_MOST_LISTED = 20  # beyond this, a clear typo gets the suggestion alone


class CreditError(ValueError):
    """Bad input. The message names the cause and the remedy; the command line prints it without a traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise CreditError(message)


def unknown(what: str, name: object, known: Iterable[str]) -> CreditError:
    """An error for a name that is not among `known`, suggesting the nearest."""
    known = sorted(known)
    nearest = difflib.get_close_matches(str(name).lower(), known, n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    if len(known) > _MOST_LISTED and difflib.get_close_matches(str(name).lower(), known, n=1, cutoff=0.8):
        return CreditError(f"Unknown {what} {name!r}.{hint}")
    return CreditError(f"Unknown {what} {name!r}.{hint} Choose from: {', '.join(known) or 'nothing'}.")


def require_known(what: str, names: Iterable[str], known: Collection[str]) -> None:
    """Raise `unknown` for the first of `names` that is not among `known`."""
    unknown_names = [name for name in names if name not in known]
    if unknown_names:
        raise unknown(what, unknown_names[0], known)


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
    """For what would otherwise be said again at every step."""
    logging.getLogger("credit").warning(message)
