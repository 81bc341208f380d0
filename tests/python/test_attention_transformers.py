"""`lt.attention` agrees with the eager attention of transformers' gpt-oss, in a small model with random weights."""

import functools

import numpy as np
import pytest
from attention_calls import AttentionTarget
from attention_cases import HeadCase
from memory import BF16

pytestmark = [pytest.mark.attention, pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")]

WINDOW, PROMPT, PADDING = 32, 90, (0, 7)


@functools.cache
def recorded_layers():
    """A case and transformers' output for a sliding layer and a full one, over a left-padded prompt and one more token.

    Its attention runs in fp32 on inputs that are rounded to bf16, and makes its own masks.
    """
    torch = pytest.importorskip("torch")
    gpt_oss = pytest.importorskip("transformers.models.gpt_oss.modeling_gpt_oss")
    eager, layers = gpt_oss.eager_attention_forward, []

    def recording(module, *arguments, **options):
        q, k, v = (tensor.bfloat16().float() for tensor in arguments[:3])
        out, weights = eager(module, q, k, v, *arguments[3:], **options)
        queries, keys = (rows.transpose(1, 2).numpy().astype(BF16) for rows in (q, torch.cat([k, v], dim=-1)))
        # A sliding layer's cache has dropped its padding by the second step.
        starts = np.array(PADDING) if keys.shape[1] >= PROMPT else None
        mask = {"causal": True, "window": module.sliding_window, "kv_starts": starts}
        options = mask | {"scale": module.scaling, "sink_logits": module.sinks.detach().numpy()}
        layers.append((HeadCase(list(queries), list(keys), options, form="batched"), out.numpy()))
        return out, weights

    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 64, "sliding_window": WINDOW}
    experts = {"num_local_experts": 2, "num_experts_per_tok": 1}
    config = gpt_oss.GptOssConfig(**sizes, **heads, **experts, initializer_range=0.1, attn_implementation="eager")
    model = gpt_oss.GptOssModel(config).eval()
    tokens = torch.randint(50, (2, PROMPT + 1))
    is_real = (torch.arange(PROMPT + 1) >= torch.tensor(PADDING)[:, None]).long()
    with torch.no_grad(), pytest.MonkeyPatch.context() as patch:
        for layer in model.layers:
            layer.self_attn.sinks.uniform_(0, 4)
        patch.setattr(gpt_oss, "eager_attention_forward", recording)
        cache = model(tokens[:, :-1], attention_mask=is_real[:, :-1], use_cache=True).past_key_values
        model(tokens[:, -1:], attention_mask=is_real, past_key_values=cache)
    return layers


def test_agrees_with_eager_gpt_oss(memory):
    layers = recorded_layers()
    steps = [(case.q.shape[1], case.options["window"]) for case, _ in layers]
    assert steps == [(PROMPT, WINDOW), (PROMPT, None), (1, WINDOW), (1, None)]
    for case, eager_out in layers:
        np.testing.assert_allclose(case.expected.out, eager_out, atol=1e-5)
        out, _ = AttentionTarget(None, memory).check(case, layout="heads_first")
        np.testing.assert_allclose(out.astype(np.float32), eager_out, atol=2**-6 * np.abs(eager_out).max())
