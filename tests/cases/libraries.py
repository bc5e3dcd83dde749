"""More loops from other people's libraries, in the form of those in `loops.py`."""

import torch
from torch import nn

from tests.cases.loops import boxes, built, padded_tokens, steps, tiny_text_config, train

CASES = {}
ON_DEVICE = {"experts_with_a_shared_one", "tagger_over_batches_of_sentences", "vision_transformer", "spectrograms", "images_of_many_scales"}


def case(loop):
    CASES[loop.__name__] = loop
    return loop


@case
def box_losses(device, report):
    from torchvision.ops import box_iou, generalized_box_iou_loss, sigmoid_focal_loss

    model = built(lambda: nn.Linear(4, 5), device)
    for n in steps():
        anchors, truth = boxes(n).to(device), boxes(n // 5 + 2).to(device)
        overlap, match = box_iou(anchors, truth).max(1)
        offsets, logits = model(anchors / 64).split([4, 1], 1)
        loss = sigmoid_focal_loss(logits[:, 0], (overlap > 0.3).float(), reduction="sum")
        loss = loss + generalized_box_iou_loss(anchors + offsets, truth[match], reduction="sum")
        report(train(model, loss / len(anchors)))


@case
def accelerated_encoder(device, report):
    from accelerate.utils import send_to_device

    layer = built(lambda: nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), device)
    for n in steps():
        batch = {"src": torch.randn(2, n, 8), "src_key_padding_mask": padded_tokens(n)["attention_mask"] == 0}
        report(train(layer, layer(**send_to_device(batch, device)).sin().mean()))


@case
def regression_metrics(device, report):
    from torchmetrics import MeanAbsoluteError, MetricCollection, R2Score

    metrics = MetricCollection([MeanAbsoluteError(), R2Score()]).to(device)
    for n in steps():
        metrics.update(torch.randn(n).to(device), torch.randn(n).to(device))
        report([metrics["MeanAbsoluteError"].sum_abs_error.clone(), metrics["R2Score"].total.clone()])


@case
def graph_attention(device, report):
    from torch_geometric.nn import GATConv

    model = built(lambda: GATConv(4, 3, heads=2), device)
    for n in steps():
        x, edges = torch.randn(n, 4).to(device), torch.randint(n, (2, n + 20)).to(device)
        report(train(model, model(x, edges).square().mean()))


@case
def gpt2_decoded_by_hand(device, report):
    import transformers as T

    config = T.GPT2Config(vocab_size=100, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0, initializer_range=0.2)
    model = built(lambda: T.GPT2LMHeadModel(config).eval(), device)
    for n in steps():
        tokens, cache = [torch.randint(100, (1, n // 2 + 8)).to(device)], None
        with torch.no_grad():
            for _ in range(3 + n % 3):
                output = model(tokens[-1], past_key_values=cache, use_cache=True)
                cache, best = output.past_key_values, output.logits[0, -1].argmax().item()
                tokens.append(torch.tensor([[best]], device=device))
        report(output.logits.log_softmax(-1))


@case
def experts_with_a_shared_one(device, report):
    import transformers as T

    sizes = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
    model = built(lambda: T.Qwen2MoeForCausalLM(tiny_text_config(T.Qwen2MoeConfig, **sizes)), device)
    for n in steps():
        batch = {name: x.to(device) for name, x in padded_tokens(n).items()}
        report(train(model, model(**batch, labels=batch["input_ids"], output_router_logits=True).loss))


@case
def tagger_over_batches_of_sentences(device, report):
    """The number of sentences varies too. `nn.GRU` is torch_xla's own class, once that is imported."""
    rnn, gru = nn.utils.rnn, nn.modules.rnn.GRU if device == "cpu" else nn.GRU
    model = built(lambda: nn.ModuleList([nn.Embedding(9, 4), nn.LSTM(4, 3, bidirectional=True), gru(6, 2, 2)]), device)
    for n in steps():
        sentences = [torch.randint(9, (length,)) for length in (*torch.randint(1, 9, (n // 4,)), n // 2 + 1)]
        words = model[0](rnn.pad_sequence(sentences).to(device))
        packed = rnn.pack_padded_sequence(words, list(map(len, sentences)), enforce_sorted=False)
        outputs, last = model[2](model[1](packed)[0])
        tags, lengths = rnn.pad_packed_sequence(outputs, batch_first=True)
        report(train(model, (tags.sum(1) / lengths.to(device)[:, None] * last[-1]).mean()))


@case
def vision_transformer(device, report):
    from timm.models import VisionTransformer

    options = {"embed_dim": 16, "depth": 1, "num_heads": 2, "dynamic_img_size": True, "dynamic_img_pad": True}
    model = built(lambda: VisionTransformer(24, 4, num_classes=3, **options), device)
    for n in steps():
        report(train(model, model(torch.rand(2, 3, n, 48 - n).to(device)).square().sum()))


@case
def images_of_many_scales(device, report):
    model = built(lambda: nn.Conv2d(3, 2, 3), device)
    for n in steps():
        fixed = nn.functional.interpolate(model(torch.rand(1, 3, 8, 8).to(device)), (n, n // 2 + 1))
        image = torch.rand(1, 3, n, 48 - n).to(device)
        image = nn.functional.interpolate(image, None, 0.9 + n / 1000, "bilinear", recompute_scale_factor=True)
        image = nn.functional.interpolate(model(image), scale_factor=2)
        report(train(model, fixed.square().mean() + nn.functional.max_pool2d(image, image.shape[2:]).sum()))


@case
def spectrograms(device, report):
    model = built(lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(1, 2, 3)), device)
    window = torch.hann_window(16).to(device)
    for n in steps():
        waves = model(torch.randn(1, 4 * n).to(device))
        report(train(model, torch.stft(waves, 16, window=window, return_complex=True).abs().log1p().mean()))


def generating(**options):
    def loop(device, report):
        import transformers as T

        model = built(lambda: T.LlamaForCausalLM(tiny_text_config(T.LlamaConfig)).eval(), device)
        for n in steps():
            prompt = {name: x.to(device) for name, x in padded_tokens(n - 12).items()}
            report(model.generate(**prompt, max_new_tokens=3 + n % 5, **options))

    return loop


CASES["beam_search"] = generating(num_beams=2, do_sample=False)
# With one candidate, what is drawn does not depend on the device's generator.
CASES["sampling"] = generating(do_sample=True, top_k=1, top_p=0.9, temperature=0.7, repetition_penalty=1.2)
