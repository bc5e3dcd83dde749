"""Other people's training loops with their defaults, in the form of loops.py. They need lightning and peft."""

import tempfile

import torch
import torch.nn.functional as F
from torch import nn

from tests.cases.loops import built, padded_tokens, steps, tiny_text_config

CASES, ON_DEVICE, STATIC = {}, set(), set()


def case(loop):
    CASES[loop.__name__] = loop
    return loop


@case
def lightning_fit(device, report):
    import lightning as L
    from lightning.pytorch.accelerators import XLAAccelerator

    class AnyXLADevice(XLAAccelerator):
        """Lightning's own counts TPU chips alone."""

        is_available = staticmethod(lambda: True)
        auto_device_count = staticmethod(lambda: 1)
        parse_devices = staticmethod(lambda devices: 1)
        get_parallel_devices = staticmethod(lambda devices: [torch.device("xla", 0)])

    class Tagger(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Embedding(100, 8), nn.Linear(8, 3))

        def training_step(self, batch):
            loss = F.cross_entropy(self.net(batch).flatten(0, 1), batch.flatten() % 3)
            self.log("loss", loss, batch_size=len(batch))
            return loss

        def on_train_batch_end(self, *args):
            report(self.net[1].weight.detach().clone())

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01, eps=1e-3)

    batches = torch.utils.data.DataLoader([padded_tokens(n)["input_ids"] for n in steps()], batch_size=None)
    trainer = L.Trainer(
        accelerator="cpu" if device == "cpu" else AnyXLADevice(), devices=1, max_epochs=1, gradient_clip_val=1.0,
        logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
    )  # fmt: skip
    trainer.fit(built(Tagger, "cpu"), batches)


@case
def trainer_with_lora_and_its_default_optimizer(device, report):
    import peft
    import transformers as T

    class Trainer(T.Trainer):
        def _get_train_sampler(self, *args, **kwargs):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    class Reporter(T.TrainerCallback):
        def on_step_end(self, *args, model, **kwargs):
            report([p.detach().clone() for p in model.parameters() if p.requires_grad])

    batches = [padded_tokens(n) for n in steps() for _ in range(2)]
    batches = [{**b, "labels": b["input_ids"].masked_fill(b["attention_mask"] == 0, -100)} for b in batches]
    model = built(lambda: T.LlamaForCausalLM(tiny_text_config(T.LlamaConfig)), "cpu")
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, task_type="CAUSAL_LM"))
    with tempfile.TemporaryDirectory() as folder:
        arguments = T.TrainingArguments(
            folder, per_device_train_batch_size=1, gradient_accumulation_steps=2, gradient_checkpointing=True,
            num_train_epochs=1, learning_rate=1e-2, adam_epsilon=1e-3, use_cpu=device == "cpu", report_to="none",
            save_strategy="no", logging_strategy="no", disable_tqdm=True, dataloader_pin_memory=False,
        )  # fmt: skip
        Trainer(model, arguments, lambda rows: rows[0], batches, callbacks=[Reporter()]).train()
