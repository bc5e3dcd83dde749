"""Unmodified transformers models on inputs whose length varies."""

import copy

import pytest
import torch
import transformers as hf

import symshape
from tests.support import xla_counts

VOCABULARY = 50
TEXT = {"vocab_size": VOCABULARY, "tie_word_embeddings": False}
DECODER = {
    **TEXT,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}

MODELS = {
    "distilbert": lambda: hf.DistilBertForMaskedLM(
        hf.DistilBertConfig(
            **TEXT, dim=16, hidden_dim=24, n_layers=1, n_heads=2, dropout=0, attention_dropout=0
        )
    ),
    "bert": lambda: hf.BertForMaskedLM(
        hf.BertConfig(**DECODER, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    ),
    "gpt2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(
            **TEXT, n_embd=16, n_layer=1, n_head=2, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0
        )
    ),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER)),
    "mixtral": lambda: hf.MixtralForCausalLM(
        hf.MixtralConfig(**DECODER, num_local_experts=4, experts_implementation="eager")
    ),
    "resnet": lambda: hf.ResNetForImageClassification(
        hf.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], layer_type="basic")
    ),
}


def batch_for(name, length):
    """A batch, and its dimension that varies."""
    if name == "resnet":
        return {
            "pixel_values": torch.randn(length, 3, 16, 16),
            "labels": torch.randint(2, (length,)),
        }, 0
    tokens = torch.randint(1, VOCABULARY, (2, length))
    mask = torch.ones_like(tokens)
    mask[1, -2:] = 0
    return {
        "input_ids": tokens,
        "attention_mask": mask,
        "labels": tokens.masked_fill(mask == 0, -100),
    }, 1


def assert_same_step(model, reference, loss, batch):
    reference.zero_grad()
    wanted = reference(**batch).loss
    wanted.backward()
    torch.testing.assert_close(loss.detach().cpu(), wanted.detach(), rtol=1e-4, atol=1e-4)
    for (name, got), parameter in zip(model.named_parameters(), reference.parameters()):
        if parameter.grad is not None:
            assert type(got.grad) is torch.Tensor
            torch.testing.assert_close(
                got.grad.cpu(),
                parameter.grad,
                rtol=1e-3,
                atol=1e-4,
                msg=lambda m, n=name: f"{n}: {m}",
            )
    for got, buffer in zip(model.buffers(), reference.buffers()):
        torch.testing.assert_close(got.cpu(), buffer, rtol=1e-4, atol=1e-4)


def step(model, batch, dim, device, padding):
    model.zero_grad()
    with symshape.track(padding=padding):
        loss = model(**symshape.dynamic(batch, dim=dim, max=32, device=device)).loss
    loss.backward()
    return loss


@pytest.mark.parametrize("padding", ["exact", "bound", "bucket"])
@pytest.mark.parametrize("name", MODELS)
def test_model_matches_eager_on_the_cpu(name, padding):
    torch.manual_seed(0)
    reference = MODELS[name]()
    model = copy.deepcopy(reference)
    for length in (11, 7):
        batch, dim = batch_for(name, length)
        assert_same_step(model, reference, step(model, batch, dim, "cpu", padding), batch)


@pytest.mark.xla
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.long] * (name != "llama")) for name in MODELS]
)
def test_model_matches_eager_on_xla_and_stops_compiling(name):
    torch.manual_seed(0)
    reference = MODELS[name]()
    model = copy.deepcopy(reference).to("xla")
    compiles = []
    for length in (11, 17, 23, 29, 7):
        batch, dim = batch_for(name, length)
        with xla_counts() as counts:
            loss = step(model, batch, dim, "xla", "auto")
        compiles.append(counts.compiles)
        assert_same_step(model, reference, loss, batch)
    assert compiles[0] > 0
    assert compiles[1:] == [0] * 4
