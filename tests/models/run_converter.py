"""Runs llama.cpp's converter on tiny models. It needs a process of its own, for its `gguf` package.

python tests/models/run_converter.py CHECKOUT '["FOLDER", "--mmproj"]' ...
"""

import json
import sys


def main(checkout, *commands):
    sys.path.insert(0, checkout)
    import convert_hf_to_gguf
    from conversion import base
    from conversion.base import TextModel
    from conversion.gemma import Gemma4Model

    # It knows only published tokenizers, and the tests' is a plain byte-level one.
    TextModel.get_vocab_base_pre = lambda self, tokenizer: "smollm"
    Gemma4Model.set_vocab = TextModel._set_vocab_glm = TextModel._set_vocab_gpt2
    # It then reads config.json itself. Our transformers would rename Qwen4's kinds of layer.
    base.AutoConfig = None
    for command in commands:
        sys.argv[1:] = json.loads(command)
        convert_hf_to_gguf.main()


if __name__ == "__main__":
    main(*sys.argv[1:])
