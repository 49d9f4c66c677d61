"""What GGUF files call the weights that most architectures have. Each may add to these."""

from headrace.engine.checkpoints.gguf.translation import TensorNames

SIGMOID_GATING = 2  # as a file's expert_gating_func

USUAL_NAMES: TensorNames = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "layers.input_layernorm": "attn_norm",
    "layers.post_attention_layernorm": ("post_attention_norm", "ffn_norm"),
    **{f"layers.self_attn.{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "qkv")},
    **{f"layers.self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    "layers.self_attn.o_proj": "attn_output",
    "layers.mlp.gate": "ffn_gate_inp",
    "layers.mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    **{
        f"layers.mlp.{ours}{part}_proj": f"ffn_{part}{theirs}"
        for part in ("gate", "up", "down")
        for ours, theirs in (("", ""), ("experts.{}.", "_exps"), ("shared_experts.", "_shexp"))
    },
}
