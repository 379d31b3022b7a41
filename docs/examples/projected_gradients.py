"""Train a network with its gradients projected on a few directions, which are refreshed."""

import torch

from anypca import functional as F

torch.manual_seed(0)
inputs = torch.randn(512, 64) / torch.arange(1, 65)
targets = torch.sin(inputs @ torch.randn(64, 32))
net = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.Tanh(), torch.nn.Linear(128, 32))
layers, bases, momenta, losses = [net[0], net[2]], {}, {}, []

for _ in range(200):
    net.zero_grad()
    loss = torch.nn.functional.mse_loss(net(inputs), targets)
    loss.backward()
    losses.append(loss.item())
    for layer in layers:
        gradient, old = layer.weight.grad, bases.get(layer)
        if old is None:
            basis, momentum = F.fit(gradient, 8, center=False, tol=0.1), 0
        else:
            basis = F.refresh(old, gradient, center=False)
            momentum = momenta[layer] @ (old.components @ basis.components.T)
        # The momentum has 8 columns, however many the weight has.
        bases[layer], momenta[layer] = basis, 0.9 * momentum + F.transform(basis, gradient)
        layer.weight.data -= 0.5 * F.inverse_transform(basis, momenta[layer])

print(f"The loss fell from {losses[0]:.3f} to {losses[-1]:.3f}")
