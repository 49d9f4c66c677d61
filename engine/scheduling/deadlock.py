"""The last resort when there is work and no step can be planned."""

from headrace.engine.scheduling.preemption import Preemptor
from headrace.engine.scheduling.queues import SequenceQueues
from headrace.engine.scheduling.sequence import Sequence
from headrace.engine.scheduling.starter import SequenceStarter


def break_deadlock(
    queues: SequenceQueues, preemptor: Preemptor, starter: SequenceStarter
) -> Sequence | None:
    """Frees all that it can for the oldest request. Returns its sequence if it still cannot run."""
    tenants = (*queues.tenants.values(), *queues.background.values())
    everyone = [s for tenant in tenants for s in (*tenant.waiting, *tenant.running)]
    oldest = min(everyone, key=lambda s: (s.request.caller.background, s.request.order))
    for other in everyone:
        if other.request is oldest.request:
            continue
        if queues.is_running(other):
            preemptor.preempt(other)
        else:
            queues.blocks.take_back(other)  # a waiting session still has those of its last turn
    if queues.is_running(oldest):
        return None if queues.cache.ensure_free(len(oldest.context.tables)) else oldest
    return None if starter.force_start(oldest) else oldest
