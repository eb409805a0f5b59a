"""Tells whether the setting `data` or `eval_data` names files or holds the prompts themselves."""

import os
from collections.abc import Mapping
from typing import Any

from credit.interop.tables import has_table_suffix


def names_files(data: Any) -> bool:
    """Whether it is a file or a folder, several of them, or a dict that gives them names."""
    if isinstance(data, Mapping):
        return bool(data) and all(files_in(source) for source in data.values())
    return bool(files_in(data))


def files_in(data: Any) -> list[Any]:
    """The files or folders that `data` names; none if it holds prompts. In text, commas separate several."""
    if isinstance(data, str) and not os.path.exists(os.path.expanduser(data)):
        parts = [part.strip(" '\"") for part in data.strip("[]").split(",")]
        return parts if _are_files(parts) else [data]
    if isinstance(data, str | os.PathLike):
        return [data]
    return list(data) if isinstance(data, list | tuple) and _are_files(data) else []


def _are_files(items: Any) -> bool:
    """A prompt may end in a file's name, as "Open notes.txt" does. So a name with a space counts only if it exists."""
    for item in items:
        if isinstance(item, os.PathLike):
            continue
        if not isinstance(item, str):
            return False
        is_folder = os.sep in item.strip(os.sep) and os.path.isdir(os.path.expanduser(item))
        is_file = has_table_suffix(item) and (len(item.split()) == 1 or os.path.isfile(os.path.expanduser(item)))
        if not (is_file or is_folder):
            return False
    return True
