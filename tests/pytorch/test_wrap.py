"""What a wrapped module means under a trainer: its modes, its draws, the step's options, and what is refused."""

import copy
import random

import jax
import numpy as np
import optax
import pytest

import jaxpar
from jaxpar.pytorch import state_dict, wrap
from tests.pytorch.architectures import assert_same_step

torch = pytest.importorskip("torch")
F, nn = torch.nn.functional, torch.nn
pytestmark = pytest.mark.external

rng = np.random.default_rng(0)
DATA = {"x": rng.normal(size=(11, 3, 4, 4)).astype(np.float32), "label": rng.integers(0, 6, 11)}


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        ctx.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.factor * gradient * ctx.saved_tensors[0].cos(), None


class Net(nn.Module):
    """It has tied and frozen weights, a norm that is kept in eval mode, stopped gradients, and its own loss."""

    def __init__(self, rate=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.Dropout2d(rate))
        self.fixed, self.first, self.second = nn.BatchNorm1d(6).eval(), nn.Linear(6, 6), nn.Linear(6, 6)
        self.second.weight, self.rate = self.first.weight, rate
        self.first.bias.requires_grad = False
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, label=None):
        y = self.fixed(F.adaptive_avg_pool2d(self.blocks(x), 1).squeeze())
        with torch.no_grad():
            target = self.second(y)
            self.calls += self.training
        y = F.dropout(self.first(y), self.rate, self.training) + target * y.detach() + Reversed.apply(y, 0.5)
        if self.training and self.rate:  # Stochastic depth.
            y = y * y.new_empty(y.shape[0], 1).bernoulli_(1 - self.rate)
        logits = self.second(y)
        return {"logits": logits, "loss": None if label is None else F.cross_entropy(logits, label)}


def per_row(model, batch):
    return optax.softmax_cross_entropy_with_integer_labels(model(batch["x"])["logits"], batch["label"])


def trained(model, loss=per_row, **options):
    trainer = jaxpar.Trainer(model, optax.sgd(0.1), loss, batch_size=8, quiet=True, **options)
    trainer.fit(DATA, epochs=1, shuffle=False)
    return trainer


def assert_close(found, expected, atol=1e-5):
    assert list(found) == list(expected)
    for name, tensor in found.items():
        torch.testing.assert_close(tensor, expected[name], atol=atol, rtol=0, msg=name)


@pytest.fixture(scope="module")
def steady():
    """A wrapped module, and what two steps of PyTorch make of it."""
    module = copy.deepcopy(start := Net())
    for rows in (slice(8), slice(8, None)):
        module.zero_grad()
        module(**{name: torch.tensor(x[rows]) for name, x in DATA.items()})["loss"].backward()
        torch.optim.SGD(module.parameters(), 0.1).step()
    return wrap(start), module


def test_two_steps_and_the_predictions_are_those_of_pytorch(steady):
    model, module = steady
    trainer = trained(model, lambda model, batch: model(**batch)["loss"], devices=3)
    assert_close(state_dict(trainer.model), module.state_dict())
    (fresh := Net()).load_state_dict(state_dict(trainer.model))
    found = trainer.predict(DATA, lambda model, batch: model(batch["x"])["logits"])
    np.testing.assert_allclose(found, fresh.eval()(torch.tensor(DATA["x"]))["logits"].detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "atol"),
    [
        ({"strategy": "pmap", "devices": 8}, 1e-5),
        ({"strategy": "fsdp", "devices": 2, "remat": "blocks", "ema": jaxpar.Ema(0.5)}, 1e-5),
        ({"precision": "bfloat16", "devices": 2}, 0.03),
        ({"precision": "float64", "devices": 1}, 1e-5),
    ],
)
def test_options_of_the_step(steady, options, atol):
    trainer = trained(steady[0], **options)
    assert_close(state_dict(trainer.model), steady[1].state_dict(), atol)
    text = str(trainer.train_step.trace(trainer.state, next(trainer.batches(DATA))).jaxpr) if atol > 1e-5 else "bf16"
    assert "bf16" in text


def test_draws_belong_to_their_rows_so_a_resumed_exact_run_has_the_same_bits(steady, tmp_path):
    model, exact = wrap(Net(0.3)), {"exact": jaxpar.Exact(4)}
    whole = state_dict(trained(model, devices=4, **exact).model)
    first = jaxpar.Trainer(model, optax.sgd(0.1), per_row, batch_size=8, devices=1, out=tmp_path, quiet=True, **exact)
    first.fit(DATA, steps=1, shuffle=False)
    assert_close(state_dict(trained(model, devices=4, out=tmp_path, **exact).model), whole, 0)
    assert (whole["first.weight"] - steady[1].first.weight).abs().max() > 1e-3
    assert jaxpar.check(model, per_row, DATA, batch_size=8, devices=3).ok


@pytest.mark.parametrize("name", ["gpt2", "t5", "lstm"])
def test_a_step_of_an_unedited_architecture(name):
    assert_same_step(name, devices=[3])


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight, self.count = function, nn.Parameter(torch.ones(3)), 0
        self.register_buffer("seen", torch.ones(3))

    def forward(self, x):
        return self.function(self, x * self.weight)


def counting(self, x):
    self.count += 1
    return x * self.count


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda _, x: x if x.sum() > 0 else -x, r"traced at \S*test_wrap.py:\d+ .*choose with torch.where"),
        (lambda _, x: x.nonzero().sum() + x.lgamma(), r"- nonzero at \S*test_wrap.py:\d+ .*\n- lgamma at "),
        (lambda _, x: x[x > 0].sort()[0], r"sort at \S*test_wrap.py:\d+ .*takes x\[mask\]"),
        (lambda _, x: x * random.random(), r"test_wrap.py:\d+ .*changes whenever Python runs it"),
        (lambda _, x: x * np.random.rand(), r"test_wrap.py:\d+ \(`\(lambda _, x: x \* np.random"),
        (counting, "changes the Python number count"),
        (lambda _, x: x + torch.compiler.is_exporting(), r"output 0 is .* in jaxpar, but .* in PyTorch"),
    ],
)
def test_what_cannot_be_right_is_refused(function, message, capfd):
    with pytest.raises(jaxpar.InputError, match=message):
        jax.eval_shape(wrap(Calls(function)), np.ones((2, 3), np.float32))
    assert "def forward" not in capfd.readouterr().err


def in_a_loop(body, x):
    return torch.while_loop(lambda step, x: step < 3, lambda step, x: (step + 1, body(x)), (torch.tensor(0), x))[1]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda _, x: sum(x for _ in range(10**9)), r"repeats \S*test_wrap.py:\d+ .* more than 200 times"),
        (lambda _, x: in_a_loop(torch.sin, x), "No gradient passes"),
        (lambda _, x: x * in_a_loop(torch.rand_like, x.detach()), "rand_like at .*Draw before the loop"),
        (lambda _, x: x * in_a_loop(torch.lgamma, x.detach()), "- lgamma at a line inside of torch.while_loop"),
    ],
)
def test_loops_that_cannot_be_run_are_refused(function, message):
    with pytest.raises(jaxpar.InputError, match=message):
        jax.grad(lambda x: wrap(Calls(function))(x).sum())(np.ones((2, 3), np.float32))


def test_a_loop_may_choose_by_values_that_learn():
    def chosen(_, x):
        return x.gather(1, in_a_loop(lambda y: (y * 3).cos(), x).argmax(1, keepdim=True))

    module, x = Calls(chosen), rng.normal(size=(5, 3)).astype(np.float32)
    trainer = jaxpar.Trainer(wrap(module), optax.sgd(1), lambda model, x: model(x)[:, 0], batch_size=5, devices=3)
    trainer.fit(x, epochs=1)
    places = np.cos(3 * np.cos(3 * np.cos(3 * x))).argmax(1)
    np.testing.assert_allclose(state_dict(trainer.model)["weight"], 1 - (x * np.eye(3)[places]).mean(0), atol=1e-6)


def test_many_layers_are_no_long_loop():
    model = wrap(nn.Sequential(*(nn.Hardtanh(-n, n) for n in range(203, 1, -1))))
    np.testing.assert_array_equal(model(np.array([[-5, 1, 5]], np.float32)), [[-2, 1, 2]])


def test_a_loss_module_of_its_own(steady):
    criterion = wrap(nn.CrossEntropyLoss())
    trainer = trained(steady[0], lambda model, batch: criterion(model(batch["x"])["logits"], batch["label"]), devices=3)
    assert_close(state_dict(trainer.model), steady[1].state_dict())


def test_a_large_output_is_compared_too():
    module = Calls(lambda _, x: x.repeat(1, 10**6) + torch.compiler.is_exporting() * torch.arange(3 * 10**6) // 10**6)
    with pytest.raises(jaxpar.InputError, match=r"output 0 is .* in jaxpar"):
        jax.eval_shape(wrap(module), np.ones((2, 3), np.float32))


def test_each_channel_of_a_large_output_is_compared():
    module = Calls(lambda _, x: x.repeat(600_000, 1) + torch.compiler.is_exporting() * torch.tensor([0, 1, 0]))
    with pytest.raises(jaxpar.InputError, match=r"output 0 is .* in jaxpar"):
        jax.eval_shape(wrap(module), np.ones((2, 3), np.float32))


def test_a_strided_convolution_of_single_pixels():
    module = nn.Sequential(nn.Conv2d(3, 5, 1, (2, 3)), nn.Flatten(2), nn.Conv1d(5, 2, 1, 2, bias=False), nn.Flatten())
    trainer = trained(wrap(module), lambda model, batch: model(batch["x"]) ** 2, devices=3)
    for rows in torch.tensor(DATA["x"]).split(8):
        module.zero_grad()
        module(rows).square().mean().backward()
        torch.optim.SGD(module.parameters(), 0.1).step()
    assert_close(state_dict(trainer.model), module.state_dict())


def test_a_module_may_use_autocast():
    def in_16_bits(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return (x @ torch.linspace(-1, 1, 90).reshape(3, 30) @ torch.linspace(1, 2, 90).reshape(30, 3)).float()

    module, x = Calls(in_16_bits), rng.normal(size=(4, 3)).astype(np.float32)
    np.testing.assert_allclose(wrap(module)(x), module(torch.tensor(x)).detach(), atol=0.3)
