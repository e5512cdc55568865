"""Hugging Face's Trainer and Lightning, over BPCM and over Gloo: `make test-trainers`."""

import os

import pytest

from testbed.ranks import run


def weights(model):
    return [weight.detach().flatten().tolist() for weight in model.parameters()]


def hugging_face(backend, folder):
    import torch
    import torch.distributed as dist
    import transformers

    os.environ.update(LOCAL_RANK=os.environ["RANK"], LOCAL_WORLD_SIZE="2")
    dist.init_process_group(backend)  # accelerate uses a group that is there already
    torch.manual_seed(0)
    shape = transformers.GPT2Config(vocab_size=100, n_positions=16, n_embd=32, n_layer=2, n_head=2)
    model = transformers.GPT2LMHeadModel(shape)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(100, (64, 16))]
    options = {"use_cpu": True, "max_steps": 6, "report_to": [], "save_steps": 3}
    trainer = transformers.Trainer(
        model, transformers.TrainingArguments(folder, **options), train_dataset=data
    )
    trainer.train()
    assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    return dist.get_backend(), weights(model)


def lightning(backend, folder):
    import lightning
    import torch
    from lightning.pytorch.strategies import DDPStrategy

    from tests.torch.torch_programs import Net

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, words):
            loss = self.net(words)
            self.log("loss", loss, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.3)

    os.environ["LOCAL_RANK"] = os.environ["RANK"]
    model, strategy = Module(), DDPStrategy(process_group_backend=backend)
    options = {"accelerator": "cpu", "devices": 2, "max_epochs": 2, "default_root_dir": folder}
    data = torch.utils.data.DataLoader(torch.randint(50, (64,)), batch_size=8)
    lightning.Trainer(strategy=strategy, **options).fit(model, data)
    return torch.distributed.get_backend(), weights(model)


@pytest.mark.parametrize("program", [hugging_face, lightning])
def test_same_weights_as_over_gloo(program, tmp_path):
    [(_, expected), _] = run(program, 2, "gloo", str(tmp_path / "gloo"))
    assert run(program, 2, "bpcm", str(tmp_path / "bpcm")) == [["bpcm", expected]] * 2
