"""An ordinary Trainer script: dynamic padding, evaluation, and smaller last batches."""

import json
import sys
import tempfile

import torch
import transformers as T
from torch.nn.utils.rnn import pad_sequence


def examples(count):
    lengths = torch.randint(26, 33, (count,)).tolist()
    return [{"input_ids": torch.randint(3, 50, (n,)), "labels": n % 2} for n in lengths]


def collate(rows):
    """Each epoch crops the examples differently, so that lengths do not repeat."""
    crop = 3 * len(compiles) % 10
    ids = pad_sequence([row["input_ids"][crop:] for row in rows], batch_first=True)
    ids[0, -1] = 0
    labels = torch.tensor([row["labels"] for row in rows])
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}


class Compiles(T.TrainerCallback):
    def on_evaluate(self, *args, **kwargs):
        metrics = sys.modules.get("torch_xla.debug.metrics")
        compiles.append(metrics and metrics.counter_value("UncachedCompile"))


def scores(found):
    logits, labels = torch.tensor(found.predictions), torch.tensor(found.label_ids)
    entropy = torch.nn.functional.cross_entropy(logits, labels)
    return {"accuracy": (logits.argmax(1) == labels).float().mean().item(), "entropy": entropy.item()}


torch.manual_seed(0)
compiles, train, test = [], examples(15), examples(11)
config = T.BertConfig(
    vocab_size=50, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2,
    hidden_dropout_prob=0, attention_probs_dropout_prob=0,
)
model = T.BertForSequenceClassification(config)
with tempfile.TemporaryDirectory() as folder:
    arguments = T.TrainingArguments(
        folder, per_device_train_batch_size=4, per_device_eval_batch_size=4, num_train_epochs=5,
        learning_rate=1e-2, adam_epsilon=1e-3, optim="adamw_torch", eval_strategy="epoch", report_to="none",
        save_strategy="no", logging_steps=2, disable_tqdm=True, dataloader_pin_memory=False,
        train_sampling_strategy="sequential",
    )
    trainer = T.Trainer(model, arguments, collate, train, test, compute_metrics=scores, callbacks=[Compiles()])
    trainer.train()
log = trainer.state.log_history
losses = [entry[name] for entry in log for name in ("loss", "eval_entropy", "eval_accuracy") if name in entry]
reported = [entry["eval_loss"] for entry in log if "eval_loss" in entry]
print(json.dumps({"device": arguments.device.type, "losses": losses, "eval_loss": reported, "compiles": compiles}))
