"""Frameworks with their defaults: ``python -m tests.programs.frameworks NAME DEVICE FILE``.

Each is a loop in the form of those in ``tests/cases/loops.py``. A framework takes XLA wherever it
finds it, so the oracle runs in a process of its own, with ``USE_TORCH_XLA=0``.
"""

import contextlib
import sys
import tempfile

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only

import symshape
from tests.cases import frameworks
from tests.cases.loops import built, padded_tokens, steps, tiny_text_config

QUIET = {"report_to": "none", "disable_tqdm": True, "dataloader_pin_memory": False}
QUIET |= {"train_sampling_strategy": "sequential", "learning_rate": 1e-2, "adam_epsilon": 1e-3}


def _llama():
    import transformers as T

    return built(lambda: T.LlamaForCausalLM(tiny_text_config(T.LlamaConfig)), "cpu")


def _reporter(report, first=0):
    import transformers as T

    class Reporter(T.TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            report([p.detach().clone() for p in model.parameters() if p.requires_grad])
            control.should_training_stop = control.should_save = state.global_step == first

    return Reporter()


def lightning_validates_saves_and_resumes(device, report):
    import lightning as L
    from lightning.pytorch.accelerators import XLAAccelerator

    class AnyXLADevice(XLAAccelerator):
        is_available = staticmethod(lambda: True)
        auto_device_count = staticmethod(lambda: 1)
        parse_devices = staticmethod(lambda devices: 1)
        get_parallel_devices = staticmethod(lambda devices: [torch.device("xla", 0)])

    class Tagger(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Embedding(100, 8), nn.Linear(8, 3))

        def training_step(self, batch):
            return F.cross_entropy(self.net(batch).flatten(0, 1), batch.flatten() % 3)

        def validation_step(self, batch):
            self.log("loss", self.training_step(batch), batch_size=len(batch))

        def on_train_batch_end(self, *args):
            report([self.net[1].weight.detach().clone(), *self.trainer.callback_metrics.values()])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01, eps=1e-3)

    batches = [padded_tokens(n)["input_ids"] for n in steps()]
    loaders = [
        torch.utils.data.DataLoader(some, batch_size=None) for some in (batches, batches[:3])
    ]
    with tempfile.TemporaryDirectory() as folder:
        saved = None
        for epochs in 1, 3:
            trainer = L.Trainer(
                accelerator="cpu" if device == "cpu" else AnyXLADevice(), devices=1,
                max_epochs=epochs, default_root_dir=folder, enable_progress_bar=False,
            )  # fmt: skip
            trainer.fit(built(Tagger, "cpu"), *loaders, ckpt_path=saved)
            saved = trainer.checkpoint_callback.best_model_path


def trainer_evaluates_saves_and_resumes(device, report):
    import peft
    import transformers as T

    def scores(found):
        report(score := torch.tensor(found.predictions).clamp(min=-9).mean())
        return {"score": score.item()}

    rows = [padded_tokens(n) for n in steps() for _ in range(2)]
    rows = [
        row | {"labels": row["input_ids"].masked_fill(~row["attention_mask"].bool(), -100)}
        for row in rows
    ]
    with tempfile.TemporaryDirectory() as folder:
        for stop in 4, 0:
            model = peft.get_peft_model(_llama(), peft.LoraConfig(r=4, task_type="CAUSAL_LM"))
            arguments = T.TrainingArguments(
                folder, per_device_train_batch_size=1, per_device_eval_batch_size=1,
                gradient_accumulation_steps=2, gradient_checkpointing=True, num_train_epochs=3,
                eval_strategy="epoch", logging_steps=4, **QUIET,
            )  # fmt: skip
            T.Trainer(
                model, arguments, lambda one: one[0], rows, rows[:6:2], compute_metrics=scores,
                callbacks=[_reporter(report, stop)],
            ).train(resume_from_checkpoint=not stop)  # fmt: skip


def supervised_fine_tuning(device, report):
    import datasets
    import tokenizers
    import transformers as T
    import trl

    words = tokenizers.models.WordLevel({str(n): n for n in range(100)}, "2")
    tokenizer = T.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", eos_token="1"
    )
    rows = [torch.randint(3, 100, (n - cut,)).tolist() for n in steps() for cut in (0, 3)]
    with tempfile.TemporaryDirectory() as folder:
        arguments = trl.SFTConfig(
            folder, per_device_train_batch_size=2, num_train_epochs=1, bf16=False,
            save_strategy="no", **QUIET,
        )  # fmt: skip
        data = datasets.Dataset.from_dict({"input_ids": rows})
        trl.SFTTrainer(
            _llama(), arguments, train_dataset=data, processing_class=tokenizer,
            callbacks=[_reporter(report)],
        ).train()  # fmt: skip


def diffusion_pipeline(device, report):
    import diffusers as D

    def denoiser():
        return D.UNet2DModel(
            8, layers_per_block=1, block_out_channels=(8,), norm_num_groups=2,
            down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",),
        )  # fmt: skip

    pipeline = D.DDIMPipeline(built(denoiser, device), D.DDIMScheduler())
    pipeline.set_progress_bar_config(disable=True)
    for size in steps():
        generator = torch.Generator().manual_seed(size)
        found = pipeline(
            size // 4 + 1, generator, num_inference_steps=3 + size % 3, output_type="np"
        )
        report(torch.tensor(found.images))


def main(name, device, file):
    found, compiles = [], []

    def report(results):
        if device == "xla":
            torch_xla.sync()
            compiles.append(metrics.counter_value("UncachedCompile"))
        found.append(results)

    if device == "xla":
        import torch_xla
        from torch_xla.debug import metrics

        torch_xla.device()
    with symshape.track(auto=True) if device == "xla" else contextlib.nullcontext() as trace:
        (frameworks.CASES.get(name) or globals()[name])(device, report)
    told = trace and symshape.explain(trace)
    results = tree_map_only(torch.Tensor, lambda x: x.detach().cpu(), found)
    torch.save((results, compiles, told and (told.to_dict(), str(told), told.text(True))), file)


if __name__ == "__main__":
    main(*sys.argv[1:])
