"""Settings for tiny models of real architectures that are more than plain attention."""

LONGROPE = {
    "original_max_position_embeddings": 12,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 100.0,
        "original_max_position_embeddings": 12,
        "short_factor": [1.0] * 4,
        "long_factor": [4.0] * 4,
    },
}
_DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_EXPERTS |= {"shared_expert_intermediate_size": 16}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 8}
_NEMOTRON = {"layers_block_type": ["mamba", "attention", "mlp", "moe"], "num_hidden_layers": 4}
_NEMOTRON |= {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 4, "n_groups": 2}
_NEMOTRON |= {"chunk_size": 8, "n_routed_experts": 4, "moe_intermediate_size": 16}
_GRANITE = {"layer_types": ["mamba", "attention"], "num_local_experts": 4}
ON_TREE = {
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": _DELTA | _EXPERTS,
    "qwen3_next": _DELTA | _EXPERTS,
    "granitemoehybrid": _MAMBA | _GRANITE | {"shared_intermediate_size": 16},
    "nemotron_h": _NEMOTRON | {"moe_shared_expert_intermediate_size": 16},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 64, "lm_head_multiplier": 0.5},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "gemma2": {"sliding_window": 4, "attn_logit_softcapping": 0.5},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4},
}
FLAT = {"phi3": LONGROPE, "mamba": {"state_size": 4}}
