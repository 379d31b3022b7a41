"""Stream a small transformer's masked activations from a hook, whiten and export."""

import torch

from anypca import PCA
from anypca.nn import Projection

torch.manual_seed(0)
embedding = torch.nn.Embedding(100, 32)
layer = torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval()


def sentences(count):
    """Batches of tokens, each padded to its longest sentence, with their masks."""
    for _ in range(count):
        lengths = torch.randint(3, 20, (16, 1))
        mask = torch.arange(int(lengths.max())) < lengths
        yield torch.randint(100, mask.shape), mask


# Stream
pca = PCA(8, sample_axes=(0, 1))


def collect(module, inputs, options, output):
    pca.partial_fit(output, sample_weight=~options["src_key_padding_mask"])


with torch.no_grad(), layer.register_forward_hook(collect, with_kwargs=True):
    for tokens, mask in sentences(50):
        layer(embedding(tokens), src_key_padding_mask=~mask)

# Checkpoint
torch.save({"layer": layer.state_dict(), "pca": pca.state_dict()}, "checkpoint.pt")
pca = PCA().load_state_dict(torch.load("checkpoint.pt", weights_only=True)["pca"])

# Whiten and export
whitener = pca.refit(n_components=None, whiten="zca", whiten_ridge=1e-4)
torch.save(whitener.as_torch_module().state_dict(), "whitener.pt")

module = Projection.from_state_dict(torch.load("whitener.pt"))
sizes = {"x": {0: torch.export.Dim("batch"), 1: torch.export.Dim("token")}}
exported = torch.export.export(module, (torch.ones(2, 5, 32),), dynamic_shapes=sizes)
print(f"{pca.n_samples_} tokens of {pca.n_features_in_} features")
