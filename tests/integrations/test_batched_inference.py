"""Batches and a shared prefix give the same results as running each row alone."""

import itertools
import random

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.generate import generate_step
from mlx_lm.models import cache, gemma3_text, gemma3n, lfm2, llama, qwen3_next

from mlx_report.integrations.mlx_lm.generation import GreedyGenerator
from mlx_report.integrations.mlx_lm.losses import EncodedRow, LossCalculator
from mlx_report.integrations.mlx_lm.network_profile import NetworkProfile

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
SHARED_KEYS = SIZES | {"intermediate_size": [64] * 4, "num_kv_shared_layers": 2, "laurel_rank": 8}
SHARED_KEYS |= {"vocab_size_per_layer_input": 40, "hidden_size_per_layer_input": 16}
SHARED_KEYS |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 12}
SHARED_KEYS |= {"rope_local_base_freq": 1e4, "final_logit_softcapping": 30.0}
SHARED_KEYS |= {"activation_sparsity_pattern": [0.0] * 4, "altup_num_inputs": 2}
SHARED_KEYS |= {"altup_coef_clip": 120.0, "altup_correct_scale": True, "altup_active_idx": 0}


class CustomCache(cache.KVCache):
    """A cache that must not be copied, since a subclass may hold state that we do not know."""

    def merge(self, _):
        raise NotImplementedError


class ModelWithCustomCache(llama.Model):
    def make_cache(self):
        return [CustomCache() for _ in self.layers]


ARCHITECTURES = {
    "dense": (llama.Model, llama, {}),
    "sliding window": (
        gemma3_text.Model,
        gemma3_text,
        {"sliding_window": 6, "sliding_window_pattern": 2},
    ),
    "with convolutions": (lfm2.Model, lfm2, CONVOLUTIONS),
    "recurrent": (qwen3_next.Model, qwen3_next, RECURRENT),
    "shares keys only in a cache": (gemma3n.Model, gemma3n, {"text_config": SHARED_KEYS}),
    "not to be copied": (ModelWithCustomCache, llama, {}),
}


@pytest.fixture(params=ARCHITECTURES)
def network(request):
    model_class, module, settings = ARCHITECTURES[request.param]
    mx.random.seed(0)
    return model_class(module.ModelArgs.from_dict(SIZES | settings)).eval()


def make_rows(prefix_length, *, mask_prompt):
    """Return seven random rows that begin with the same `prefix_length` tokens."""
    rng = random.Random(0)
    prefix = rng.choices(range(40), k=prefix_length)
    rows = []
    for _ in range(7):
        prompt = prefix + rng.choices(range(40), k=rng.randint(9, 20))
        tokens = prompt + rng.choices(range(40), k=rng.randint(1, 9))
        masked = len(prompt) if mask_prompt else 0
        rows.append(
            EncodedRow(
                tokens=tokens, masked=masked, answer_start=len(prompt), answer_end=len(tokens)
            )
        )
    return rows


def compute_reference_stats(network, tokens, first):
    """Return the loss, count and argmax hits of `tokens[first:]`, without a batch or a cache."""
    logits = np.array(network(mx.array([tokens]))[0], np.float64)[first - 1 : -1]
    targets = tokens[first:]
    losses = np.log(np.exp(logits).sum(axis=1)) - logits[range(len(targets)), targets]
    return losses.sum(), len(targets), (logits.argmax(axis=1) == targets).sum()


def generate_reference_answer(network, prompt, length):
    """Generate greedily with mlx-lm, without a batch."""
    return [token for token, _ in generate_step(mx.array(prompt), network, max_tokens=length)]


@pytest.mark.slow
@pytest.mark.parametrize("mask_prompt", [True, False])
@pytest.mark.parametrize("prefix_length", [0, 30, 270])
def test_losses_match_those_of_each_row_alone(network, prefix_length, mask_prompt):
    rows = make_rows(prefix_length, mask_prompt=mask_prompt)
    calculator = LossCalculator(network, NetworkProfile.measure(network), rows, max_length=512)
    stats = calculator.run_batch(rows[:4]).row_stats + calculator.run_batch(rows[4:]).row_stats
    expected = []
    for row in rows:
        learned = compute_reference_stats(network, row.tokens, row.masked or 1)
        answer = compute_reference_stats(network, row.tokens, row.answer_start)
        expected.append([learned, answer])
    np.testing.assert_allclose(stats, expected, rtol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("memory", [1, 3e5, 1e9], ids=["row by row", "in groups", "at once"])
@pytest.mark.parametrize("prefix_length", [0, 30])
def test_answers_match_those_to_each_prompt_alone(network, prefix_length, memory):
    prompts = [row.tokens[: row.answer_start] for row in make_rows(prefix_length, mask_prompt=True)]
    prompts = sorted([*prompts, prompts[0][: prefix_length + 1]], key=len)
    references = [generate_reference_answer(network, prompt, 8) for prompt in prompts]
    stops = {references[1][3], references[4][0]}
    profile = NetworkProfile.measure(network)
    generator = GreedyGenerator(network, profile, prompts, stops=stops, max_tokens=8, memory=memory)
    expected = [
        list(itertools.takewhile(lambda token: token not in stops, tokens)) for tokens in references
    ]
    assert generator.run_batch(prompts) == expected


@pytest.mark.parametrize("memory", [2**22, 2**24])
def test_batches_stay_within_the_memory_that_they_are_given(network, memory):
    rows = sorted(make_rows(100, mask_prompt=True) * 8, key=lambda row: len(row.tokens))
    prompts = sorted((row.tokens[: row.answer_start] for row in rows), key=len)
    profile = NetworkProfile.measure(network)
    calculator = LossCalculator(network, profile, rows, max_length=512, memory=memory)
    generator = GreedyGenerator(network, profile, prompts, stops=(), max_tokens=4, memory=memory)
    for worker, inputs in ((calculator, rows), (generator, prompts)):
        batch = inputs[: worker.count_batch(inputs)]
        mx.synchronize()
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        worker.run_batch(batch)
        assert mx.get_peak_memory() - before < memory


def test_the_shared_prefix_goes_through_the_model_only_once():
    input_shapes = []

    class RecordingModel(llama.Model):
        def __call__(self, tokens, **options):
            input_shapes.append(tokens.shape)
            return super().__call__(tokens, **options)

    rows = make_rows(200, mask_prompt=True)
    network = RecordingModel(llama.ModelArgs.from_dict(SIZES))
    calculator = LossCalculator(network, NetworkProfile.measure(network), rows, max_length=512)
    input_shapes.clear()
    calculator.run_batch(rows[:4])
    calculator.run_batch(rows[4:])
    assert input_shapes[0] == (1, 199)
    assert sum(batch_size * length for batch_size, length in input_shapes) < 199 + 7 * 31
