"""Running what rows share once gives what running each row alone does."""

import itertools
import random

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models import cache, gemma3_text, lfm2, llama, qwen3_next

from mlx_report.integrations.mlx_lm.generation import GreedyGenerator
from mlx_report.integrations.mlx_lm.losses import EncodedRow, LossCalculator

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4, "vocab_size": 40}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "rms_norm_eps": 1e-5, "head_dim": 16}
SIZES |= {"model_type": "", "max_position_embeddings": 512, "rope_theta": 1e4}
CONVOLUTIONS = {"norm_eps": 1e-5, "conv_bias": False, "conv_L_cache": 3, "full_attn_idxs": [1, 3]}
CONVOLUTIONS |= {"block_dim": 32, "block_ff_dim": 64, "block_multiple_of": 8}
CONVOLUTIONS |= {"block_ffn_dim_multiplier": 1.0, "block_auto_adjust_ff_dim": False}
RECURRENT = {"linear_num_value_heads": 2, "linear_num_key_heads": 2, "linear_conv_kernel_dim": 4}
RECURRENT |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "full_attention_interval": 2}
RECURRENT |= {"num_experts": 0, "num_experts_per_tok": 0, "decoder_sparse_step": 1}
RECURRENT |= {"shared_expert_intermediate_size": 8, "moe_intermediate_size": 8}
RECURRENT |= {"mlp_only_layers": [], "partial_rotary_factor": 0.5}


class CacheOfItsOwn(cache.KVCache):
    """We cannot know what else a subclass keeps."""

    def merge(self, _):
        raise NotImplementedError


class WithACacheOfItsOwn(llama.Model):
    def make_cache(self):
        return [CacheOfItsOwn() for _ in self.layers]


KINDS = {
    "dense": (llama.Model, llama, {}),
    "sliding window": (
        gemma3_text.Model,
        gemma3_text,
        {"sliding_window": 6, "sliding_window_pattern": 2},
    ),
    "with convolutions": (lfm2.Model, lfm2, CONVOLUTIONS),
    "recurrent": (qwen3_next.Model, qwen3_next, RECURRENT),
    "not to be copied": (WithACacheOfItsOwn, llama, {}),
}


@pytest.fixture(params=KINDS)
def network(request):
    kind, module, settings = KINDS[request.param]
    mx.random.seed(0)
    return kind(module.ModelArgs.from_dict(SIZES | settings)).eval()


def rows_of(shared, is_masked):
    draw, rows = random.Random(0), []
    start = draw.choices(range(40), k=shared)
    for _ in range(7):
        prompt = start + draw.choices(range(40), k=draw.randint(9, 20))
        tokens = prompt + draw.choices(range(40), k=draw.randint(1, 9))
        rows.append(EncodedRow(tokens, len(prompt) * is_masked, len(prompt), len(tokens)))
    return rows


def alone(network, tokens, first):
    logits = np.array(network(mx.array([tokens]))[0], np.float64)[first - 1 : -1]
    targets = tokens[first:]
    losses = np.log(np.exp(logits).sum(axis=1)) - logits[range(len(targets)), targets]
    return losses.sum(), len(targets), (logits.argmax(axis=1) == targets).sum()


@pytest.mark.parametrize("is_masked", [True, False])
@pytest.mark.parametrize(("shared", "at_once"), [(0, 256), (30, 7), (270, 256)])
def test_losses(network, shared, at_once, is_masked):
    rows = rows_of(shared, is_masked)
    scoring = LossCalculator(network, rows, 512, at_once)
    found = [*scoring.run_batch(rows[:4]).row_stats, *scoring.run_batch(rows[4:]).row_stats]
    plain = [[alone(network, r.tokens, at) for at in (r.masked or 1, r.answer_start)] for r in rows]
    np.testing.assert_allclose(found, plain, rtol=2e-4)


@pytest.mark.parametrize("shared", [0, 30])
def test_answers(network, shared):
    prompts = [row.tokens[: row.answer_start] for row in rows_of(shared, True)]
    plain = []
    for prompt in prompts:
        tokens = list(prompt)
        for _ in range(8):
            tokens.append(network(mx.array([tokens]))[0, -1].argmax().item())
        plain.append(tokens[len(prompt) :])
    stop = plain[0][3]
    answering = GreedyGenerator(network, prompts, {stop}, 8)
    found = answering.run_batch(prompts[:4]) + answering.run_batch(prompts[4:])
    assert found == [list(itertools.takewhile(lambda t: t != stop, each)) for each in plain]


def test_a_shared_start_is_run_once_and_gives_no_logits():
    passes = []

    class Counting(llama.Model):
        def __call__(self, tokens, **options):
            passes.append(tokens.shape)
            return super().__call__(tokens, **options)

    rows = rows_of(200, True)
    scoring = LossCalculator(Counting(llama.ModelArgs.from_dict(SIZES)), rows, 512)
    scoring.run_batch(rows[:4]), scoring.run_batch(rows[4:])
    assert passes[0] == (1, 199) and sum(a * b for a, b in passes) < 199 + 7 * 31
