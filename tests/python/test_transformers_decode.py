"""The short decode step of DeepSeek-V3-style layers stands in for transformers' forward, whatever is done round it."""

import pickle

import pytest
from tiny_models import CACHE, assert_logits_match, eager_model, enabled_copy, prompts, torch, transformers

from latentia.integrations.transformers._masks import key_ranges


def decoded(model, tokens, switch=lambda step: None, steps=(5, 1, 1, 1)):
    """Without position_ids, the batch shares one row of the rotary tables."""
    cache, logits = transformers.DynamicCache(config=model.config), []
    with torch.no_grad():
        for step, new in enumerate(tokens.split(steps, 1)):
            switch(step)
            logits.append(model(new, **{CACHE: cache}).logits)
    return torch.cat(logits, 1)


def model_with_norm_weights(**changes):
    model = eager_model("deepseek_v3", **changes)
    for name, parameter in model.named_parameters():
        if name.endswith("a_layernorm.weight"):
            torch.nn.init.uniform_(parameter, 0.5, 1.5)
    return model, prompts("x" * 8, "x" * 8)[0]


YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 16}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"rope_interleave": False},
        {"q_lora_rank": None, "attention_bias": True},
        {"rope_parameters": YARN, "max_position_embeddings": 64},
        {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "head_dim": 64},
    ],
    ids=["plain", "halves", "no query rank", "yarn", "a key of whole rows"],
)
def test_only_the_prompt_takes_the_layers_own_forward(changes, monkeypatch):
    eager, tokens = model_with_norm_weights(**changes)
    expected, model, steps = decoded(eager, tokens), enabled_copy(eager), []
    kind = type(model.model.layers[0].self_attn)
    own = kind.forward
    monkeypatch.setattr(
        kind, "forward", lambda *given, **named: steps.append(given[1].shape[1]) or own(*given, **named)
    )
    assert_logits_match(decoded(model, tokens), expected)
    assert steps == [5, 5]


def test_stock_attention_continues_its_cache():
    eager, tokens = model_with_norm_weights()
    model = enabled_copy(eager)
    actual = decoded(model, tokens, lambda step: model.set_attn_implementation("sdpa" if step == 2 else "latentia"))
    assert_logits_match(actual, decoded(eager, tokens))


@pytest.mark.parametrize("part", ["q_a_layernorm", "kv_a_layernorm", "q_b_proj", "o_proj"])
def test_hooks_still_run(part):
    eager, tokens = model_with_norm_weights()
    model = enabled_copy(eager)
    for each in (eager, model):
        getattr(each.model.layers[0].self_attn, part).register_forward_hook(lambda _, __, out: out.flip(-1))
    assert_logits_match(decoded(model, tokens), decoded(eager, tokens))


def test_hooks_of_all_modules_still_run():
    eager, tokens = model_with_norm_weights()
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, _, out: out.flip(-1) if type(module) is torch.nn.Linear and module.out_features == 24 else None
    ):
        assert_logits_match(decoded(enabled_copy(eager), tokens), decoded(eager, tokens))


@pytest.mark.parametrize("part", ["kv_a_layernorm", "o_proj"])
def test_a_hook_may_keep_its_input(part):
    eager, tokens = model_with_norm_weights()
    actual, expected = [], []
    for model, kept in (enabled_copy(eager), actual), (eager, expected):
        module = getattr(model.model.layers[0].self_attn, part)
        module.register_forward_pre_hook(lambda _, inputs, kept=kept: kept.append(inputs[0]))
        decoded(model, tokens)
    assert_logits_match(torch.cat(actual, 1), torch.cat(expected, 1))


@pytest.mark.parametrize("batch", [1, 2])
def test_a_prompt_of_one_token_leaves_each_layer_its_own_key(batch):
    eager, tokens = model_with_norm_weights()
    actual, expected = (decoded(model, tokens[:batch], steps=1) for model in (enabled_copy(eager), eager))
    assert_logits_match(actual, expected)


def test_model_survives_pickling():
    eager, tokens = model_with_norm_weights()
    assert_logits_match(decoded(pickle.loads(pickle.dumps(enabled_copy(eager))), tokens), decoded(eager, tokens))


@torch.no_grad()
def test_angles_may_be_rewritten_in_place_between_steps():
    model = enabled_copy(model_with_norm_weights()[0]).model
    hidden, layer, mask = torch.randn(1, 1, 64), model.layers[1].self_attn, key_ranges(1, 1, None, "cpu")
    tables, keys = model.rotary_emb(hidden, torch.tensor([[0]])), []
    later = model.rotary_emb(hidden, torch.tensor([[9]]))
    for given in (tables, tables, later):
        cache = transformers.DynamicCache(config=model.config)
        layer(hidden, given, mask, cache)
        keys.append(cache.layers[1].values)
        for table, values in zip(tables, later, strict=True):
            table.copy_(values)
    assert not torch.equal(keys[0], keys[1])
    assert torch.equal(keys[1], keys[2])
