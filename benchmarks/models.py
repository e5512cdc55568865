"""Models to train, each with a small batch. A model's forward pass gives its loss."""

import torch
from torch import nn

from examples.language_model import LanguageModel


def normed(inputs, outputs, size, stride=1):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        layers = normed(inputs, width, 1), nn.ReLU(), normed(width, width, 3, stride), nn.ReLU()
        self.layers = nn.Sequential(*layers, normed(width, 4 * width, 1))
        self.shortcut = (
            nn.Identity() if inputs == 4 * width else normed(inputs, 4 * width, 1, stride)
        )

    def forward(self, x):
        return (self.layers(x) + self.shortcut(x)).relu()


class ResNet50(nn.Sequential):
    def __init__(self):
        layers, inputs = [normed(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
        for width, count in ((64, 3), (128, 4), (256, 6), (512, 3)):
            for index in range(count):
                layers.append(Bottleneck(inputs, width, 2 if width > 64 and not index else 1))
                inputs = 4 * width
        super().__init__(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))

    def forward(self, images):
        return -super().forward(images).log_softmax(1)[:, 0].mean()


class Transformer(nn.Module):
    """Of GPT-2's size, with its tied embedding."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50_257, 768), nn.Embedding(1024, 768)
        nn.init.normal_(self.words.weight, std=0.02)
        block = {"dropout": 0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(768, 12, 3072, **block) for _ in range(12)
        )
        self.norm = nn.LayerNorm(768)

    def forward(self, words):
        x = self.words(words) + self.places.weight[: words.shape[1]]
        mask = nn.Transformer.generate_square_subsequent_mask(words.shape[1], x.device)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        logits = self.norm(x) @ self.words.weight.T
        return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), words[:, 1:].flatten())


class Linears(nn.Sequential):
    def __init__(self):
        super().__init__(*(nn.Linear(1024, 1024) for _ in range(20)))

    def forward(self, x):
        return super().forward(x).square().mean()


#: Each makes the model, and a batch of this many times the smallest.
MODELS = {
    "LSTM": lambda n=1: (LanguageModel(16_000, 512, 2), torch.randint(16_000, (2 * n, 9))),
    "ResNet-50": lambda n=1: (ResNet50(), torch.randn(2 * n, 3, 112, 112)),
    "GPT-2-sized": lambda n=1: (Transformer(), torch.randint(50_257, (n, 32))),
    "20 equal linear layers": lambda n=1: (Linears(), torch.randn(8 * n, 1024)),
}
