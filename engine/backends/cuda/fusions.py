"""Which neighbours in a recording share a launch. The joined calls are `CudaOperations`' own."""

from headrace.engine.backends.cuda.host_experts import HostExperts
from headrace.engine.backends.recording import Call, Fusion, IsSpent


def _add_and_norm(first: Call, second: Call, is_spent: IsSpent) -> Call | None:
    if (first.operation, second.operation) != ("add", "norm"):
        return None
    (residual, branch), (x, norm) = first.arguments, second.arguments
    if x is not first.result or norm.groups > 1:
        return None
    arguments = (residual, branch, None, norm, is_spent(residual))
    return Call("add_and_norm", arguments, (first.result, second.result))


def _norm_the_branch(first: Call, second: Call, is_spent: IsSpent) -> Call | None:
    if (first.operation, second.operation) != ("norm", "add_and_norm"):
        return None
    (x, norm), (residual, branch, branch_norm, *rest) = first.arguments, second.arguments
    if branch is not first.result or branch is residual or not is_spent(branch):
        return None
    if branch_norm or norm.groups > 1:
        return None
    return second._replace(arguments=(residual, x, norm, *rest))


def _store_and_attend(first: Call, second: Call, is_spent: IsSpent) -> Call | None:
    if (first.operation, second.operation) != ("store", "attend"):
        return None
    if first.arguments[2:] != second.arguments[1:]:  # other heads, or another layer's keys
        return None
    return Call("store_and_attend", (second.arguments[0], *first.arguments), second.results)


def _activate_and_multiply(first: Call, second: Call, is_spent: IsSpent) -> Call | None:
    if (first.operation, second.operation) != ("activate", "multiply"):
        return None
    others = [each for each in second.arguments if each is not first.result]
    if len(others) != 1 or not is_spent(first.result):
        return None
    return Call("activate_and_multiply", (*first.arguments, *others), second.results)


def _route_and_mix(first: Call, second: Call, is_spent: IsSpent) -> Call | None:
    if (first.operation, second.operation) != ("route", "mix_experts"):
        return None
    x, routes, experts = second.arguments
    if routes is not first.result or x is routes or isinstance(experts, HostExperts):
        return None
    return Call("route_and_mix", (*first.arguments, x, experts), (routes, second.result))


FUSIONS: tuple[Fusion, ...] = (
    _add_and_norm,
    _norm_the_branch,
    _store_and_attend,
    _activate_and_multiply,
    _route_and_mix,
)
