"""Fuses each architecture of Transformers that builds from a tiny configuration, and compares it with the unfused one.

Usage: python tests/support/architectures.py [--match PATTERN]. It fails if a result differs, or if under 97% fuse.
"""

import argparse
import collections
import copy
import re
import sys
import warnings

import torch
import transformers
from fusing import findings, loss_and_gradients
from transformers.models.auto import modeling_auto

import torch_fused_losses as tfl

KINDS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "encoder-decoder": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "vision-language": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
CLASSES, MOST_PARAMETERS = 211, 20_000_000
# By a pattern for the names that configurations give a size. The first that matches counts.
SIZES = {
    r"vocab_size|vocab_size_per_layer_input|(src|tgt|decoder)_vocab_size": CLASSES,
    r"(num|n)_(hidden_|decoder_|encoder_)?layers?|(en|de)coder_layers|depth": 2,
    r"hidden_size|d_model|n_embd|dim|emb(ed|edding)?_(dim|size)|word_embed_proj_dim|out_hidden_size": 32,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size)(_mlp)?|d_ff|dff|d_inner|n_inner|hidden_dim": 32,
    r"(num|n)_(attention_|key_value_|kv_)?heads?|(en|de)coder_attention_heads": 2,
    r"head_dim|d_kv|d_head|kv_channels": 16,
    r"rotary_dim": 8,
    r"(num|n)_(local_|routed_)?experts|moe_num_experts": 4,
    r"num_experts_per_tok|moe_topk|moe_k": 2,
    r"n_group|topk_group": 1,
    r"(kv|q)_lora_rank": 16,
}


def shrunk(settings):
    """A configuration's dictionary, with each size that it has made tiny."""
    tiny, layers = {}, settings.get("num_hidden_layers")
    for name, value in settings.items():
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, str(name))), None)
        if isinstance(value, dict):
            value = shrunk(value)
        elif type(value) is int and size is not None:
            value = size
        elif type(value) is int and str(name).endswith(("token_id", "token_index", "pad_index")):
            value = min(value, 2) if re.match("pad|bos|eos|decoder_start", name) else CLASSES - 1
        elif isinstance(value, list) and len(value) == layers:
            value = [value[0], value[-1]]
        elif value is None and name in ("pad_token_id", "decoder_start_token_id"):
            value = 0
        tiny[name] = value
    return tiny


def build(kind, name):
    """The model and a batch. It raises if the architecture does not run like this."""
    model_class = getattr(transformers, KINDS[kind][name])
    config_class = model_class.config_class
    config = config_class.from_dict(shrunk(config_class().to_dict()))
    vars(config).setdefault("decoder_start_token_id", 0)
    config.get_text_config().use_cache = config.use_cache = False
    with torch.device("meta"):
        if sum(each.numel() for each in model_class(config).parameters()) > MOST_PARAMETERS:
            raise ValueError("too large")
    torch.manual_seed(0)
    ids = torch.randint(3, CLASSES - 1, (2, 8))
    return model_class(config).float().train(), {"input_ids": ids, "labels": ids.flip(1)}


def verdict(kind, name):
    """One of "fused", "not fused", "wrong" and "not built", and why."""
    try:
        model, inputs = build(kind, name)
        model(**inputs)  # some choose their attention in their first call
        expected = copy.deepcopy(loss_and_gradients(model, inputs))
        assert all(each.isfinite().all() for each in expected.values()), "not finite"
    except Exception as error:
        return "not built", repr(error)
    try:
        tfl.fuse(model)
    except ValueError as error:
        return "not fused", str(error)
    try:
        with findings() as found:
            ours = loss_and_gradients(model, inputs)
        scale = max(each.abs().max() for name, each in expected.items() if name != "loss" and each.numel())
        torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-5 * scale.item())
    except Exception as error:
        return "wrong", repr(error)
    return ("fused", "") if found and all(found) else ("not fused", str(tfl.explain(model, **inputs)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--match", default="", help="only those whose 'kind name' matches this regular expression")
    pattern, counts = parser.parse_args().match, collections.Counter()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    chosen = [(kind, name) for kind in KINDS for name in KINDS[kind] if re.search(pattern, f"{kind} {name}")]
    for kind, name in chosen:
        result, reason = verdict(kind, name)
        counts[result] += 1
        print(f"{result}: {kind} {name} {' '.join(reason.split())[:300]}", flush=True)
    print(dict(counts))
    if counts["wrong"] or counts["not fused"] > 0.03 * (counts["fused"] + counts["not fused"]):
        sys.exit("A result differs, or too few architectures fuse.")


if __name__ == "__main__":
    main()
