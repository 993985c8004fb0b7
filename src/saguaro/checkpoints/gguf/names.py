"""What the names of GGUF files say: the quantisation, and the parts of a split model."""

import re
from collections.abc import Iterable

_SPLIT = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
_HEAD = re.compile(r"(^|[-._/])(dflash2?|eagle3|dspark)[-._][^/]*$", re.IGNORECASE)
_TYPE = re.compile(r"(^|[-._])(i?q\d|tq\d|b?f16|f32|mxfp4|nvfp4)", re.IGNORECASE)


def split_names(name: str) -> list[str]:
    """Every file of the model that this one belongs to, in order."""
    match = _SPLIT.search(name)
    if not match:
        return [name]
    return [f"{name[: match.start()]}-{part + 1:05}-of-{match[1]}.gguf" for part in range(max(1, int(match[1])))]


def _is_model(name: str) -> bool:
    """A vision projector is none, nor is an imatrix. A model that was quantised with one may say so beside its type."""
    file = name.rpartition("/")[2]
    is_imatrix = "imatrix" in file.lower() and (file.lower().startswith("imatrix") or not _TYPE.search(file))
    return not (is_imatrix or "mmproj" in name)


def _is_mtp(name: str) -> bool:
    return name.rpartition("/")[2].lower().startswith("mtp-")


def _ending(wanted: str) -> re.Pattern[str]:
    """Matches a file's name that ends in these whole words, such as Q4_K_M. With none, it matches any name."""
    if not wanted:
        return re.compile("")
    return re.compile(rf"(^|[-._/]){re.escape(wanted.removesuffix('.gguf'))}\.gguf$", re.IGNORECASE)


def pick(names: Iterable[str], wanted: str | None) -> list[str]:
    """The first file of each model whose name ends in `wanted`.

    An MTP head in a file of its own counts only if `wanted` starts with `mtp-`.
    """
    firsts = {split_names(name)[0] for name in names if name.endswith(".gguf") and _is_model(name)}
    # Where there is nothing but heads, one is picked all the same, so that it can be refused by name.
    firsts = {name for name in firsts if not _HEAD.search(name)} or firsts
    firsts = {name for name in firsts if _is_mtp(name) == _is_mtp(wanted or "")}
    ending = _ending(re.sub("(?i)^mtp-", "", wanted or ""))
    found = sorted(name for name in firsts if ending.search(_SPLIT.sub(".gguf", name)))
    # Some repositories offer one model both whole and split.
    return [name for name in found if not (_SPLIT.search(name) and _SPLIT.sub(".gguf", name) in found)]
