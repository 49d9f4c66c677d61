"""One client's speed with and without speculative decoding, in turns, in one process.

    python -m benchmarks.speculation              # edit and prose, with n-gram drafts
    python -m benchmarks.speculation chat         # the small model drafts for the large one

The time is that of whole requests, prompts included. It fails unless the outputs are identical.
"""

import argparse
import statistics
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pydoc_data.topics import topics

from headrace import Engine, SamplingParams

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"


@dataclass(frozen=True)
class Job:
    questions: list[str]
    params: SamplingParams
    uses_draft_model: bool = False


def with_typos(topic: str) -> str:
    """A passage of Python's reference manual, with every fifteenth word misspelt if it is long."""
    words = [word for word in topics[topic].split() if word.strip("*=")][:120]
    for index in range(7, len(words), 15):
        if len(word := words[index]) > 3:
            words[index] = word[0] + word[2] + word[1] + word[3:]
    return " ".join(words)


JOBS = {
    "edit": Job(
        [
            f"{with_typos(topic)}\n\nRepeat the text above word for word, with its spelling fixed."
            for topic in ("objects", "exceptions", "execmodel")
        ],
        SamplingParams(temperature=0, max_tokens=160),
    ),
    "prose": Job(
        [
            "Write a short story about a lighthouse keeper.",
            "Write an essay on why cities grew up beside rivers.",
            "Describe a walk through a market at dawn.",
        ],
        SamplingParams(temperature=1, top_p=1, top_k=0, max_tokens=160, seed=0),
    ),
    "chat": Job(
        [
            "Explain how a hash table works.",
            "What should I think about before adopting a dog?",
            "Why is the sky blue?",
        ],
        SamplingParams(temperature=0, max_tokens=96),
        uses_draft_model=True,
    ),
}


def chat_prompt(engine: Engine, question: str) -> list[int]:
    text = engine.tokenizer.pretrained.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, tokenize=False
    )
    return engine.tokenizer.encode(text, add_special_tokens=False)


def timed(engine: Engine, prompt: list[int], params: SamplingParams) -> tuple[float, list[int]]:
    engine.flush_cache()
    start = time.perf_counter()
    (result,) = engine.generate([prompt], params)
    return time.perf_counter() - start, result.outputs[0].token_ids


def compare(name: str, plain: Engine, drafting: Engine, args: argparse.Namespace) -> None:
    job = JOBS[name]
    params = replace(job.params, max_tokens=args.max_tokens or job.params.max_tokens)
    prompts = [chat_prompt(plain, question) for question in job.questions]
    for engine in plain, drafting:
        timed(engine, prompts[0], replace(params, max_tokens=4))
    before, rounds = drafting.stats(), []
    for index in range(args.rounds):
        seconds, tokens = {plain: 0.0, drafting: 0.0}, 0
        for turn, prompt in enumerate(prompts, index):
            outputs = []
            for engine in (drafting, plain) if turn % 2 else (plain, drafting):
                took, output = timed(engine, prompt, params)
                seconds[engine] += took
                outputs.append(output)
            if outputs[0] != outputs[1]:
                sys.exit(f"{name}: speculation changed the output:\n{outputs[0]}\n{outputs[1]}")
            tokens += len(outputs[0])
            if args.show and index == 0:
                print(f"> {plain.tokenizer.decode(outputs[0])}\n")
        rounds.append((tokens / seconds[plain], tokens / seconds[drafting]))

    after = drafting.stats()
    drafted = after.drafted_tokens - before.drafted_tokens
    accepted = after.accepted_tokens - before.accepted_tokens
    slow, fast = map(statistics.median, zip(*rounds, strict=True))
    ratios = [speculating / alone for alone, speculating in rounds]
    print(
        f"{name} on {plain.options.model}: {slow:.1f} tokens/s plain, {fast:.1f} speculating, "
        f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})\n"
        f"  {tokens} tokens a round, identical; {accepted} of {drafted} drafted tokens accepted "
        f"({accepted / max(drafted, 1):.0%})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("jobs", nargs="*", default=["edit", "prose"], help=", ".join(JOBS))
    parser.add_argument("--model", help=f"default: {LARGE} for chat, else {SMALL}")
    parser.add_argument("--draft-model", default=SMALL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--max-tokens", type=int)
    parser.add_argument("--show", action="store_true", help="print what the model wrote")
    args = parser.parse_args()
    if unknown := set(args.jobs) - set(JOBS):
        parser.error(f"no such job: {', '.join(unknown)}")
    for name in args.jobs:
        uses_draft_model = JOBS[name].uses_draft_model
        model = args.model or (LARGE if uses_draft_model else SMALL)
        drafts = {"draft_model": args.draft_model} if uses_draft_model else {"speculative": "ngram"}
        with ExitStack() as stack:
            plain, drafting = (
                stack.enter_context(Engine(model, kv_cache_tokens=2048, max_model_len=2048, **how))
                for how in ({"speculative": "none"}, drafts)
            )
            compare(name, plain, drafting, args)


if __name__ == "__main__":
    main()
