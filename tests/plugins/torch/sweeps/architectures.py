"""Tiny transformers models with random weights, and a batch for each. Nothing is downloaded."""

import torch
import transformers

WIDTH, VOCABULARY = 32, 64
SIZES = {
    name: value
    for value, names in {
        WIDTH: "hidden_size d_model n_embd dim emb_dim embedding_size word_embed_proj_dim projection_dim "
        "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size",
        2
        * WIDTH: "intermediate_size d_ff d_inner ffn_dim ffn_hidden_size hidden_dim encoder_ffn_dim decoder_ffn_dim",
        2: "num_hidden_layers num_layers n_layer n_layers num_decoder_layers encoder_layers decoder_layers "
        "num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads "
        "num_key_value_heads num_experts_per_tok",
        4: "num_experts num_local_experts n_routed_experts",
        16: "head_dim d_kv",
        VOCABULARY: "vocab_size max_position_embeddings n_positions",
        0: "pad_token_id",
        1: "bos_token_id eos_token_id",
    }.items()
    for name in names.split()
}
"""Each configuration takes those of these settings that it has."""

IMAGE = {"image_size": 32, "patch_size": 8}
STAGES = {"hidden_sizes": [16, 32], "depths": [1, 1]}
SWIN = {
    "image_size": 32,
    "patch_size": 4,
    "embed_dim": 16,
    "depths": [2, 1],
    "num_heads": [2, 2],
    "window_size": 4,
}
WAVES = {
    "conv_dim": [16, 16],
    "conv_stride": [4, 2],
    "conv_kernel": [8, 3],
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
    "apply_spec_augment": False,
}
RESNET = {"model_type": "resnet", "embedding_size": 16, **STAGES, "out_features": ["stage2"]}
DETR = {"backbone_config": RESNET, "num_queries": 4}
LATENT = {
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 16,
}
LATENT |= {"head_dim": 8, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}


def plain(names, **settings):
    return dict.fromkeys(names.split(), settings)


FAMILIES = {
    "CausalLM": {
        **plain("gpt2 llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 gpt_neox opt bloom mpt"),
        **plain("olmo2 cohere granite stablelm starcoder2 gpt_bigcode xglm"),
        "gpt2/upcast": {"reorder_and_upcast_attn": True},
        "gptj": {"rotary_dim": 8},
        "falcon": {},
        "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
        # Mixtures of experts. The kernel of grouped_mm refuses rows of 36 half elements.
        **plain("mixtral qwen2_moe qwen3_moe olmoe granitemoe phimoe gpt_oss"),
        "mixtral/unaligned": {"intermediate_size": 36},
        **plain("deepseek_v2 deepseek_v3", **LATENT),
        # State spaces, recurrences and hybrids.
        **plain("mamba falcon_mamba", state_size=8),
        "mamba2": {"num_heads": 4, "n_groups": 1, "state_size": 8, "chunk_size": 8},
        "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
        "bamba": {"attn_layer_indices": [1], **MAMBA},
        "rwkv": {"attention_hidden_size": WIDTH},
        "recurrent_gemma": {"lru_width": WIDTH, "block_types": ["recurrent", "attention"]},
        "lfm2": {"layer_types": ["conv", "full_attention"]},
        "qwen3_next": {
            "layer_types": ["linear_attention", "full_attention"],
            **{f"linear_num_{part}_heads": 2 for part in ("key", "value")},
            **{f"linear_{part}_head_dim": 8 for part in ("key", "value")},
        },
    },
    "MaskedLM": {
        **plain(
            "bert roberta albert distilbert electra deberta deberta-v2 mpnet fnet convbert roformer modernbert"
        ),
        "longformer": {"attention_window": 4},
    },
    "Seq2SeqLM": {
        **plain("t5 mt5 bart pegasus m2m_100"),
        "longt5": {"local_radius": 3},
        "switch_transformers": {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    },
    "ImageClassification": {
        **plain("vit ijepa beit dinov2", **IMAGE),
        **plain("swin swinv2", **SWIN),
        **plain("convnext convnextv2", **STAGES, num_stages=2),
        "resnet": {"embedding_size": 16, **STAGES},
        "regnet": {"embedding_size": 16, "groups_width": 8, **STAGES},
    },
    "SemanticSegmentation": {
        "segformer": {
            **STAGES,
            "num_encoder_blocks": 2,
            "num_attention_heads": [1, 2],
            "decoder_hidden_size": 16,
        },
    },
    "ObjectDetection": {
        "yolos": {"image_size": [32, 32], "patch_size": 8, "num_detection_tokens": 4},
        **plain("detr conditional_detr", **DETR),
        "deformable_detr": {**DETR, "num_feature_levels": 1, "d_model": 64},
    },
    "CTC": plain("wav2vec2 hubert wavlm wav2vec2-conformer", **WAVES),
    "SpeechSeq2Seq": {
        "whisper": {
            "num_mel_bins": 8,
            "max_source_positions": 16,
            "max_target_positions": 32,
            "begin_suppress_tokens": None,
        },
        "speech_to_text": {"input_feat_per_channel": 8, "conv_channels": 16},
    },
}
TASKS = {name: task for task, members in FAMILIES.items() for name in members}


def build(name):
    """Return a model in training mode, without dropout or any other noise, and its keyword batch."""
    task, kind = TASKS[name], name.partition("/")[0]
    defaults = transformers.AutoConfig.for_model(kind).to_dict()
    settings = {key: value for key, value in SIZES.items() if key in defaults}
    noise = [key for key in defaults if "drop" in key or "jitter" in key]
    settings |= {key: 0.0 for key in noise if isinstance(defaults[key], float)}
    settings["decoder_start_token_id"] = 0
    config = transformers.AutoConfig.for_model(kind, **settings | FAMILIES[task][name])
    torch.manual_seed(0)
    return getattr(transformers, f"AutoModelFor{task}").from_config(config).train(), batch_for(task, kind)


def batch_for(task, kind):
    ids, pixels = torch.randint(2, VOCABULARY, (4, 12)), torch.randn(4, 3, 32, 32)
    if task == "ImageClassification":
        return {"pixel_values": pixels, "labels": torch.tensor([0, 1, 1, 1])}
    if task == "SemanticSegmentation":
        return {"pixel_values": pixels, "labels": torch.randint(2, (4, 32, 32))}
    if task == "ObjectDetection":
        boxes = [
            {"class_labels": torch.tensor([i % 2]), "boxes": torch.rand(1, 4) / 2 + 0.2} for i in range(4)
        ]
        return {"pixel_values": pixels, "labels": boxes}
    if task == "CTC":
        return {"input_values": torch.randn(4, 160), "labels": ids[:, :4]}
    if task == "SpeechSeq2Seq":
        features = torch.randn(4, 8, 32)
        return {"input_features": features if kind == "whisper" else features.mT, "labels": ids}
    mask = torch.ones_like(ids)
    mask[0, -3:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids}
