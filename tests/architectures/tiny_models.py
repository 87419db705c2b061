"""A tiny model and a batch for each entry of transformers' auto mappings."""

import dataclasses
import inspect
import re

import torch
import transformers as hf
from transformers.models.auto import modeling_auto

FAMILIES = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "image": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
}
NAMES = [f"{family}/{kind}" for family, kinds in FAMILIES.items() for kind in kinds]
ROWS, VOCABULARY, WIDTH, IMAGE, MOST_PARAMETERS = 4, 96, 32, 64, 6_000_000
LENGTHS, TARGET_LENGTHS = [12, 9, 5, 7], [3, 6, 8, 7]
LENGTH = max(LENGTHS)
LAYERS = r"(num|n)_(hidden_)?layers?|.*(en|de)coder_layers|num_blocks|depth|conf_num_hidden_layers"

# The first pattern that matches a field's name gives the most that its number, or each of its numbers, may be.
LIMITS = {
    LAYERS: 2,
    r"depths|stage_num_blocks|stage_numb_of_layers|num_block_repeats|block_sizes|num_layers_per_stack": 2,
    r"num_self_attends_per_block|.*_sparse_step": 2,
    r"first_k_dense_replace|num_dense_layers|n_group|n_groups|topk_group|mamba_n_groups": 1,
    r".*vocab_size.*|encoder_hash_byte_group_vocab": VOCABULARY,
    r"qk_(rope|nope)_head_dim|rotary_dim|.*_rank|.*state_size|mamba_d_state": 8,
    r".*head_(dim|size)|d_kv|d_head|dim_head|kv_channels": WIDTH // 2,
    r".*_heads?|num_query_groups": 2,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size).*|d_ff|dff|dim_ff|d_inner|mlp_dim|feed_forward_size": 48,
    r".*((hidden|embed|emb|embedding)_(size|dim)|output_dim|projection_dim).*": WIDTH,
    r"d_model|n_embd|dim|d_latents|lru_width|word_embed_proj_dim|projector_input_dim|pooler_output_size": WIDTH,
    r"num_experts_per_tok|moe_k|moe_topk|top_k_experts": 2,
    r".*_experts|zero_expert_num|num_latents|prompt_length": 4,
    r"sliding_window|(attention_)?window(_size)?|local_attention|local_radius|.*chunk_(size|length)": 4,
    r"max_(.*position_embeddings|seq_len|source_positions|target_positions)|n_positions|n_ctx": 64,
    r"stage_.*_channels|stem_out_channels": WIDTH,
    r"num_filters": 1,
    r"image_size": IMAGE,
}

# These are for fields that the default config leaves empty.
FILLINGS = {
    "pad_token_id": 0,
    "vocab_size": VOCABULARY,
    "head_dim": WIDTH // 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
}

# The rules do not find these. A dict under the name of a sub-config is for that one.
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16}
SPARSE_BLOCKS = {"block_size": 1, "num_random_blocks": 1, "max_position_embeddings": 4096}
EXCEPTIONS = {
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "masked/big_bird": SPARSE_BLOCKS,
    "seq2seq/bigbird_pegasus": SPARSE_BLOCKS,
    "bit": {"num_groups": 2},
    "codegen": {"n_head": 4},
    "cvt": {"depth": [1, 2, 3]},
    "dbrx": {
        "attn_config": {"clip_qkv": 8.0, "rope_theta": 10000.0},
        "ffn_config": {"hidden_size": WIDTH, "ffn_hidden_size": WIDTH, "moe_top_k": 2},
    },
    "donut-swin": {"window_size": 2},
    "efficientnet": {"width_coefficient": 0.1, "depth_coefficient": 0.5, "hidden_dim": 128},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64},
    "gemma3n_text": {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    | {"num_kv_shared_layers": 2, "intermediate_size": 48, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": MAMBA | {"layer_types": ["mamba", "attention"]},
    "hgnet_v2": {"stem_channels": [3, 16, WIDTH]},
    "hrm_text": {"num_layers_per_stack": None},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 8, "num_hidden_layers": 4},
    "mamba2": {"num_heads": 4},
    "masked/perceiver": {"max_position_embeddings": LENGTH},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_shape": [3, 4], "axial_pos_embds_dim": [16, 16], "hash_seed": 0, "num_buckets": 4},
    "rwkv": {"rescale_every": 0, "use_cache": False},
    "swin": {"window_size": 2},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "use_cache": False},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 5, "attn_layer_period": 2, "attn_layer_offset": 1}
    | {"attention_hidden_size": 2 * WIDTH, "initializer_range": 0.1},
}

# Inputs that a model needs beside those of its family, or in their place.
INPUTS = {
    "causal/git": lambda: {"pixel_values": torch.randn(ROWS, 3, IMAGE, IMAGE)},
    "seq2seq/fsmt": lambda: {"decoder_input_ids": padded(TARGET_LENGTHS, 1)[0]},
    "image/siglip2": lambda: {
        "pixel_values": torch.randn(ROWS, LENGTH, 3 * 16 * 16),
        "pixel_attention_mask": padded([12, 9, 4, 6], 0)[1],
        "spatial_shapes": torch.tensor([[3, 4], [3, 3], [2, 2], [2, 3]]),
    },
}

# These have no backward pass after eval().
IN_TRAINING_MODE = {"causal/reformer", "masked/reformer"}


def limited(field, value):
    if isinstance(value, list | tuple):
        return type(value)(limited(field, each) for each in value)
    if field == "use_mamba_kernels":
        return False
    if type(value) is float and "dropout" in field:
        return 0.0
    if type(value) is not int:
        return value
    if re.search(r"token_(id|index)$", field) and value >= VOCABULARY:
        return next((i for i, role in enumerate(("pad", "bos", "eos")) if role in field), VOCABULARY - 1)
    return min(value, next((most for pattern, most in LIMITS.items() if re.fullmatch(pattern, field)), value))


def one_layer_of_each_kind(values):
    """Shortens the lists that have an entry for each layer, such as `layer_types`."""
    counts = [field for field, value in values.items() if re.fullmatch(LAYERS, field) and type(value) is int]
    if not counts or values[counts[0]] <= 4:
        return {}
    lists = {f: v for f, v in values.items() if isinstance(v, list | tuple) and len(v) == values[counts[0]]}
    if not lists:
        return {}
    kinds = list(dict.fromkeys(zip(*lists.values(), strict=True)))[:4]
    kinds *= 2 if len(kinds) == 1 else 1
    shortened = {field: limited(field, [kind[i] for kind in kinds]) for i, field in enumerate(lists)}
    return shortened | {counts[0]: len(kinds)}


def shrunk(default, exceptions):
    """Passes only what changes, so that the config derives its other fields anew."""
    values = {field.name: getattr(default, field.name, None) for field in dataclasses.fields(default)}
    changes = {f: limited(f, v) for f, v in values.items() if limited(f, v) != v}
    changes |= one_layer_of_each_kind(values) | exceptions
    for field, value in values.items():
        if isinstance(value, hf.PreTrainedConfig):
            changes[field] = shrunk(value, exceptions.get(field, {}))
        elif value is None and field in FILLINGS:
            changes.setdefault(field, FILLINGS[field])
    if default.is_encoder_decoder and getattr(default, "decoder_start_token_id", None) is None:
        changes["decoder_start_token_id"] = 0
    return type(default)(**changes)


def model_class(name):
    family, kind = name.split("/")
    classes = FAMILIES[family][kind]
    return getattr(hf, classes if isinstance(classes, str) else classes[0])


def tiny_config(name):
    family, kind = name.split("/")
    exceptions = EXCEPTIONS.get(kind, {}) | EXCEPTIONS.get(name, {})
    config_class = model_class(name).config_class
    if family == "causal" and getattr(config_class, "is_decoder", None) is False:
        exceptions = {"is_decoder": True} | exceptions
    return shrunk(config_class(), exceptions)


def padded(lengths, pad):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    ids = torch.randint(8, VOCABULARY - 8, mask.shape)
    return ids.masked_fill(mask == 0, pad), mask, ids.masked_fill(mask == 0, -100)


def family_batch(family, net):
    """The two microbatches have different numbers of labels."""
    if family == "image" and net.main_input_name != "input_ids":
        config = getattr(net.config, "vision_config", net.config)
        size = getattr(config, "image_size", None) or IMAGE
        size = (size, size) if isinstance(size, int) else size
        return {net.main_input_name: torch.randn(ROWS, 3, *size), "labels": torch.tensor([0, 1, 1, 1])}
    pad = getattr(net.config.get_text_config(), "pad_token_id", None) or 0
    ids, mask, labels = padded(LENGTHS, pad)
    if family == "image":
        labels = torch.tensor([0, 1, 1, 1])
    elif family == "masked":
        labels[:, 1::2] = -100
    elif family == "seq2seq" and "decoder_input_ids" in inspect.signature(net.forward).parameters:
        labels = padded(TARGET_LENGTHS, pad)[2]
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def batch_for(name, net):
    torch.manual_seed(11)
    batch = family_batch(name.split("/")[0], net) | INPUTS.get(name, dict)()
    return {key: value.to(net.dtype) if value.is_floating_point() else value for key, value in batch.items()}


def fresh_model(name, dtype):
    return model_class(name)._from_config(tiny_config(name), dtype=dtype).train(name in IN_TRAINING_MODE)


def on_meta(name, dtype):
    with torch.device("meta"):
        return fresh_model(name, dtype)


@torch.no_grad()
def tiny_model(name, dtype):
    """Its weights are shaken, since the zeros and ones of a fresh model hide gradients and weights that are lost."""
    torch.manual_seed(7)
    net = fresh_model(name, dtype)
    for parameter in net.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.05)
    # Without real statistics, the gradients of a deep network vanish below any tolerance.
    if norms := [module for module in net.modules() if isinstance(module, torch.nn.BatchNorm2d)]:
        for norm in norms:
            norm.momentum = 1.0
            norm.weight.uniform_(0.5, 1.5)
        net.train()(**batch_for(name, net))
        net.eval()
    return net


def loss(net, batch):
    return net(**batch).loss


class UnfitError(Exception):
    """Plain PyTorch cannot train the tiny model."""


def trained_once(name):
    """The model with its gradients, its batch and its loss, in float64 if it runs in that."""
    try:
        size = on_meta(name, torch.float32).num_parameters()
    except Exception as error:
        raise UnfitError(repr(error)) from error
    if size > MOST_PARAMETERS:
        raise UnfitError(f"it keeps {size} parameters")
    for dtype in (torch.float64, torch.float32):
        try:
            net = tiny_model(name, dtype)
            batch = batch_for(name, net)
            dtypes = [p.dtype for p in net.parameters()]
            value = loss(net, batch)
            value.backward()
            gradients = [p.grad for p in net.parameters() if p.grad is not None]
            assert dtypes == [p.dtype for p in net.parameters()], "it casts its own parameters"
            assert all(each.isfinite().all() for each in (value, *gradients)), "the loss or a gradient is not finite"
        except Exception as error:
            failure = error
            continue
        return net, batch, value.item()
    raise UnfitError(repr(failure)) from failure
