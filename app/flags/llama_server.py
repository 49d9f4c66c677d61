"""What llama-server's usual flags mean here. docs/switching.md lists them for users."""

from functools import partial
from typing import NoReturn

from headrace.app.flags.declared import read_setting
from headrace.app.flags.flag import Flag, Note, Takes, Values
from headrace.engine.errors import StartupError

SHORT = {
    **dict.fromkeys(("-m", "-hf", "-hfr", "--hf-repo"), "--model"),
    **dict.fromkeys(("-a", "--alias"), "--served-model-name"),
    **dict.fromkeys(("-ngl", "--gpu-layers"), "--n-gpu-layers"),
    **dict.fromkeys(("-md", "--model-draft"), "--draft-model"),
    "-c": "--ctx-size",
    "-np": "--parallel",
    "-t": "--threads",
    "-fa": "--flash-attn",
}

_ALL_LAYERS = 99  # how people ask for them
_SAMPLING = 'use --override-generation-config, as in \'{"temperature": 0.7, "top_k": 40}\''
_LACKING = {
    **dict.fromkeys(("--temp", "--top-k", "--top-p", "--min-p"), _SAMPLING),
    **dict.fromkeys(("-ctk", "-ctv"), "use --kv-cache-dtype fp8, on a GPU"),
    **dict.fromkeys(("--hf-file", "-hff"), "name the model as owner/repo/FILE.gguf"),
    **dict.fromkeys(("--batch-size", "-b", "--ubatch-size", "-ub"), "use --max-num-batched-tokens"),
}


def foreign_flags() -> list[Flag]:
    """Returns the flags that only llama-server has."""
    return [
        Flag("--ctx-size", _context),
        Flag("--parallel", partial(read_setting, "max_num_seqs", source="--parallel")),
        Flag("--n-gpu-layers", _gpu_layers),
        Flag("--jinja", lambda _: {}, Takes.NOTHING),
        Flag(
            "--flash-attn",
            lambda _: Note("-fa has no effect: attention is always fused"),
            Takes.ANY,
            is_value=lambda word: word in ("on", "off", "auto"),
        ),
        *(Flag(name, partial(_refuse, name), Takes.ANY) for name in _LACKING),
    ]


def _context(words: list[str]) -> Values:
    """0 means the model's own."""
    return read_setting("max_model_len", ["auto" if words[0] == "0" else words[0]], "--ctx-size")


def _gpu_layers(words: list[str]) -> Values | Note:
    if (count := words[0]) == "0":
        return {"device": "cpu"}
    if count in ("all", "auto", "-1") or (count.isdecimal() and int(count) >= _ALL_LAYERS):
        return Note(f"-ngl {count} has no effect: all layers go to a GPU, if there is one")
    raise StartupError(
        f"-ngl {count} is not supported: use --device cuda or --device cpu for all layers, "
        "and --n-cpu-moe to keep some layers' experts on the host"
    )


def _refuse(name: str, words: list[str]) -> NoReturn:
    raise StartupError(f"{name} is not supported: {_LACKING[name]}")
