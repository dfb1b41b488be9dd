"""Traced torch modules against torch itself: outputs, gradients and running statistics."""

import jax
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from zoo_bridge.policies.sb3.graph import UntranslatableError
from zoo_bridge.policies.sb3.operations import Chance
from zoo_bridge.policies.sb3.tracing import trace
from zoo_bridge.policies.torch_state import as_array

SHAPE = (4, 6, 5)


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.scale = function, nn.Parameter(torch.randn(5))

    def forward(self, x):
        return self.function(x * self.scale)


def traced(module, x):
    def run(twin, recorder):
        return {"y": twin(recorder.input("x", x.detach()))}

    graph, tensors = trace(module, run)
    return graph, {name: as_array(one, in_32_bits=True).copy() for name, one in tensors.items()}


def in_place(x):
    y = x.clone()
    y += x
    y[:, 0] = x[:, 1].sin()
    y.view(len(y), -1)[:, ::3].mul_(-3)
    return functional.relu(y.mul_(2), inplace=True) - y / 3


def joined_and_split(x):
    a, b, c, d = x.unbind(1)
    parts = [torch.concatenate([a, b], 1), torch.cat([c, d], axis=2), torch.concat((a, d), dim=-1)]
    parts += [torch.hstack([a, b]), torch.dstack([b, c]), torch.column_stack([a[:, 0], b[:, 0, 0]])]
    parts += [*torch.tensor_split(x, 3, 1), *x.hsplit(2), *x.dsplit([1]), x.narrow(2, 1, 2)]
    parts += [x.roll(1, 2), x.repeat_interleave(2, 1), x[:, :1].expand(-1, 3, -1, -1), x[:, [2, 0]]]
    parts += [torch.vstack([a, b]).reshape(len(x), -1), x.unflatten(2, (2, 3)).mT]
    return torch.cat([part.flatten(1) for part in parts], 1)


def products(x):
    a = x.flatten(1, 2)
    parts = [torch.bmm(a.mT, a), torch.einsum("bchw,bdhw->bcd", x, x), x.max(1).values, x.amin(2)]
    parts += [x.masked_fill(x < 0, -torch.inf).exp().clamp(max=9), x.where(x > 0, 0.1 * x)]
    parts += [x.topk(2).values, x.topk(3, 1, largest=False).values]
    parts += [torch.max(x, -x / 2), functional.normalize(a, dim=-1), x.std(1), x.cumsum(-1)]
    parts += [torch.add(x, x.cos(), alpha=2), x / len(x), x.gather(1, x.argmax(1, keepdim=True))]
    return torch.cat([part.flatten(1) for part in parts], 1) / 10


class Tokens(nn.Module):
    def __init__(self, layer, call=lambda layer, tokens: layer(tokens)):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, x):
        return self.call(self.layer, x.flatten(1, 2).mT[:, :, :8] / 2)


def padded_attention(layer, tokens):
    hidden = tokens[..., 0] > tokens[..., 0].mean(1, keepdim=True)
    mixed, weights = layer(tokens, tokens, tokens, key_padding_mask=hidden)
    causal = functional.scaled_dot_product_attention(mixed, mixed, tokens, is_causal=True)
    return torch.cat([causal, weights], -1)


def transformer():
    layer = nn.TransformerEncoderLayer(8, 2, 6, dropout=0, batch_first=True)
    return Tokens(nn.TransformerEncoder(layer, 2))


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(SHAPE))

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
        return x - self.mean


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
    *(nn.LeakyReLU(0.2), nn.Mish(), nn.ReLU6(), nn.SELU(), nn.Sigmoid(), nn.SiLU()),
    *(nn.PReLU(4).requires_grad_(False), nn.Softplus(2), nn.Softsign(), nn.Tanh(), nn.Identity()),
]
MODULES = {
    "convolutions": lambda: nn.Sequential(
        nn.Conv2d(4, 4, (2, 3), padding="same", groups=2),
        nn.Conv2d(4, 3, 3, stride=2, padding=2, dilation=(2, 1), padding_mode="circular"),
        nn.ConvTranspose2d(3, 4, (3, 2), stride=2, padding=(1, 0), output_padding=1),
        nn.ConvTranspose2d(4, 6, 2, dilation=2, groups=2),
        nn.Flatten(2),
        nn.Conv1d(6, 2, 2, bias=False),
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
    "joining and splitting": lambda: Calling(joined_and_split),
    "products and masks": lambda: Calling(products),
    "attention": lambda: Tokens(nn.MultiheadAttention(8, 2, batch_first=True), padded_attention),
    "transformer": transformer,
    "transformer outside training": lambda: transformer().eval(),
    "GRU": lambda: Tokens(nn.GRU(8, 3, batch_first=True), lambda gru, x: gru(x)[0]),
    "LSTM": lambda: Tokens(nn.LSTM(8, 3, batch_first=True), lambda lstm, x: lstm(x)[1][0]),
    "a buffer that is assigned to": Centred,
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
    graph, weights = traced(module, torch.randn_like(x))
    expected = module(x)
    mix = torch.randn_like(expected)
    (expected * mix).sum().backward()

    def loss(trained, x):
        outputs, written = graph(weights | trained, {"x": x})
        return (outputs["y"] * mix.numpy()).sum(), (outputs["y"], written)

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
    x, before = torch.full((100, 100), 3.0), torch.get_rng_state()
    graph, _ = traced(nn.Dropout(0.25), x)
    assert torch.equal(torch.get_rng_state(), before)
    output = graph({}, {"x": x.numpy()}, Chance(jax.random.key(0)))[0]["y"]
    assert np.unique(output).tolist() == [0, 4]
    assert np.mean(output == 0) == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize("index", [-1, 3])
def test_an_index_that_torch_refuses_gives_no_number(index):
    graph, weights = traced(nn.Embedding(3, 2), torch.tensor([0, 2]))
    assert np.isnan(graph(weights, {"x": np.array([0, index])})[0]["y"]).all()


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x if x.mean() > 0 else -x, "value to Python"),
        (lambda x: torch.as_tensor(x.detach().numpy() + 1), "numpy"),
        (lambda x: x[x > 0], "mask"),
        (lambda x: x.sort().values, "sort"),
        (lambda x: x * np.random.random(), "NumPy's random generator"),
        (lambda x: x.reshape(3), "RuntimeError"),
    ],
)
def test_what_a_graph_could_get_wrong_is_refused(function, words):
    with pytest.raises(UntranslatableError, match=words):
        traced(Calling(function), torch.ones(2, *SHAPE))
