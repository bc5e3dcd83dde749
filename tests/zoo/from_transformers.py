"""Models of text, images and speech, each built from its configuration."""

import torch

from tests.cases.loops import padded_tokens
from tests.zoo import models

LAYER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
ENCODER = LAYER | {"intermediate_size": 24}
WORDS = {"vocab_size": 100, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = ENCODER | WORDS | {"num_key_value_heads": 1, "head_dim": 8}
BOTH_HALVES = {"d_model": 16} | {
    f"{half}_{name}": size
    for half in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 24))
}
PATCHES = {"image_size": 16, "patch_size": 8}


def add(name, head, batch, **options):
    def make():
        import transformers

        config = transformers.AutoConfig.for_model(name, **options)
        return getattr(transformers, f"AutoModel{head}").from_config(config)

    models.add("transformers", name, make, batch)


def answers(n):
    return {"decoder_input_ids": torch.randint(3, 100, (2, 9 + n % 7))}


def translations(n):
    return padded_tokens(n) | answers(n)


def captioned_crops(n):
    return padded_tokens(n) | {"pixel_values": models.crops(n)}


def waves(n):
    return torch.randn(2, 16 * n)


def transcripts(n):
    return {"input_features": torch.randn(2, 8, 32)} | answers(n)


for name, options in {
    "bert": {},
    "roberta": {},
    "distilbert": {"hidden_dim": 24},
    "albert": {"embedding_size": 8},
    "electra": {"embedding_size": 8},
    "deberta-v2": {"relative_attention": True, "position_buckets": 8, "pos_att_type": ["c2p"]},
    "modernbert": {"cls_token_id": 1, "sep_token_id": 2},
    "mpnet": {},
    "longformer": {"attention_window": 8},
}.items():
    add(name, "ForMaskedLM", padded_tokens, **ENCODER | WORDS | options)

for name, options in {
    "gpt2": LAYER | WORDS,
    "gpt_neox": ENCODER | WORDS,
    "opt": LAYER | WORDS | {"ffn_dim": 24, "word_embed_proj_dim": 16},
    "bloom": LAYER | WORDS,
    "falcon": LAYER | WORDS,
    "llama": DECODER,
    "mistral": DECODER | {"sliding_window": 8},
    "qwen3": DECODER,
    "gemma2": DECODER | {"sliding_window": 8},
    "phi3": DECODER,
    "mixtral": DECODER | {"num_local_experts": 4},
    "mamba": WORDS | {"hidden_size": 8, "num_hidden_layers": 1, "state_size": 2},
}.items():
    add(name, "ForCausalLM", padded_tokens, **options)

add("t5", "ForSeq2SeqLM", translations, **WORDS, d_model=16, d_kv=8, d_ff=24, num_layers=1)
add("bart", "ForSeq2SeqLM", translations, **WORDS, **BOTH_HALVES)

add("vit", "ForImageClassification", models.crops, **ENCODER, **PATCHES)
add("dinov2", "", models.images, **LAYER, **PATCHES)
add("swin", "", models.images, embed_dim=8, depths=[2], num_heads=[2], window_size=4)
add(
    "segformer",
    "ForSemanticSegmentation",
    models.images,
    num_encoder_blocks=2,
    depths=[1, 1],
    sr_ratios=[2, 1],
    hidden_sizes=[8, 8],
    decoder_hidden_size=8,
)
add("clip", "", captioned_crops, text_config=ENCODER | WORDS, vision_config=ENCODER | PATCHES)

add(
    "wav2vec2",
    "ForCTC",
    waves,
    **ENCODER,
    conv_dim=[8, 8],
    conv_stride=[5, 2],
    conv_kernel=[10, 3],
    num_conv_pos_embeddings=4,
    num_conv_pos_embedding_groups=2,
)
add(
    "whisper",
    "ForSpeechSeq2Seq",
    transcripts,
    **WORDS,
    **BOTH_HALVES,
    num_mel_bins=8,
    max_source_positions=16,
)
