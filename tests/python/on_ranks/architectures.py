"""Small configs of transformers' models, each with a batch."""

import torch
import transformers as hf

ROWS, VOCABULARY = 4, 50
BERT = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2}
TEXT = BERT | {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
BART = {
    "vocab_size": VOCABULARY,
    "d_model": 16,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32,
}


def padded(rows=ROWS, length=12):
    mask = (torch.arange(length) < torch.randint(3, length + 1, (rows, 1))).long()
    return {"input_ids": torch.randint(3, VOCABULARY, (rows, length)) * mask, "attention_mask": mask}


def language():
    batch = padded()
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def translation(rows=ROWS, length=12):
    target = padded(rows, 7)
    return padded(rows, length) | {"labels": target["input_ids"].masked_fill(target["attention_mask"] == 0, -100)}


def with_global_attention(rows=ROWS, length=13):
    batch = translation(rows, length)
    return batch | {"global_attention_mask": (torch.arange(length) < torch.randint(1, 3, (rows, 1))).long()}


def classes(inputs):
    return inputs | {"labels": torch.randint(2, (ROWS,))}


def images():
    return classes({"pixel_values": torch.randn(ROWS, 3, 32, 32)})


def entry(model, batch, **fields):
    return lambda: getattr(hf, model)(getattr(hf, model).config_class(**fields)).eval(), batch


REQUIRED = {
    "gpt2": entry(
        "GPT2LMHeadModel", language, **{key: value for key, value in TEXT.items() if key != "intermediate_size"}
    ),
    "llama": entry("LlamaForCausalLM", language, num_key_value_heads=1, **TEXT),
    "t5": entry(
        "T5ForConditionalGeneration",
        translation,
        vocab_size=VOCABULARY,
        d_model=16,
        d_kv=8,
        d_ff=32,
        num_layers=2,
        num_heads=2,
        decoder_start_token_id=0,
    ),
    "distilbert": entry(
        "DistilBertForMaskedLM", language, vocab_size=VOCABULARY, dim=16, hidden_dim=32, n_layers=4, n_heads=2
    ),
    "mixtral": entry("MixtralForCausalLM", language, num_key_value_heads=1, num_local_experts=4, **TEXT),
    "led": entry(
        "LEDForConditionalGeneration",
        with_global_attention,
        attention_window=4,
        max_encoder_position_embeddings=32,
        max_decoder_position_embeddings=32,
        **BART,
    ),
}

OTHERS = {
    "vit": entry("ViTForImageClassification", images, image_size=32, patch_size=8, **BERT),
    "swin": entry(
        "SwinForImageClassification", images, image_size=32, embed_dim=8, depths=[2, 2], num_heads=[1, 2], window_size=4
    ),
    "convnext": entry("ConvNextForImageClassification", images, num_stages=2, hidden_sizes=[4, 8], depths=[2, 2]),
    "resnet": entry("ResNetForImageClassification", images, embedding_size=4, hidden_sizes=[8, 16], depths=[1, 1]),
    "segformer": entry(
        "SegformerForSemanticSegmentation",
        lambda: images() | {"labels": torch.randint(2, (ROWS, 32, 32))},
        num_encoder_blocks=2,
        depths=[1, 1],
        sr_ratios=[2, 1],
        hidden_sizes=[8, 16],
        patch_sizes=[7, 3],
        strides=[4, 2],
        num_attention_heads=[1, 2],
        mlp_ratios=[2, 2],
        decoder_hidden_size=8,
    ),
    "wav2vec2": entry(
        "Wav2Vec2ForCTC",
        lambda: {"input_values": torch.randn(ROWS, 400), "labels": torch.randint(3, VOCABULARY, (ROWS, 5))},
        conv_dim=[8, 8],
        conv_stride=[4, 4],
        conv_kernel=[8, 8],
        num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=2,
        ctc_loss_reduction="mean",
        **TEXT,
    ),
    "whisper": entry(
        "WhisperForConditionalGeneration",
        lambda: {"input_features": torch.randn(ROWS, 8, 20), "labels": translation()["labels"]},
        num_mel_bins=8,
        max_source_positions=10,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
        decoder_start_token_id=1,
        **BART,
    ),
    "mamba": entry(
        "MambaForCausalLM", language, vocab_size=VOCABULARY, hidden_size=16, state_size=4, num_hidden_layers=2
    ),
    "rwkv": entry(
        "RwkvForCausalLM",
        language,
        vocab_size=VOCABULARY,
        hidden_size=16,
        num_hidden_layers=2,
        rescale_every=0,
        use_cache=False,
    ),
    "bert": entry("BertForSequenceClassification", lambda: classes(padded()), **TEXT),
    "albert": entry("AlbertForMaskedLM", language, embedding_size=8, **TEXT),
    "deberta": entry(
        "DebertaV2ForMaskedLM",
        language,
        relative_attention=True,
        pos_att_type=["p2c", "c2p"],
        position_buckets=8,
        **TEXT,
    ),
    "xlnet": entry(
        "XLNetForSequenceClassification",
        lambda: classes(padded()),
        vocab_size=VOCABULARY,
        d_model=16,
        n_layer=2,
        n_head=2,
        d_inner=32,
    ),
    "bart": entry("BartForConditionalGeneration", translation, **BART),
    "bloom": entry("BloomForCausalLM", language, vocab_size=VOCABULARY, hidden_size=16, n_layer=2, n_head=2),
}
