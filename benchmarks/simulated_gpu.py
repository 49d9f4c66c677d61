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


def serve(**given: Any) -> None:
    """Serve made-up tokens from a simulated GPU."""
    with made_up_tokenizer() as folder:
        settings = replace(flags.to_settings(given), model=folder, served_model_name="simulated")
        launch(settings, load_simulated)


serve.__signature__ = flags.signature()  # type: ignore[attr-defined]

if __name__ == "__main__":
    # By its real name, so that the engine's process can import `load_simulated`.
    from benchmarks import simulated_gpu

    typer.run(simulated_gpu.serve)
