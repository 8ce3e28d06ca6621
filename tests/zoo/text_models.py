"""The `transformers` architectures that run on text alone. Each is a different model type."""

from functools import partial

from .entry import hugging_face

decoder = partial(hugging_face, "decoder")
encoder = partial(hugging_face, "encoder")
seq2seq = partial(hugging_face, "encoder-decoder")
experts = partial(hugging_face, "mixture of experts")
recurrent = partial(hugging_face, "state space")

_LATENT = {"num_key_value_heads": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_chunk_size": 8}
_LINEAR_THEN_FULL = ["linear_attention", "full_attention"]

ENTRIES = [
    *decoder(
        """GPT2LMHeadModel OpenAIGPTLMHeadModel GPTJForCausalLM GPTNeoXForCausalLM OPTForCausalLM
        GPTBigCodeForCausalLM CodeGenForCausalLM BloomForCausalLM MptForCausalLM XGLMForCausalLM
        CTRLLMHeadModel BioGptForCausalLM LlamaForCausalLM MistralForCausalLM Qwen2ForCausalLM
        Qwen3ForCausalLM GemmaForCausalLM Gemma2ForCausalLM Gemma3ForCausalLM PhiForCausalLM
        Phi3ForCausalLM OlmoForCausalLM Olmo2ForCausalLM StableLmForCausalLM CohereForCausalLM
        Starcoder2ForCausalLM GraniteForCausalLM Glm4ForCausalLM SmolLM3ForCausalLM
        FalconForCausalLM PersimmonForCausalLM DiffLlamaForCausalLM BitNetForCausalLM
        ApertusForCausalLM"""
    ),
    *decoder("GPTNeoForCausalLM", attention_types=[[["global", "local"], 1]]),
    *decoder(
        "ReformerModelWithLMHead",
        is_decoder=True,
        attn_layers=["local", "lsh"],
        attention_head_size=8,
        feed_forward_size=48,
        axial_pos_shape=[4, 4],
        axial_pos_embds_dim=[16, 16],
        max_position_embeddings=16,
        local_attn_chunk_length=4,
        lsh_attn_chunk_length=4,
        num_buckets=2,
        hash_seed=0,
    ),
    *encoder(
        """BertForMaskedLM RobertaForMaskedLM DistilBertForMaskedLM AlbertForMaskedLM
        ElectraForPreTraining DebertaForMaskedLM DebertaV2ForSequenceClassification
        XLMRobertaForTokenClassification MPNetForQuestionAnswering RoFormerForMultipleChoice
        ModernBertForMaskedLM ConvBertForMaskedLM FNetForMaskedLM NystromformerForMaskedLM
        SqueezeBertForMaskedLM MegatronBertForPreTraining XLMWithLMHeadModel IBertForMaskedLM
        LayoutLMForMaskedLM XLNetForSequenceClassification BigBirdForMaskedLM"""
    ),
    *encoder("MobileBertForMaskedLM", embedding_size=16, intra_bottleneck_size=16),
    *encoder("LongformerForMaskedLM", attention_window=4),
    *encoder("FunnelForMaskedLM", block_sizes=[1, 1]),
    *encoder("EsmForMaskedLM", vocab_size=384, pad_token_id=0, position_embedding_type="rotary"),
    *seq2seq(
        """T5ForConditionalGeneration MT5ForConditionalGeneration UMT5ForConditionalGeneration
        LongT5ForConditionalGeneration BartForConditionalGeneration MBartForConditionalGeneration
        MarianMTModel PegasusForConditionalGeneration M2M100ForConditionalGeneration
        BlenderbotForConditionalGeneration T5GemmaForConditionalGeneration"""
    ),
    *seq2seq("LEDForConditionalGeneration", attention_window=4),
    *seq2seq(
        "ProphetNetForConditionalGeneration",
        num_encoder_layers=2,
        num_encoder_attention_heads=4,
        num_decoder_attention_heads=4,
    ),
    *experts(
        """MixtralForCausalLM Qwen2MoeForCausalLM Qwen3MoeForCausalLM OlmoeForCausalLM
        PhimoeForCausalLM GraniteMoeForCausalLM JetMoeForCausalLM GptOssForCausalLM
        Llama4ForCausalLM Ernie4_5_MoeForCausalLM MiniMaxForCausalLM"""
    ),
    *experts("DeepseekV2ForCausalLM DeepseekV3ForCausalLM", **_LATENT, num_experts_per_tok=2),
    *experts("Glm4MoeForCausalLM", **_LATENT),
    *experts(
        "SwitchTransformersForConditionalGeneration",
        num_sparse_encoder_layers=1,
        num_sparse_decoder_layers=1,
    ),
    *experts("NllbMoeForConditionalGeneration", encoder_sparse_step=2, decoder_sparse_step=2),
    *recurrent("MambaForCausalLM FalconMambaForCausalLM RwkvForCausalLM"),
    *recurrent("Mamba2ForCausalLM", num_heads=8, n_groups=1, chunk_size=8),
    *recurrent("JambaForCausalLM", attn_layer_period=2, attn_layer_offset=1),
    *recurrent("BambaForCausalLM", **_MAMBA2, attn_layer_indices=[1]),
    *recurrent("FalconH1ForCausalLM", **_MAMBA2, mamba_d_ssm=64),
    *recurrent(
        "Zamba2ForCausalLM",
        layers_block_type=["mamba", "hybrid"],
        chunk_size=8,
        attention_hidden_size=64,
        kv_channels=8,
    ),
    *recurrent("RecurrentGemmaForCausalLM", num_hidden_layers=3),
    *recurrent("Qwen3NextForCausalLM", layer_types=_LINEAR_THEN_FULL),
    *recurrent("Lfm2ForCausalLM", layer_types=["conv", "full_attention"]),
    *recurrent("xLSTMForCausalLM", hidden_size=128, num_heads=2, chunk_size=8, mode="train"),
]
