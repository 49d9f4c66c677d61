"""The real server, with a GPU's default settings, on the device of benchmarks/simulated_device.py.

    python -m benchmarks.simulated_gpu [--port 8000] [any other flag of `headrace serve`]

It needs no GPU and no download. benchmarks/host.py measures how busy it keeps the device.
"""

import itertools
import json
import string
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import typer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from headrace.app import flags
from headrace.app.process.launch import launch
from headrace.engine.options import EngineOptions

STEP_SECONDS, TOKEN_SECONDS = 0.005, 0.00002
VOCABULARY = 128_256

_END = "<|end|>"
_CHAT_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"


@contextmanager
def made_up_tokenizer() -> Iterator[str]:
    """A folder with a byte-level tokenizer, as Llama's is: every byte, then short words."""
    words = (
        "Ġ" + "".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=4)
    )
    pieces = itertools.chain([_END], sorted(pre_tokenizers.ByteLevel.alphabet()), words)
    tokenizer = Tokenizer(models.BPE(dict(zip(pieces, range(VOCABULARY), strict=False)), []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_END])
    with tempfile.TemporaryDirectory(prefix="headrace-simulated-") as folder:
        tokenizer.save(str(Path(folder, "tokenizer.json")))
        settings = {"eos_token": _END, "chat_template": _CHAT_TEMPLATE}
        Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))
        yield folder


def load_simulated(options: EngineOptions) -> Any:
    from benchmarks.simulated_device import SimulatedModel  # torch, in the engine's process only

    return SimulatedModel(options)


cli = typer.Typer(add_completion=False, rich_markup_mode=None)


@cli.command(cls=flags.SettingsCommand)
def serve(ctx: typer.Context) -> None:
    """Serve made-up tokens from a simulated GPU."""
    with made_up_tokenizer() as folder:
        settings = replace(ctx.obj, model=folder, served_model_name="simulated")
        launch(settings, load_simulated)


if __name__ == "__main__":
    # By its real name, so that the engine's process can import `load_simulated`.
    from benchmarks import simulated_gpu

    simulated_gpu.cli()
