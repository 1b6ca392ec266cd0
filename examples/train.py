"""Pre-train a tiny language model on the bundled text, in plain PyTorch.

This script knows nothing of sparsecal. To calibrate its model as it trains, run

    sparsecal run --sparsity 0.5 -o runs/b examples/train.py --steps 500
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn

TEXT = Path(__file__).parents[1] / "calibration_data" / "texts" / "calibration.txt"
# The model sees this many tokens at once. Each byte of the text is one token.
CONTEXT = 64


class Block(nn.Module):
    """A transformer block: causal attention, and then an MLP with a squared ReLU."""

    def __init__(self, hidden_size: int, heads: int = 4) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.RMSNorm(hidden_size), nn.RMSNorm(hidden_size)
        self.qkv_proj = nn.Linear(hidden_size, 3 * hidden_size)
        self.o_proj = nn.Linear(hidden_size, hidden_size)
        self.up_proj = nn.Linear(hidden_size, 4 * hidden_size)
        self.down_proj = nn.Linear(4 * hidden_size, hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv_proj(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        queries, keys, values = qkv.permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        x = x + self.o_proj(attended.transpose(1, 2).flatten(2))
        return x + self.down_proj(self.up_proj(self.mlp_norm(x)).relu().square())


class TinyGPT(nn.Module):
    """A language model that maps token ids [batch, tokens] to logits [batch, tokens, 256]."""

    def __init__(self, hidden_size: int = 64, blocks: int = 4) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, hidden_size)
        self.positions = nn.Embedding(CONTEXT, hidden_size)
        self.blocks = nn.Sequential(*(Block(hidden_size) for _ in range(blocks)))
        self.norm = nn.RMSNorm(hidden_size)
        self.lm_head = nn.Linear(hidden_size, 256)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embedding(ids) + self.positions.weight[: ids.shape[1]]
        return self.lm_head(self.norm(self.blocks(x)))


def loss_on_random_batch(model: nn.Module, text: bytes, batch_size: int = 16) -> Tensor:
    """Compute the next-token loss on windows from random places in the text."""
    starts = torch.randint(len(text) - CONTEXT, (batch_size,)).tolist()
    ids = torch.tensor([list(text[start : start + CONTEXT + 1]) for start in starts])
    return nn.functional.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())


def main() -> None:
    parser = argparse.ArgumentParser(description="Pre-train a tiny language model.")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--lr", type=float, default=3e-3)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    model, text = TinyGPT(), TEXT.read_bytes()
    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.lr)
    for step in range(1, arguments.steps + 1):
        loss = loss_on_random_batch(model, text)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.2f}")


if __name__ == "__main__":
    main()
