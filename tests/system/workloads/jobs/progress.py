"""Healthy training on one GPU, with a library's own output: `progress.py LIBRARY [driver]`.

tqdm            a download's bar, then 5,000 steps with the loss as postfix, and evaluation bars.
ray_tqdm        Ray's own bar, of 5,000 steps.
transformers    its Trainer: 5,000 steps, the loss every 2 and an evaluation every 20.
lightning       its tqdm bar: epochs of 500 batches.
lightning_rich  its default bar where rich is installed.
sparse          a line every 500 steps, which is every 25 s.
silent          nothing.
Otherwise a step takes 0.5 s. It runs in an actor; with `driver`, in the driver, without a GPU.
"""

import os
import sys
import tempfile
import time

import ray
from simgpu import show

STEPS, STEP_S = 5000, 0.5


def with_tqdm():
    from tqdm import tqdm

    with tqdm(desc="model.safetensors", total=5e9, unit="B", unit_scale=True) as download:
        for _ in range(5):
            time.sleep(0.2)
            download.update(1e9)
    bar = tqdm(range(STEPS), desc="train")
    for step in bar:
        time.sleep(STEP_S)
        bar.set_postfix(loss=2.5 / (1 + step / 50))
        if step % 20 == 19:
            for _ in tqdm(range(8), desc="eval", leave=False):
                time.sleep(0.25)


def with_ray_tqdm():
    from ray.experimental.tqdm_ray import tqdm

    for _ in tqdm(range(STEPS), desc="train"):
        time.sleep(STEP_S)


def with_transformers():
    import torch
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, inputs, labels):
            time.sleep(STEP_S)
            return {"loss": ((super().forward(inputs) - labels) ** 2).mean()}

    rows = [{"inputs": torch.ones(4), "labels": torch.ones(1) * 3}] * 800
    arguments = TrainingArguments(
        tempfile.mkdtemp(dir=os.path.expanduser("~")),
        max_steps=STEPS,
        logging_steps=2,
        eval_strategy="steps",
        eval_steps=20,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
    )
    Trainer(Model(4, 1), arguments, train_dataset=rows, eval_dataset=rows[:32]).train()


def with_lightning(rich=False):
    import lightning
    import torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            time.sleep(STEP_S)
            loss = ((self.layer(batch) - 3) ** 2).mean()
            self.log("loss", loss, prog_bar=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.001)

    bars = [] if rich else [lightning.pytorch.callbacks.TQDMProgressBar()]
    trainer = lightning.Trainer(
        max_epochs=10, accelerator="cpu", callbacks=bars, logger=False, enable_checkpointing=False
    )
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(500, 4)))


def sparse():
    for step in range(0, 1_000_000, 500):
        print(f"step {step} loss {2.5 / (1 + step / 5000):.3f}", flush=True)
        time.sleep(25)


LIBRARIES = {
    "tqdm": with_tqdm,
    "ray_tqdm": with_ray_tqdm,
    "transformers": with_transformers,
    "lightning": with_lightning,
    "lightning_rich": lambda: with_lightning(rich=True),
    "sparse": sparse,
    "silent": lambda: time.sleep(1e6),
}


@ray.remote(num_gpus=1, num_cpus=1)
class Learner:
    def fit(self, library):
        show(92, 41000)
        LIBRARIES[library]()


ray.init()
if "driver" in sys.argv:
    LIBRARIES[sys.argv[1]]()
else:
    learner = Learner.remote()
    ray.get(learner.fit.remote(sys.argv[1]))
