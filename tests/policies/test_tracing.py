"""Traced torch modules against torch itself: outputs, gradients and running statistics."""

import jax
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from zoo_bridge.policies.sb3.architecture import UntranslatableError
from zoo_bridge.policies.sb3.tracing import trace
from zoo_bridge.policies.torch_state import as_array

SHAPE = (4, 6, 5)


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.scale = function, nn.Parameter(torch.randn(5))

    def forward(self, x):
        return self.function(x * self.scale)


def in_place(x):
    y = x.clone()
    y += x
    return functional.relu(y.mul_(2), inplace=True) - y / 3


def shapes(x):
    left, right = x.view(x.size(0), 2, -1).transpose(1, 2).chunk(2, dim=2)
    parts = [left.squeeze(-1), right[..., 0], x[:, 1:, ::2, None].flatten(1), x.mean((2, 3))]
    parts += [
        torch.stack(x.split([1, 3], 1)[1].split(1, 1), 1).amax(dim=-1).flip(dims=[1]).flatten(1)
    ]
    return torch.cat(parts, dim=1)


def arithmetic(x):
    y = (1 - x).clamp(-1, 2) ** 2 + 2 / (x.abs() + 1) - torch.arange(5) * np.float32(0.5)
    return torch.where(x > 0, y.softmax(1), -y.detach()) @ torch.ones(5, 2)


ACTIVATIONS = [
    *(
        nn.CELU(0.5),
        nn.ELU(2),
        nn.GELU("tanh"),
        nn.Hardsigmoid(),
        nn.Hardswish(),
        nn.Hardtanh(-2, 1),
    ),
    *(nn.LeakyReLU(0.2), nn.Mish(), nn.PReLU(4), nn.ReLU6(), nn.SELU(), nn.Sigmoid(), nn.SiLU()),
    *(nn.Softplus(2), nn.Softsign(), nn.Tanh(), nn.Identity()),
]
MODULES = {
    "convolutions": lambda: nn.Sequential(
        nn.Conv2d(4, 4, (2, 3), padding="same", groups=2),
        nn.Conv2d(4, 3, 3, stride=2, padding=2, dilation=(2, 1), padding_mode="circular"),
        nn.Flatten(2),
        nn.Conv1d(3, 2, 2, bias=False),
    ),
    "pooling": lambda: nn.Sequential(
        nn.MaxPool2d(2, 1, 1),
        nn.AvgPool2d(3, 1, 1),
        nn.AvgPool2d(2, 1, 1, count_include_pad=False),
        nn.AdaptiveAvgPool2d((5, 3)),
        nn.AdaptiveMaxPool2d(2),
    ),
    "normalization": lambda: nn.Sequential(
        nn.BatchNorm2d(4, momentum=0.3),
        nn.InstanceNorm2d(4, affine=True),
        nn.GroupNorm(2, 4),
        nn.LayerNorm([6, 5]),
        nn.RMSNorm(5),
        nn.BatchNorm2d(4).eval(),
        nn.Dropout().eval(),
    ),
    "activations": lambda: Calling(lambda x: torch.cat([one(x) for one in ACTIVATIONS], 1)),
    "in place": lambda: Calling(in_place),
    "shapes": lambda: Calling(shapes),
    "arithmetic": lambda: Calling(arithmetic),
    "embedding": lambda: Embedding(5, 2, padding_idx=1),
}


class Embedding(nn.Embedding):
    def forward(self, x):
        return super().forward(x.abs().clamp(max=4).long()) * x.unsqueeze(-1)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", MODULES)
def test_a_graph_computes_what_torch_does(name):
    torch.manual_seed(0)
    module, x = MODULES[name](), (2 * torch.randn(7, *SHAPE)).requires_grad_()
    for parameter in module.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    graph, tensors = trace(lambda x: [module(x)], module, [SHAPE], "constant")
    weights = {name: as_array(tensor).copy() for name, tensor in tensors.items()}
    expected = module(x)
    mix = torch.randn_like(expected)
    (expected * mix).sum().backward()

    def loss(trained, x):
        (output,), written = graph(weights | trained, [x])
        return (output * mix.numpy()).sum(), (output, written)

    trained = {name: weights[name] for name, _ in module.named_parameters()}
    gradients, (output, written) = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(
        trained, as_array(x)
    )
    pairs = [(output, expected), (gradients[1], x.grad)]
    pairs += [(gradients[0][name], one.grad) for name, one in module.named_parameters()]
    pairs += [((weights | written).get(name, 0), one) for name, one in module.named_buffers()]
    for got, wanted in pairs:
        np.testing.assert_allclose(got, as_array(wanted), rtol=1e-4, atol=1e-4)


def test_dropout_drops_its_share_and_leaves_torchs_generator_alone():
    module, before = nn.Dropout(0.25), torch.get_rng_state()
    graph, _ = trace(lambda x: [module(x)], module, [(100,)], "constant")
    assert torch.equal(torch.get_rng_state(), before)
    (output,), _ = graph({}, [np.full((100, 100), 3.0)], jax.random.key(0))
    assert np.unique(output).tolist() == [0, 4]
    assert np.mean(output == 0) == pytest.approx(0.25, abs=0.02)


def through_a_view(x):
    x.view(-1).relu_()
    return x


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x if x.mean(1).amax((0, 1, 2)) > 0 else -x, "bool"),
        (lambda x: torch.as_tensor(x.numpy() + 1), "numpy"),
        (lambda x: x / len(x), "size of the batch"),
        (lambda x: x + torch.randn(5), "chance"),
        (lambda x: functional.max_pool2d(x, 2, ceil_mode=True), "ceil_mode"),
        (lambda x: torch.add(x, x, alpha=2), "setting"),
        (through_a_view, "view"),
    ],
)
def test_what_a_graph_could_get_wrong_is_refused(function, words):
    module = Calling(function)
    with pytest.raises(UntranslatableError, match=words):
        trace(lambda x: [module(x)], module, [SHAPE], "constant")
