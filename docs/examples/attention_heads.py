"""Follow the keys of every head of an attention layer, in one state."""

import torch

from anypca import functional as F

HEADS, WIDTH = 4, 16
torch.manual_seed(0)
embedding = torch.nn.Embedding(1000, HEADS * WIDTH)
attention = torch.nn.MultiheadAttention(HEADS * WIDTH, HEADS, batch_first=True)


def keys_of(tokens):
    """The keys of a batch, as a stack of shape (heads, tokens, width)."""
    weight, bias = attention.in_proj_weight.chunk(3)[1], attention.in_proj_bias.chunk(3)[1]
    keys = torch.nn.functional.linear(embedding(tokens.flatten()), weight, bias)
    return keys.unflatten(-1, (HEADS, WIDTH)).transpose(0, 1)


# In place of a data loader. Token 0 is padding.
batches = torch.randint(1000, (20, 8, 32)) * (torch.arange(32) < torch.randint(32, (20, 8, 1)))

state = F.moments(torch.empty(HEADS, 0, WIDTH))
for tokens in batches:
    new = F.moments(keys_of(tokens), sample_weight=tokens.flatten() != 0)
    state = F.merge(state, new, decay=0.9)  # Neither call waits for the device.

model = F.solve(state, 4)
for head, shares in enumerate(model.explained_variance_ratio):
    print(f"Head {head}: 4 of {WIDTH} directions hold {shares.sum():.0%} of the variance")
