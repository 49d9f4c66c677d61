"""Request fields of other servers that would change the answer, and that this server lacks.

Each has the values that change nothing, with which it is accepted. A field that only tunes one of
these, as `mirostat_tau` does, is left out. So is one that only routes or describes a request.
"""

Neutral = dict[str, tuple[object, ...]]

_EMPTY: tuple[object, ...] = ("", [], {})

_VLLM: Neutral = {
    "early_stopping": (False,),
    "ec_transfer_params": _EMPTY,
    "guided_whitespace_pattern": (),
    "kv_transfer_params": _EMPTY,
    "logits_processors": _EMPTY,
    "logprob_token_ids": _EMPTY,
    "media_io_kwargs": _EMPTY,
    "prompt_embeds": (),
    "repetition_detection": _EMPTY,
    "structural_tag": (),
    "truncation_side": ("left",),
    "vllm_xargs": _EMPTY,
    "watermarking": (False,),
}
_LLAMA_SERVER: Neutral = {
    "adaptive_target": (-1,),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "grammar_lazy": (False,),
    "lora": _EMPTY,
    "min_keep": (0, 1),
    "mirostat": (0,),
    "n_cmpl": (1,),
    "n_indent": (0,),
    "n_probs": (0,),
    "post_sampling_probs": (False,),
    "response_fields": _EMPTY,
    "samplers": _EMPTY,
    "t_max_predict_ms": (0, -1),
    "top_n_sigma": (0, -1),
    "typical_p": (1,),
    "xtc_probability": (0,),
}
_SGLANG: Neutral = {
    "custom_logit_processor": _EMPTY,
    "custom_params": _EMPTY,
    "images_config": _EMPTY,
    "input_ids": _EMPTY,
    "lora_path": _EMPTY,
    "max_dynamic_patch": (),
    "min_dynamic_patch": (),
    "return_hidden_states": (False,),
    "return_routed_experts": (False,),
    "session_params": _EMPTY,
    "stop_regex": _EMPTY,
    "task": _EMPTY,
    "watermark": ({}, {"enabled": False}),
}
_OPENROUTER: Neutral = {
    "image_config": _EMPTY,
    "models": _EMPTY,
    "plugins": _EMPTY,
    "preset": _EMPTY,
    "top_a": (0,),
}
_TRANSFORMERS: Neutral = {"no_repeat_ngram_size": (0,)}

FOREIGN_SAMPLING_FIELDS = _VLLM | _LLAMA_SERVER | _SGLANG | _OPENROUTER | _TRANSFORMERS
