"""What sampling means, one row at a time and in float64. See `SampleRow` and `SamplerOutput`."""

import numpy as np
import torch
from torch import Tensor

from headrace.engine.backends.sampling import Penalties, SamplerOutput, SampleRow


def resolve_pending(token_ids: Tensor, previous: Tensor | None) -> Tensor:
    """Replace each `pending_token` by the previous step's draw; a failed draw becomes 0."""
    if previous is None:
        return token_ids
    drawn = previous[:, SamplerOutput.TOKEN].to(token_ids.dtype).clamp(min=0)
    return torch.where(token_ids < 0, drawn[(-1 - token_ids).clamp(min=0)], token_ids)


def sample_row(logits: Tensor, row: SampleRow, columns: int, previous: Tensor | None) -> Tensor:
    """Logits [V] to one row [columns] of the table."""
    k = (columns - SamplerOutput.TOP) // 3
    result = torch.zeros(columns, device=logits.device)
    result[SamplerOutput.TOKEN] = result[SamplerOutput.TOP : SamplerOutput.TOP + k] = -1
    shaped = _adjust(logits, row, previous).double()
    if not (logits.max().isfinite() and shaped.max().isfinite()):
        return result
    if row.temperature > 0:
        shaped = _truncate((shaped - shaped.max()) / row.temperature, row)
    token = row.target if row.target >= 0 else _draw(shaped, row)
    result[SamplerOutput.TOKEN] = token
    if row.top_logprobs < 0:
        return result

    raw = logits.double().log_softmax(dim=0)
    reported = shaped.log_softmax(dim=0) if row.processed else raw
    result[SamplerOutput.LOGPROB] = reported[token]
    result[SamplerOutput.RANK] = (reported > reported[token]).sum() + 1
    if row.top_logprobs:
        floor = reported.topk(min(row.top_logprobs, len(reported))).values[-1]
        ids = ((reported >= floor) & reported.isfinite()).nonzero()[:, 0]
        ids = ids[reported[ids].argsort(descending=True, stable=True)][: row.top_logprobs]
        result[SamplerOutput.TOP :].view(3, k)[:, : len(ids)] = torch.stack(
            [ids, reported[ids], raw[ids]]
        )
    return result


def _adjust(logits: Tensor, row: SampleRow, previous: Tensor | None) -> Tensor:
    logits = logits.clone()
    if row.bias is not None:
        ids, values = (torch.from_numpy(part).to(logits.device) for part in row.bias)
        logits[ids] += values
    if row.penalties is not None:
        logits = _penalize(logits, row.penalties, previous)
    if row.mask is not None:
        bits = np.unpackbits(row.mask.view(np.uint8), count=len(logits), bitorder="little")
        logits[torch.from_numpy(bits == 0).to(logits.device)] = -torch.inf
    return logits


def _penalize(logits: Tensor, penalties: Penalties, previous: Tensor | None) -> Tensor:
    history = torch.from_numpy(penalties.history).to(logits.device, torch.long)
    history = resolve_pending(history, previous)
    seen = logits[history]
    logits[history] = torch.where(
        seen > 0, seen / penalties.repetition, seen * penalties.repetition
    )
    counts = history[penalties.output_start :].bincount(minlength=len(logits))
    return logits - (penalties.frequency * counts + penalties.presence * (counts > 0))


def _truncate(scaled: Tensor, row: SampleRow) -> Tensor:
    if 0 < row.top_k < len(scaled):
        scaled = scaled.masked_fill(scaled < scaled.topk(row.top_k).values[-1], -torch.inf)
    if row.top_p < 1:
        ordered = scaled.sort(descending=True).values
        short = int((ordered.softmax(dim=0).cumsum(dim=0) < row.top_p).sum())
        scaled = scaled.masked_fill(scaled < ordered[min(short, len(scaled) - 1)], -torch.inf)
    if row.min_p > 0:
        scaled = scaled.masked_fill(scaled.exp() < row.min_p, -torch.inf)  # the largest is 0
    return scaled


def _draw(shaped: Tensor, row: SampleRow) -> int:
    if row.temperature == 0:
        return int(shaped.argmax())
    cumulative = shaped.exp().cumsum(dim=0)
    return int((cumulative <= row.uniform * cumulative[-1]).sum())
