"""Trains a word-level LSTM language model with DDP, over Gloo and then over BPCM.

bpcm run -n 2 examples/language_model.py [--text FILE]
"""

import argparse
import re
import statistics
import time
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import bpcm.torch

VOCABULARY, BATCH, LENGTH = 8000, 4, 12


class LanguageModel(nn.Module):
    def __init__(self, vocabulary: int, width: int, layers: int = 1) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.lstm = nn.LSTM(width, width, layers, batch_first=True)
        self.decoder = nn.Linear(width, vocabulary)

    def forward(self, words: torch.Tensor) -> torch.Tensor:
        """The loss of predicting each word from those before it."""
        logits = self.decoder(self.lstm(self.embedding(words[:, :-1]))[0])
        return nn.functional.cross_entropy(logits.flatten(0, 1), words[:, 1:].flatten())


def encode(text: str) -> torch.Tensor:
    """Each word's number; 0 stands for the rare ones."""
    words = re.findall(r"\w+|[^\w\s]", text.lower())
    common = Counter(words).most_common(VOCABULARY - 1)
    numbers = {word: number for number, (word, _) in enumerate(common, 1)}
    return torch.tensor([numbers.get(word, 0) for word in words])


def train(corpus: torch.Tensor, over: str, steps: int, width: int, progress: Progress) -> list[str]:
    torch.manual_seed(0)
    model = DistributedDataParallel(LanguageModel(int(corpus.max()) + 1, width))
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3, fused=True)
    if over != "Gloo":
        # The one line that BPCM needs. Given the optimizer, it steps each bucket as it arrives.
        state = bpcm.torch.register(model, optimizer if "pipelined" in over else None)
        over += " (daemon)" if state.comm.has_daemon else " (embedded)"
    sampler = torch.Generator().manual_seed(dist.get_rank())
    task = progress.add_task(over, total=steps)
    losses, seconds = [], []
    for _ in range(steps):
        starts = torch.randint(len(corpus) - LENGTH, (BATCH, 1), generator=sampler)
        batch = corpus[starts + torch.arange(LENGTH + 1)]
        began = time.perf_counter()
        optimizer.zero_grad()
        loss = model(batch)
        loss.backward()
        optimizer.step()
        seconds.append(time.perf_counter() - began)
        losses.append(loss.item())
        recent = statistics.mean(losses[-20:])
        progress.update(task, advance=1, description=f"{over}: loss {recent:.2f}")
    return [over, f"{losses[0]:.4f}", f"{recent:.4f}", f"{statistics.median(seconds) * 1e3:.1f} ms"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="UTF-8 text; by default, Python's own help")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--pipelined", action="store_true", help="also with a pipelined optimizer")
    options = parser.parse_args()
    try:
        text = options.text.read_text("utf-8-sig") if options.text else " ".join(topics.values())
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {options.text}: {error}")
    corpus = encode(text)
    if len(corpus) <= LENGTH or min(options.steps, options.width) < 1:
        parser.error(f"training needs more than {LENGTH} words of text, a step and a width")

    dist.init_process_group("gloo")
    console = Console(quiet=dist.get_rank() != 0)
    table = Table("Gradients over", "First loss", "Final loss", "Step time")
    with Progress(console=console, refresh_per_second=4) as progress:
        for over in ("Gloo", "BPCM", *["BPCM, pipelined"] * options.pipelined):
            table.add_row(*train(corpus, over, options.steps, options.width, progress))
    console.print(table)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
