"""Tells a path from free text, and says what is at a path. No file is opened."""

import os
import re
from collections import Counter
from difflib import get_close_matches
from itertools import islice
from pathlib import Path, PurePath
from typing import Any

from sanity_callbacks.authors import comes_from
from sanity_callbacks.render import counted, joined

DATA_SUFFIX = re.compile(
    r"\.(png|jpe?g|gif|bmp|tiff?|webp|p[gp]m|dcm|nii|gz|wav|flac|mp[34]|ogg|avi|mkv|np[yz]|pth?|h5|hdf5|mat|txt|[ct]sv"
    r"|jsonl?|xml|ya?ml|parquet|pkl|pickle|ckpt|bin|safetensors|tar|zip)$",
    re.IGNORECASE,
)
_ADDRESS = re.compile(r"\w{2,}:[/\\]")  # which may hold a password or a signature
_LONGEST_PATH, _MOST_WORDS = 1024, 3
_MOST_LISTED, _MOST_NAMED = 1000, 4


def path_in(value: Any) -> str | None:
    """The path that the value spells. A slash does not make one, since a token may hold one too."""
    if issubclass(type(value), PurePath):
        text = str(value) if comes_from(type(value), "pathlib") else None
        return text if text and len(text) <= _LONGEST_PATH and is_like_a_path(text) else None
    if type(value) is not str or len(value) > _LONGEST_PATH or _ADDRESS.match(value) or not value.isprintable():
        return None
    folder, has_suffix = os.path.dirname(value).strip("/\\"), bool(DATA_SUFFIX.search(value))
    if len(value.split()) != 1 or "@" in value:
        return value if (folder or has_suffix) and os.path.lexists(value) else None
    return value if has_suffix or (folder and os.path.isdir(os.path.dirname(value))) else None


def is_like_a_path(text: str) -> bool:
    """Whether the text is no address, and holds no sentence: each name in it is short, ends as a file's, or exists."""
    places = (PurePath(text), *PurePath(text).parents)
    wordy = (place for place in places if len(place.name.split()) > _MOST_WORDS and not DATA_SUFFIX.search(place.name))
    return not _ADDRESS.search(text) and all(map(os.path.lexists, wordy))


def state_of(path: str, counts_files: bool = False) -> str:
    """What is at the path, or else what lies nearest, as in "does not exist, and its folder is empty"."""
    try:
        if os.path.isdir(path):
            return f"is a folder that {_listing(Path(path))}" + (_kinds_below(path) if counts_files else "")
        if os.path.exists(path):
            return f"is a file of {counted(os.path.getsize(path), 'byte')}"
        if os.path.islink(path):
            return f"is a link to {os.readlink(path)}, which does not exist"
        whole = Path(path).absolute()
        missing = next(part for part in (whole, *whole.parents) if part.parent.is_dir())
        if missing != whole:
            return f"does not exist, nor does {missing}; {missing.parent} {_listing(missing.parent, missing.name)}"
        folder = "its folder" if os.path.isabs(path) else f"its folder, {whole.parent},"
        return f"does not exist, and {folder} {_listing(whole.parent, whole.name)}"
    except (OSError, ValueError):
        return "cannot be looked at"


def _listing(folder: Path, wanted: str = "") -> str:
    """Name a few of the folder's entries, those most like `wanted` first."""
    with os.scandir(folder) as entries:
        names = sorted(
            entry.name + "/" * entry.is_dir(follow_symlinks=False) for entry in islice(entries, _MOST_LISTED)
        )
    if not names:
        return "is empty"
    nearest = get_close_matches(wanted, [name for name in names if len(name) < 100], _MOST_NAMED) if wanted else []
    shown = [*dict.fromkeys([*nearest, *names])][:_MOST_NAMED]
    rest = "many" if len(names) == _MOST_LISTED else len(names) - len(shown)
    return f"holds {', '.join(shown)}" + (f" and {rest} more" if rest else "")


def _kinds_below(folder: str) -> str:
    """Count the first files at any depth by their suffix, as in "; below it are 20 .jpg files"."""
    found = list(islice(Path(folder).rglob("*"), _MOST_LISTED))
    kinds = Counter(entry.suffix for entry in found if DATA_SUFFIX.fullmatch(entry.suffix)).most_common(_MOST_NAMED)
    least = "at least " * (len(found) == _MOST_LISTED)
    return (
        f"; below it are {least}{joined([counted(count, f'{suffix} file') for suffix, count in kinds])}"
        if kinds
        else ""
    )
