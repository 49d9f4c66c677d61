"""Ledger engines with tiers, on which computing is dear, so that blocks are worth bringing back."""

import threading

from headrace.engine.inputs import Caller
from headrace.engine.params import SamplingParams
from tests.engine.ledger import FixedCost, finish, ledger_engine
from tests.models.checks import random_ids

SECRET = "both workers know this"
PARAMS = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=2, prompt_logprobs=0)
PROMPT = [token % 250 + 3 for token in random_ids(41)]  # 10 blocks of 4, and a token
ANYONE = Caller()


def tiered(folder, late=False, info=None, **options):
    usual = {"block_size": 4, "kv_cache_tokens": 64, "max_model_len": 512}
    return ledger_engine(folder, late, info, cost=FixedCost(1e-4, 2e-3), **usual | options)


async def ask(engine, prompt=PROMPT, caller=ANYONE, params=PARAMS):
    result = await finish(engine.submit([prompt], params, caller))
    await engine.idle()
    return result


async def push_out(engine):
    """Fill a cache of 64 tokens with something else."""
    await ask(engine, [9] * 60, Caller("someone else"))


def answer(result):
    return result.outputs, result.prompt.logprobs


def tier(engine, name):
    return next(stats for stats in engine.stats().tiers if stats.name == name)


def block_files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


class Gate:
    """Holds back a method's calls, from the one after `free` on, until it is opened."""

    def __init__(self, owner, name, free=0):
        self.reached, self._open = threading.Event(), threading.Event()
        self.open, method, calls = self._open.set, getattr(owner, name), iter(range(1 << 30))

        def held(*arguments):
            if next(calls) >= free:
                self.reached.set()
                assert self._open.wait(30)
            return method(*arguments)

        setattr(owner, name, held)
