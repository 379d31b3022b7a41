"""Follow a layer's activations while it trains under DistributedDataParallel.

Run it with `torchrun --nproc-per-node 2 torch_distributed.py`. Run it again with more
`--steps`, and it resumes from its checkpoints.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist

# If torch imports this later by itself, it keeps the process group alive for good, and
# gloo's threads can then abort the process as it exits.
import torch.distributed.nn
from torch.nn.parallel import DistributedDataParallel

from anypca import PCA
from anypca.distributed import all_reduce


def batch(step, rank):
    """In place of a data loader: padded tokens, and the mask of the real ones."""
    generator = torch.Generator().manual_seed(1000 * step + rank)
    lengths = torch.randint(3, 20, (16, 1), generator=generator)
    return torch.randint(100, (16, 20), generator=generator), torch.arange(20) < lengths


def train(steps):
    rank, nn = dist.get_rank(), torch.nn
    network = nn.Sequential(nn.Embedding(100, 32), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 100))
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1)
    pca, first_step = PCA(4, sample_axes=(0, 1), half_life=1000), 0

    # Each rank keeps its own stream, so each has its own checkpoint.
    path = Path(f"rank{rank}.pt")
    if path.exists():
        checkpoint = torch.load(path, weights_only=True)
        network.load_state_dict(checkpoint["network"])
        pca.load_state_dict(checkpoint["pca"])
        print("Resuming at step", first_step := checkpoint["step"])

    def collect(module, inputs, activations):
        pca.partial_fit(activations, sample_weight=mask)

    network[2].register_forward_hook(collect)
    model = DistributedDataParallel(network)
    for step in range(first_step, steps):
        tokens, mask = batch(step, rank)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens)[mask], tokens[mask]).backward()
        optimizer.step()
        if (step + 1) % 4 == 0:
            state = {"network": network.state_dict(), "pca": pca.state_dict()}
            torch.save(state | {"step": step + 1}, path)
            whole = all_reduce(pca)  # `pca` still holds only this rank's tokens.
            print(whole.n_samples_, "tokens:", whole.explained_variance_ratio_)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    dist.init_process_group(
        "gloo",
        init_method=os.environ.get("INIT_METHOD", "env://"),
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
    )
    train(parser.parse_args().steps)
    dist.destroy_process_group()
