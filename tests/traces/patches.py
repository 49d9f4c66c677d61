"""Changes that a server's process makes to itself before it starts."""

from headrace.engine.cache.manager import KVCacheManager
from headrace.engine.decoding import speculation
from headrace.engine.tiers.restorer import Restorer
from tests.drafters.checks import FreeDrafts


def make_shortcuts_pay():
    """A tiny model computes so quickly that the engine would seldom choose to restore or draft."""
    Restorer._time_saved = lambda self, plan: 1.0
    speculation.StepTimes = lambda cost, drafter: FreeDrafts()


def ignore_adapters_in_block_hashes():
    """A planted fault: a request hits blocks that another adapter computed."""
    new_context = KVCacheManager.new_context
    KVCacheManager.new_context = lambda *arguments, **named: new_context(
        *arguments, **named | {"adapter": b""}
    )


def leak_blocks():
    """A planted fault: the first sequence that ends never gives its blocks back."""
    finish = KVCacheManager.finish

    def finish_all_but_one(self, context):
        if context.owner or not context.has_blocks:
            finish(self, context)
        else:
            KVCacheManager.finish = finish

    KVCacheManager.finish = finish_all_but_one
