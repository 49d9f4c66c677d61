"""Sizes models from their config.json files, without any weights.

python -m benchmarks.sizes CONFIG.json ...
"""

import argparse
from pathlib import Path

from headrace.engine.checkpoints.hub import read_json
from headrace.engine.checkpoints.overrides import settle_config
from headrace.engine.checkpoints.quantization.formats import read_format, take_quantization
from headrace.engine.errors import StartupError
from headrace.engine.models.config import UnsupportedError
from headrace.engine.models.footprint import Footprint
from headrace.engine.models.registry import plan_model

_ITEMSIZE = 2  # bfloat16


def describe(path: Path) -> str:
    config = settle_config(read_json(path), {})
    stated = take_quantization(config)
    try:
        size = Footprint.of(plan_model(config).plan, _ITEMSIZE)
    except UnsupportedError as reason:
        return f"transformers' modules, because {reason}; their cache is measured as they load"
    facts = [
        "tuned",
        f"{size.parameters / 1e9:.1f}B parameters, {size.active_parameters / 1e9:.1f}B active",
        f"{_ITEMSIZE * size.parameters / 2**30:.1f} GiB in bfloat16",
        f"cache of {size.token_bytes / 2**10:.1f} KiB a token",
    ]
    for name, fixed in (("windows", size.window_bytes), ("states", size.state_bytes)):
        facts += [f"{name} of {fixed / 2**20:.0f} MiB a sequence"] if fixed else []
    if stated:
        facts.append(_stored_as(stated))
    return "; ".join(facts)


def _stored_as(stated: dict[str, object]) -> str:
    try:
        method = "mxfp4" if stated.get("quant_method") == "mxfp4" else read_format(stated).name
    except StartupError as refusal:
        return f"refused: {refusal}"
    return f"stays packed in {method}, at the size of its files"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="+", type=Path)
    for path in parser.parse_args().configs:
        print(f"{path}: {describe(path)}")


if __name__ == "__main__":
    main()
