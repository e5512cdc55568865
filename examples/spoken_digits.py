"""Trains an LSTM to recognise spoken digits, with K-step averaging or with DDP.

bpcm run -n 4 examples/spoken_digits.py --data DIR

DIR holds the Free Spoken Digit Dataset (github.com/Jakobovski/free-spoken-digit-dataset, by its
contributors, CC BY-SA 4.0), as DIGIT_SPEAKER_INDEX.wav. Indices 0 to 4 are its test set.
"""

import argparse
import re
import time
import wave
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

import bpcm.torch

FRAMES, BANDS, BATCH = 16, 32, 16


class Recogniser(nn.Module):
    def __init__(self, width: int = 192) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(BANDS)
        self.lstm = nn.LSTM(BANDS, width, batch_first=True)
        self.digits = nn.Linear(width, 10)

    def forward(self, spectra: Tensor) -> Tensor:
        return self.digits(self.lstm(self.norm(spectra).transpose(1, 2))[0].mean(1))


def spectrum(path: Path) -> Tensor:
    """Log energy by band and frame, stretched to one length."""
    with wave.open(str(path)) as file:
        if (file.getsampwidth(), file.getnchannels()) != (2, 1):
            raise wave.Error(f"{path} is not mono with 16 bits")
        data = bytearray(file.readframes(file.getnframes()).ljust(512, b"\0"))
    samples = torch.frombuffer(data, dtype=torch.int16).float()
    energy = samples.stft(256, 64, window=torch.hann_window(256), return_complex=True).abs().log1p()
    return nn.functional.adaptive_avg_pool2d((energy - energy.mean())[None], (BANDS, FRAMES))[0]


def load(folder: Path) -> list[tuple[Tensor, Tensor]]:
    """Spectra and digits: this rank's part of the training set, and the test set."""
    named = ((re.fullmatch(r"(\d)_.+_(\d+)", p.stem), p) for p in sorted(folder.rglob("*.wav")))
    found = [(int(name[2]) < 5, int(name[1]), path) for name, path in named if name]
    training, test = ([each for each in found if each[0] == tests] for tests in (False, True))
    if len(training) < BATCH * dist.get_world_size() or not test:
        raise wave.Error(f"{folder} has too few recordings named like 7_anna_12.wav")
    share = len(training) // dist.get_world_size()  # DDP needs equal parts
    parts = training[dist.get_rank() :: dist.get_world_size()][:share], test
    return [
        (torch.stack([spectrum(path) for *_, path in part]), torch.tensor([d for _, d, _ in part]))
        for part in parts
    ]


def train(
    data: list[tuple[Tensor, Tensor]], method: str, k: int, epochs: int, seed: int
) -> list[tuple[float, float]]:
    """After each epoch: the seconds of training so far, and the test accuracy."""
    (spectra, digits), test = data
    torch.manual_seed(seed)
    model = trained = Recogniser()
    if method == "ddp":
        trained = nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
        bpcm.torch.register(trained)
    else:
        options = {"overlap": method == "overlap", "adaptive": method == "adaptive"}
        averager = bpcm.torch.KStepAverager(model, k, **options)
    steps = len(digits) // BATCH
    optimizer = torch.optim.Adam(model.parameters(), 5e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * steps)
    torch.manual_seed(1000 * seed + dist.get_rank())
    seconds, curve = 0.0, []
    for _ in range(epochs):
        dist.barrier()
        began = time.perf_counter()
        for batch in torch.randperm(len(digits))[: steps * BATCH].view(steps, BATCH):
            optimizer.zero_grad()
            nn.functional.cross_entropy(trained(spectra[batch]), digits[batch]).backward()
            optimizer.step()
            schedule.step()
            if method != "ddp":
                averager.step()
        if method != "ddp":
            averager.finish()
        seconds += time.perf_counter() - began
        if dist.get_rank() == 0:
            with torch.no_grad():
                right = model.eval()(test[0]).argmax(1) == test[1]
            model.train()
            curve.append((seconds, right.double().mean().item()))
            print(f"{seconds:6.1f} s: {curve[-1][1]:.1%} of the test set", flush=True)
    return curve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    parser.add_argument(
        "--method", choices=["kstep", "overlap", "adaptive", "ddp"], default="kstep"
    )
    parser.add_argument("--k", type=int, default=8)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    dist.init_process_group("gloo")
    try:
        data = load(options.data)
    except (OSError, EOFError, wave.Error) as error:
        parser.error(f"cannot read the recordings: {str(error) or 'a file is cut short'}")
    train(data, options.method, options.k, options.epochs, options.seed)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
