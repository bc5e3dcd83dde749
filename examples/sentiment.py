"""Classify sentences of different lengths with pretrained DistilBERT on XLA.

Only the first compiles.
"""

import copy
import os

os.environ.setdefault("PJRT_DEVICE", "CPU")

import torch
import torch_xla
from torch_xla.debug import metrics
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import symshape

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTENCES = [
    "Wonderful.",
    "The plot never gets going.",
    "I went in expecting little and came out grinning.",
    "Two hours of my life that I would rather have spent waiting for a delayed train.",
]


def compiles():
    return (metrics.metric_data("CompileTime") or [0])[0]


tokenizer = AutoTokenizer.from_pretrained(NAME)
reference = AutoModelForSequenceClassification.from_pretrained(NAME).eval()
model = copy.deepcopy(reference).to("xla")

for sentence in SENTENCES:
    before = compiles()
    tokens = tokenizer(sentence, return_tensors="pt")
    with torch.no_grad():
        with symshape.track():
            logits = model(**symshape.dynamic(tokens, dim=1, max=32, device="xla")).logits
        torch_xla.sync()
        torch.testing.assert_close(logits.cpu(), reference(**tokens).logits, rtol=1e-3, atol=1e-3)
    label = model.config.id2label[int(logits.cpu().argmax())]
    length = tokens["input_ids"].shape[1]
    print(f"{length:2} tokens, {compiles() - before} compiles: {label}  {sentence}")
print(f"The logits match eager's, with {compiles()} compiles in all.")
