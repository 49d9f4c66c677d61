"""Compiles a large grammar once in a child process, before the server risks it.

llguidance's own limits miss two things: a chain of a few thousand rules or `$ref`s overflows the
stack, which ends the process, and some long expressions take minutes. The child runs this file.
"""

import json
import resource
import subprocess
import sys
import threading
from collections.abc import Collection
from contextlib import suppress

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

_CPU_SECONDS = 3
_WALL_SECONDS = 60
_STACK_BYTES = 4 << 20  # half the usual size of the thread that will compile it again


class TooComplexError(ValueError):
    """The child crashed, or ran out of time."""


def try_grammar(source: str, special_tokens: Collection[str], vocab_size: int) -> None:
    """Raises if the child does not survive. Ordinary faults are left to the caller."""
    with suppress(subprocess.TimeoutExpired):
        child = subprocess.run(
            [sys.executable, "-P", __file__],
            input=json.dumps([source, [*special_tokens], vocab_size]).encode(),
            capture_output=True,
            timeout=_WALL_SECONDS,
        )
        if child.returncode == 0:
            return
    raise TooComplexError(
        f"it is too complex: its rules chain too deeply, or take over {_CPU_SECONDS} s to compile"
    )


class _StandIn:
    """A vocabulary of bytes that has the model's size and special tokens, and loads at once."""

    bos_token_id = None
    eos_token_id = 256

    def __init__(self, special_tokens: list[str], size: int) -> None:
        special = [b"\xff" + token.encode() for token in ["<end>", *special_tokens]]
        self.tokens = [bytes([byte]) for byte in range(256)] + special
        self.tokens += [b""] * (size - len(self.tokens))

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def _main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS))
    source, special_tokens, size = json.load(sys.stdin)
    vocabulary = LLTokenizer(TokenizerWrapper(_StandIn(special_tokens, size)))
    threading.stack_size(_STACK_BYTES)
    thread = threading.Thread(target=lambda: LLMatcher(vocabulary, source).compute_bitmask())
    thread.start()
    thread.join()


if __name__ == "__main__":
    _main()
