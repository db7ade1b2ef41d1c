"""A tiny model of any family in transformers, made by shrinking its default config."""

import inspect

import torch
from tiny import PAD, STOP
from transformers import CONFIG_MAPPING, AutoConfig
from transformers.models.auto import modeling_auto

MOST_WEIGHTS = 5_000_000
VOCABULARY = 32  # the tokenizer uses the first half, and the last ids stand for images and sounds
WINDOW = 20

# No size exceeds these. A size that the family leaves to be derived stays so.
_LIMITS = {
    1: """n_group topk_group first_k_dense_replace n_groups mamba_n_groups depth num_blocks num_res_blocks
        decoder_num_layers""",
    2: """num_key_value_heads num_kv_heads num_experts_per_tok moe_topk moe_k top_k_experts encoder_layers
        decoder_layers num_layers num_decoder_layers num_encoder_layers n_layer n_layers num_hidden_layers
        linear_num_key_heads swa_num_key_value_heads num_query_groups index_n_heads indexer_n_heads index_num_heads
        zero_expert_num num_filters""",
    4: """num_attention_heads num_heads n_head n_heads attention_heads encoder_attention_heads decoder_attention_heads
        num_encoder_attention_heads num_decoder_attention_heads swa_num_attention_heads linear_num_value_heads
        linear_num_heads num_experts num_local_experts n_routed_experts moe_num_experts rotary_dim hc_sinkhorn_iters
        expert_capacity""",
    8: """head_dim d_kv d_head dim_head kv_channels attention_head_size qk_rope_head_dim qk_nope_head_dim v_head_dim
        swa_head_dim global_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim state_size
        ssm_state_size mamba_d_state mamba_chunk_size chunk_size mamba_num_heads mamba_n_heads mamba_head_dim
        mamba_d_head hc_lowrank hidden_size_per_layer_input laurel_rank adapter_rank time_step_rank mamba_dt_rank""",
    16: "kv_lora_rank q_lora_rank o_lora_rank qk_head_dim index_head_dim indexer_head_dim",
    WINDOW: "sliding_window sliding_window_size window_size attention_chunk_size attention_window_size floor_scale",
    32: """hidden_size d_model n_embd embed_dim emb_dim embedding_size embedding_dim input_embedding_size lru_width
        output_embedding_size word_embed_proj_dim out_hidden_size output_dim projection_dim hidden_dim
        intermediate_size moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size d_ff dff
        dim_ff d_inner ffn_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size expert_ffn_hidden_size mlp_dim
        intermediate_size_mlp dense_intermediate_size mlp_only_intermediate_size first_dense_intermediate_size
        shared_experts_intermediate_size moe_shared_expert_intermediate_size feed_forward_size ple_embed_dim
        cross_attention_hidden_size encoder_hidden_size router_hidden_size ngram_vocab_size_base
        alignment_intermediate_size vision_output_dim projector_input_dim projector_output_dim adapter_in_dim
        adapter_out_dim adapter_input_size downsample_hidden_size codebook_dim codebook_size base_channels
        latent_channels decoder_hidden_size decoder_intermediate_size hidden_size_global ext_pw_out_channel
        encoder_hash_byte_group_vocab depthwise_separable_out_channel nemo_conv_channels audio_hidden_size
        pronunciation_embed_dim pronunciation_vocab_size shape_embed_dim shape_vocab_size""",
    64: "max_position_embeddings n_positions n_ctx max_seq_len",
}
LIMITS = {name: limit for limit, names in _LIMITS.items() for name in names.split()}
_CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
_SPECIAL = {"pad_token_id": PAD, "eos_token_id": STOP, "bos_token_id": STOP, "decoder_start_token_id": STOP}

_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
_ZAMBA = {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]}
_BERT = {"model_type": "bert", "vocab_size": VOCABULARY, "hidden_size": 24, "num_hidden_layers": 1}
_INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 8, "budget": 64, "compress_ratio": 2}

# Settings that depend on others, or that a real checkpoint has and the default config lacks.
OWN = {
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _MROPE}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"ffn_hidden_size": 32}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 16},
    "emu3": {"vocabulary_map": {"<image>": VOCABULARY - 1}},
    "encoder-decoder": {"encoder": _BERT, "decoder": _BERT | {"is_decoder": True, "add_cross_attention": True}},
    "falcon_h1": {"mamba_d_ssm": 64},
    "flint": {"mlp_only_layers": [0]},
    "gemma3n_text": {"num_kv_shared_layers": 0, "intermediate_size": 32},
    "gemma4_assistant": {"text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}},
    "glm4v_text": {"rope_parameters": _MROPE},
    "glm4v_moe_text": {"rope_parameters": _MROPE, "head_dim": 16},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": _HYBRID,
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"head_dim": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 8},
    "ministral": {"head_dim": 8},
    "nemotron": {"num_key_value_heads": 2},
    "nllb-moe": {"router_aux_loss_coef": 0.0},
    "qwen2_vl_text": {"rope_parameters": _MROPE},
    "qwen2_5_vl_text": {"rope_parameters": _MROPE},
    "qwen4_exp_text": {f"indexer_{name}": size for name, size in _INDEXER.items()},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"is_decoder": True, "axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "switch_transformers": {"router_aux_loss_coef": 0.0},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA,
}


def model_class(family):
    """The class that a checkpoint of the family names."""
    seq2seq = modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    for mapping in (seq2seq, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING):
        if CONFIG_MAPPING[family] in mapping:
            return mapping[CONFIG_MAPPING[family]]
    return modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING[CONFIG_MAPPING[family]]


def shrunk(default):
    """The arguments that make a tiny config of this one's kind."""
    given = inspect.signature(type(default)).parameters
    settings, values = {}, vars(default)
    for name, value in values.items():
        if name in default.sub_configs and value is not None:
            settings[name] = shrunk(value) | ({"model_type": value.model_type} if value.model_type else {})
        elif name in LIMITS and type(value) is int and name in given:
            settings[name] = min(value, LIMITS[name])
        elif "vocab_size" in name and type(value) is int:
            settings[name] = VOCABULARY
        elif name in ("initializer_range", "init_std"):
            settings[name] = 0.2  # large enough for a wrong mask or position to show
        elif name.endswith(("_token_id", "_token_index")) and name in given:
            settings[name] = _SPECIAL.get(name, VOCABULARY - 1)
        elif name in ("layer_types", "mlp_layer_types") and value and "num_hidden_layers" in given:
            settings[name] = [value[0], next((kind for kind in value if kind != value[0]), value[0])]
    if "is_decoder" in given and not default.is_encoder_decoder and default.model_type in _CAUSAL:
        settings["is_decoder"] = True  # BERT's kin
    if default.is_encoder_decoder and not default.model_type.startswith("t5gemma"):  # which starts with its bos token
        settings["decoder_start_token_id"] = STOP
    if "num_key_value_heads" in settings and values["num_key_value_heads"] == values.get("num_attention_heads"):
        settings["num_key_value_heads"] = settings["num_attention_heads"]
    return settings | OWN.get(default.model_type, {})


def tiny_family(family):
    config = AutoConfig.for_model(family, **shrunk(AutoConfig.for_model(family)))
    with torch.device("meta"):
        size = model_class(family)(config).num_parameters()
    assert size <= MOST_WEIGHTS, f"{family} would have {size:,} weights. Add its sizes to LIMITS or OWN."
    torch.manual_seed(0)
    return model_class(family)(config).eval()
