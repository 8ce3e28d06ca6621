"""Builds any `transformers` class from its default config, with all its sizes made small."""

import transformers

VOCAB = 384  # ByT5's bytes and special tokens
_SIZES = {
    VOCAB: "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size",
    128: "max_position_embeddings n_positions max_seq_len context_length",
    32: """hidden_size d_model n_embd dim emb_dim embed_dim embedding_size word_embed_proj_dim
        pooler_hidden_size projection_dim attention_hidden_size lru_width image_size
        output_hidden_size out_hidden_size encoder_hidden_size cross_attention_hidden_size""",
    48: """intermediate_size d_ff d_inner n_inner dff ffn_dim hidden_dim ffn_hidden_size mlp_dim
        encoder_ffn_dim decoder_ffn_dim intermediate_size_mlp prefix_dense_intermediate_size""",
    16: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        kv_lora_rank q_lora_rank classifier_proj_size num_conv_pos_embeddings""",
    8: """head_dim d_kv d_head kv_channels patch_size sliding_window rotary_dim state_size
        qk_nope_head_dim qk_rope_head_dim v_head_dim mamba_d_state ssm_state_size
        linear_key_head_dim linear_value_head_dim""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads
        decoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts
        linear_num_value_heads num_conv_pos_embedding_groups""",
    2: """num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers depth
        decoder_layers num_key_value_heads num_experts_per_tok moe_k linear_num_key_heads""",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}


def _settings(default, given):
    settings = {}
    for position, (name, value) in enumerate(vars(default).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            inner = _settings(value, given.get(name, {}))
            settings[name] = {"model_type": value.model_type, **inner}
        elif name in given:
            continue
        elif name in _SMALL and type(value) is int:
            settings[name] = _SMALL[name]
        elif name.endswith(("token_id", "token_index")) and type(value) is int and value >= 260:
            settings[name] = 0 if name == "pad_token_id" else 260 + position
    return given | settings


def tiny(name, **given):
    """`given` overrides the sizes. A dict for a sub-config is merged with that one's own."""
    cls = getattr(transformers, name)
    return cls(cls.config_class(**_settings(cls.config_class(), given)))
