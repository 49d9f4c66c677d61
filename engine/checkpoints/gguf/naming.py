"""What the names of GGUF files say: their quantization, their splits, and which are models."""

import re
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath

# From the nearest to Q4_K_M on: first by their distance in bits for each weight, then floats, and
# last those of fewer than 4 bits, which lose too much accuracy to be chosen unasked.
_PREFERRED_TAGS = (
    *("Q4_K_M", "Q4_K_S", "Q4_K", "Q4_K_L", "Q4_K_XL", "Q4_1", "Q4_0", "MXFP4", "MXFP4_MOE"),
    *("IQ4_NL", "IQ4_XS", "NVFP4"),
    *("Q5_K_S", "Q5_0", "Q5_K_M", "Q5_K", "Q5_K_L", "Q5_K_XL", "Q5_1"),
    *("Q6_K", "Q6_K_L", "Q6_K_XL", "Q8_0", "Q8_K_XL"),
    *("BF16", "F16", "FP16", "F32", "FP32"),
    *("Q3_K_XL", "Q3_K_L", "Q3_K_M", "Q3_K_S", "IQ3_M", "IQ3_S", "IQ3_XS", "IQ3_XXS", "Q2_K"),
)

_SPLIT = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
# Vision projectors, importance matrices, draft heads, and the copies of macOS's file attributes.
# As in llama.cpp, "Imatrix" with a capital is part of a model's name.
_NOT_A_MODEL = re.compile(r"mmproj|(?-i:imatrix)|^(mtp|eagle3|dflash)-|^\._", re.IGNORECASE)
# What the names of one model's files and of its projectors may differ in.
_KIND = re.compile(
    r"(?<![a-z0-9])(mmproj|model|gguf|ud|i1|i?q\d\w*|t?q\d_\d|b?fp?(16|32)|(mx|nv)fp4\w*)(?![a-z0-9])"
)
_PROJECTOR = re.compile(r"(?!\._).*mmproj.*\.gguf", re.IGNORECASE)
_PROJECTOR_TAGS = ("BF16", "F16", "F32", "Q8_0")  # the most faithful for their size first


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def splits_of(name: str) -> list[str]:
    """All the files of the model that this one belongs to, in order."""
    if not (match := _SPLIT.fullmatch(name)) or not int(match[3]):
        return [name]
    stem, _, count, suffix = match.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def models_among(names: Iterable[str]) -> list[str]:
    """Each model, by its first split."""
    files = (n for n in names if is_gguf(n) and not _NOT_A_MODEL.search(PurePosixPath(n).name))
    return sorted({splits_of(name)[0] for name in files})


def with_tag(models: Iterable[str], tag: str) -> list[str]:
    """The tag as a whole word, so that F16 is not BF16, nor Q6_K Q6_K_L. The plainest is first."""
    word = re.compile(rf"(^|[-._/]){re.escape(tag)}[-./]", re.IGNORECASE)
    return sorted(filter(word.search, models), key=_stem_length)


def nearest_to_default(models: list[str]) -> list[str]:
    """The models of the kind that is nearest to Q4_K_M, or all if no name tells its kind."""
    return next(filter(None, (with_tag(models, tag) for tag in _PREFERRED_TAGS)), models)


def by_preference(models: list[str]) -> list[str]:
    """From the nearest to Q4_K_M on, and last those whose names tell no kind that we know."""
    known = (model for tag in _PREFERRED_TAGS for model in with_tag(models, tag))
    return list(dict.fromkeys([*known, *models]))


def projectors_for(model: str, names: Iterable[str], *, any_name: bool) -> list[str]:
    """The `mmproj` files that belong to this model, the best first.

    They are named after it, or failing that after no model. `any_name` admits the rest as well.
    """
    found = sorted(name for name in names if _PROJECTOR.fullmatch(PurePosixPath(name).name))
    own = [name for name in found if _family(name) == _family(model)]
    own = own or [name for name in found if not _family(name)] or found * any_name
    return [*dict.fromkeys([*(n for tag in _PROJECTOR_TAGS for n in with_tag(own, tag)), *own])]


def projectors_beside(model: str, names: Sequence[str]) -> list[str]:
    """As `projectors_for`, in a folder. Among other models, one must be named after its own."""
    found = projectors_for(model, names, any_name=True)
    if all(_family(other) == _family(model) for other in models_among(names)):
        return found
    return [name for name in found if _family(name) == _family(model)]


def _family(name: str) -> str:
    """A file's name without its splits, its quantization and its punctuation."""
    plain = _SPLIT.sub(r"\1\4", PurePosixPath(name).name).lower()
    return "".join(filter(str.isalnum, _KIND.sub("", plain)))


def _stem_length(name: str) -> int:
    return len(_SPLIT.sub(r"\1\4", PurePosixPath(name).name))
