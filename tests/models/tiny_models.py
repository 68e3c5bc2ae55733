"""Makes any causal language model of transformers tiny, by the names of its settings."""

import re

import torch
import transformers

LAYERS = r"num_hidden_layers|n_layers?|num_layers|num_blocks|(num_)?(en|de)coder_layers"
MOST_PARAMETERS = 30_000_000
SIZES = {
    r"(.*_)?vocab_size(_per_layer_input)?": 96,
    r"hidden_size(_global)?|n_embd|d_model|emb_dim|dim|embedding_(size|dim)": 32,
    r"word_embed_proj_dim|adapter_in(_dim|put_size)": 32,
    r"hidden_dim|d_embed|lru_width|n_embed|(in|out)put_embedding_size": 32,
    r"(.*_)?intermediate_size(_mlp)?|(.*_)?ffn_(dim|hidden_size)|n_inner|d_ff|dff|d_inner": 48,
    r"(num|encoder|decoder|num_decoder|num_encoder)_attention_heads|n_heads?|num_heads": 4,
    r"attention_heads|linear_num_(value_)?heads|mamba_(n|num)_heads|n_mamba_heads": 4,
    r"index_n_heads": 4,
    r"num_(global_)?key_value_heads|num_kv_heads|linear_num_key_heads": 2,
    r"(global_|v_|qk_nope_|linear_|linear_key_|linear_value_|index_)?head_dim": 8,
    r"d_head|kv_channels|hidden_size_per_layer_input": 8,
    r"qk_rope_head_dim|rotary_dim": 4,
    r"(q|kv|o)_lora_rank|mamba_dt_rank|time_step_rank|.*state_size|mamba_d_state": 8,
    r"mamba_d_head|mamba_head_dim|(mamba_)?chunk_size": 16,
    r"(n|num|moe_num)_(local_|routed_)?experts|moe_num_primary_experts": 4,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts": 2,
    r"n_groups?|num_expert_group|topk_group|mamba_n_groups": 1,
    r"first_k_dense_replace|num_dense_layers": 1,
    r"sliding_window(_size)?|attention_chunk_size|attention_window_size|index_topk": 8,
    r"num_kv_shared_layers": 0,
    r"max_position_embeddings|n_positions": 64,
}


def small_value(key, value):
    if key.endswith("_token_id") and isinstance(value, int):
        return min(value, 3)
    if re.search("drop|jitter|noise", key) and isinstance(value, float):
        return 0.0
    if key == "is_decoder":
        return True
    sizes = (size for pattern, size in SIZES.items() if re.fullmatch(pattern, key))
    return next(sizes, value) if type(value) is int and value > 0 else value


def shrunk(config, layers, derives, **own):
    """A list with an item for each layer keeps one of each kind, or with `derives` is made anew."""
    settings = {}
    for key, value in config.to_dict().items():
        if isinstance(part := vars(config).get(key), transformers.PreTrainedConfig):
            settings[key] = shrunk(part, layers, derives, **OWN.get(part.model_type, {}))
        elif isinstance(value, list) and len(value) == getattr(config, "num_hidden_layers", None):
            kinds = [x for i, x in enumerate(value) if x not in value[:i]]
            settings[key] = [small_value(key, x) for x in (kinds * layers)[:layers]]
        elif re.fullmatch(LAYERS, key):
            settings[key] = layers
        elif (small := small_value(key, value)) != value:
            settings[key] = small
    if "kv_lora_rank" in settings:
        settings["num_key_value_heads"] = 4
        settings.pop("head_dim", None)
        settings.pop("qk_head_dim", None)
    if derives:
        settings = {key: value for key, value in settings.items() if not isinstance(value, list)}
    return type(config)(**settings | own)


def build(name, layers=4, **settings):
    """The settings replace the configuration's."""
    errors = []
    for derives in (False, True):
        try:
            defaults = transformers.AutoConfig.for_model(name)
            config = shrunk(defaults, layers, derives, **OWN.get(name, {}) | settings)
            with torch.device("meta"):
                count = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
            if count > MOST_PARAMETERS:
                raise ValueError(f"it still has {count} parameters")
            torch.manual_seed(0)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
            return model.train()
        except Exception as error:
            errors.append(error)
    raise errors[0]


HEADS = {"head_dim": 8, "num_key_value_heads": 2}
HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
CONVOLVING = {"layer_types": ["conv", "full_attention"] * 2}
ZAMBA = {"attention_hidden_size": 64, "attention_head_dim": 16, "num_key_value_heads": 4}
OWN = {
    "bailing_hybrid": {"linear_num_heads": 4},
    "bamba": {"attn_layer_indices": [1, 3]},
    "blt": {"encoder_hash_byte_group_vocab": 50, "patch_in_forward": False, "use_cache": False},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [1, 1, 2],
            }
        }
    },
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 32, "moe_top_k": 2},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {
        "n_input_layers": 2,
        "n_recurrent_layers": 2,
        "n_output_layers": 0,
        "use_cache": False,
    },
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 12},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 16,
    },
    "granitemoehybrid": HYBRID,
    "hunyuan_v1_dense": HEADS,
    "hunyuan_v1_moe": HEADS,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1},
    "lfm2": CONVOLVING,
    "lfm2_moe": CONVOLVING,
    "longcat_flash": {"head_dim": 4, "zero_expert_num": 2},
    "mamba2": {"head_dim": 16},
    "ministral": HEADS,
    "nemotron": HEADS,
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 8,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "reformer": {
        "attn_layers": ["local"] * 4,
        "axial_pos_shape": [4, 6],
        "axial_pos_embds_dim": [16, 16],
        "local_attn_chunk_length": 8,
    },
    "xlstm": {
        "vocab_size": 256,
        "hidden_size": 128,
        "embedding_dim": 128,
        "chunk_size": 8,
        "use_cache": False,
    },
    "xmod": {"default_language": "en_XX"},
    "zamba": ZAMBA,
    "zamba2": ZAMBA,
    "zaya": {"num_experts_per_tok": 1},
}
"""What some models need beyond that, or need to show all their kinds of layer."""
