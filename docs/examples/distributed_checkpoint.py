"""Keep a stream in a torch.distributed.checkpoint, and resume on any number of ranks."""

import io

import torch

from anypca.distributed import all_reduce


class StatefulPCA:
    """Pass `{"pca": StatefulPCA(pca)}` to the checkpoint's `save` and `load`."""

    def __init__(self, pca):
        self.pca = pca

    def state_dict(self):
        # The checkpoint keeps one rank's copy, so that must hold every rank's rows. It loads into
        # a template, which bytes fit whatever their length.
        torch.save(all_reduce(self.pca).state_dict(), file := io.BytesIO())
        return {"bytes": file.getvalue()}

    def load_state_dict(self, state):
        self.pca.load_state_dict(torch.load(io.BytesIO(state["bytes"]), weights_only=True))
