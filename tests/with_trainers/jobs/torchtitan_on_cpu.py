"""What torchtitan needs in order to train without an accelerator. None of it touches a save."""

import json
import random
import sys
from unittest import mock

import tokenizers
import torch
from torch.distributed.fsdp import FSDPModule


class _Device:
    """Answers the questions about a device's memory, which torch.cpu does not."""

    def __getattr__(self, name):
        answers = {
            "get_device_name": "cpu", "current_device": 0, "device_count": 1, "memory_stats": {},
            "get_device_properties": mock.Mock(total_memory=2**33),
        }  # fmt: skip
        return lambda *args, **kwargs: answers.get(name)


def _attention(self, q_THK, k_THK, v_THV, *, scale=None, **_):
    """torchtitan shards these arguments by their names."""
    heads_first = [each.transpose(0, 1).unsqueeze(0) for each in (q_THK, k_THK, v_THV)]
    attended = torch.nn.functional.scaled_dot_product_attention(
        *heads_first, is_causal=True, scale=scale, enable_gqa=True
    )
    return attended.squeeze(0).transpose(0, 1)


def install():
    for name in ("renderers", "renderers.base", "renderers.configs"):  # Only chat data needs them.
        sys.modules[name] = mock.MagicMock(__spec__=None)
    from torchtitan.tools import utils

    utils.device_type, utils.device_module = "cpu", _Device()
    utils.get_local_device = lambda: torch.device("cpu")
    import torchtitan.trainer
    from torchtitan.models.common.attention import VarlenInnerAttention

    torchtitan.distributed.utils.set_pg_timeouts = lambda *args, **kwargs: None
    VarlenInnerAttention.forward = _attention
    FSDPModule.set_gradient_divide_factor = lambda *args: None  # gloo has no PREMUL_SUM.


def write_assets(folder):
    """Write a tokenizer of a hundred words, and a corpus of them."""
    marks, words = ["<s>", "</s>", "<unk>"], [f"word{number}" for number in range(100)]
    vocabulary = {word: number for number, word in enumerate(marks + words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(marks[:2])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": marks[0], "eos_token": marks[1]}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    dice = random.Random(0)
    lines = (json.dumps({"text": " ".join(dice.choices(words, k=50))}) for _ in range(400))
    (folder / "corpus.json").write_text("\n".join(lines))
