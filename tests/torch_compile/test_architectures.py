"""Architectures from transformers that the bench lacks match eager, gradients too, with nothing left to PyTorch."""

import os
import runpy
from pathlib import Path

import pytest
import torch

from tests.torch_compile.support import assert_like_eager

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

LAYER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
TEXT = LAYER | {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}
GROUPED = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
PAIR = TEXT | {"decoder_start_token_id": 1, "decoder_layers": 1, "decoder_attention_heads": 4}
PAIR |= {"encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
STAGES = {"depths": [1, 1], "hidden_sizes": [16, 32]}


def tokens():
    ids = torch.randint(3, 64, (2, 12))
    return {"input_ids": ids, "attention_mask": (torch.arange(12) < torch.tensor([[12], [9]])).long()}


def pixels():
    return {"pixel_values": torch.randn(2, 3, 32, 32)}


def speech():
    return {"input_features": torch.randn(2, 80, 32), "decoder_input_ids": torch.randint(3, 64, (2, 6))}


ARCHITECTURES = {
    "MistralForCausalLM": (GROUPED | {"sliding_window": 4}, tokens),
    "Gemma2ForCausalLM": (GROUPED, tokens),
    "Qwen3ForCausalLM": (GROUPED, tokens),
    "GPTNeoXForCausalLM": (TEXT, tokens),
    "BloomForCausalLM": (TEXT, tokens),
    "DebertaV2Model": (TEXT | {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]}, tokens),
    "BartForConditionalGeneration": (PAIR, tokens),
    "WhisperModel": (PAIR | {"max_source_positions": 16}, speech),
    "Dinov2Model": (LAYER | {"image_size": 48, "patch_size": 8}, pixels),
    "RegNetModel": (STAGES | {"groups_width": 8}, pixels),
}
if os.environ["HLO_TEST_PROFILE"] == "long":
    ARCHITECTURES |= {
        "MambaForCausalLM": (TEXT | {"state_size": 4}, tokens),
        "ModernBertModel": (TEXT | {"local_attention": 4, "num_hidden_layers": 2}, tokens),
        "SegformerModel": (STAGES | {"num_encoder_blocks": 2, "num_attention_heads": [1, 2]}, pixels),
        "Wav2Vec2Model": (
            LAYER | {"conv_dim": [8, 8], "conv_stride": [5, 2], "conv_kernel": [10, 3], "num_conv_pos_embeddings": 8},
            lambda: {"input_values": torch.randn(2, 200)},
        ),
    }


class FirstResult(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs)))[0]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_it_matches_eager(name):
    sizes, make_inputs = ARCHITECTURES[name]
    kind, inputs = getattr(transformers, name), make_inputs()
    model = FirstResult(kind(kind.config_class(**sizes)).eval(), list(inputs))
    assert_like_eager(model, *inputs.values(), tolerance=1e-3)


def test_the_example_generates_eagers_tokens():
    config = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2, vocab_size=64, initializer_range=0.5)
    model, prompt = transformers.GPT2LMHeadModel(config).eval(), torch.tensor([[5, 9, 2]])
    generate = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "gpt2_torch.py"))["generate"]
    wanted = model.generate(prompt, max_new_tokens=12, do_sample=False, eos_token_id=None)[0, 3:].tolist()
    assert generate(torch.compile(model, backend="hlo", fullgraph=True), prompt, 12) == wanted
    assert len(set(wanted)) > 2
