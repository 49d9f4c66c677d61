"""`headrace` as a process to kill. It is forked from one that has done the imports, to be quick."""

import multiprocessing
import os
import sys
import threading
from contextlib import contextmanager

_FLAGS = "--no-engine-process --threads 1 --kv-cache-tokens 4096 --max-num-seqs 4 --log-level error"
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        "headrace.app.cli",
        "headrace.app.process.service",
        "headrace.engine.core.engine_core",
        "transformers.models.llama.configuration_llama",
        "transformers.models.auto.tokenization_auto",
    ]
)


def _main(arguments, output, patches):
    from tqdm import tqdm

    from headrace.app.cli import cli

    tqdm.set_lock(threading.RLock())  # its own is a named semaphore here, which a kill would leak
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output.fileno(), stream.fileno())
    for patch in patches:
        patch()
    cli(arguments)


@contextmanager
def headrace(*arguments, flags=_FLAGS, patches=()):
    """Leaving the block is a `kill -9`. The process's `output` is all that it prints.

    `patches` are functions that the process calls before it runs the command.
    """
    arguments = [*map(str, arguments), *flags.split()]
    ours, theirs = _FORKS.Pipe(duplex=False)
    process = _FORKS.Process(target=_main, args=(arguments, theirs, patches))
    with theirs:
        process.start()
    with ours, open(ours.fileno(), encoding="utf-8", closefd=False) as process.output:
        try:
            yield process
        finally:
            process.kill()
            process.join()
