"""Each translated operation alone against PyTorch: its values, its type and its gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import jaxpar

torch = pytest.importorskip("torch")
F, nn = torch.nn.functional, torch.nn
pytestmark = pytest.mark.external

# Expressions of `x`, [3, 4, 6, 6], with zeros and ties; of `p`, from 0.1 to 0.9; and of integers `i` below 4.
UNARY = (
    "sin cos tan sinh cosh tanh exp expm1 floor ceil trunc sign round atan asinh abs neg erf sigmoid relu isnan isinf"
)
GROUPS = {
    "unary": [f"x.{name}()" for name in UNARY.split()]
    + [
        f"p.{name}()"
        for name in ("log", "log2", "log10", "log1p", "sqrt", "rsqrt", "reciprocal", "asin", "acos", "atanh")
    ]
    + [
        "(1 + p).acosh()",
        "x.detach() * x",
        "x.clone()[...]",
        "x.long()",
        "i.float()",
        "torch.tensor([1.0, 2]) * x[..., :2]",
    ],
    "complex": [
        "torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (3, 2))) * torch.polar(p, x)[..., :3].conj())",
        "torch.complex(x, p).abs() + (torch.complex(p, x) ** 2).imag + torch.complex(x, p).norm(dim=1, keepdim=True)",
        "x.unfold(1, 2, 2).sum(1) + x.unfold(-1, 2, 1).mean()",
        "torch.stft(p.flatten(1), 8, window=torch.hann_window(8), return_complex=True).real",
        *(
            f"torch.view_as_real(torch.fft.{name}(x, norm={norm!r}))"
            for name, norm in (("rfft2", None), ("fft", "ortho"), ("ifftn", None), ("fft2", "forward"))
        ),
        "torch.fft.ifft(torch.complex(x, p), dim=1).imag + torch.fft.fft(torch.complex(x, p), norm='forward').real",
        "torch.fft.irfft2(torch.fft.rfft2(x) * torch.fft.rfft2(p))",
        "torch.fft.irfft(torch.fft.rfft(x, 5) * 2, 5, norm='ortho')",
    ],
    "activations": [
        f"F.{name}(60 * x)"
        for name in ("leaky_relu", "elu", "selu", "gelu", "silu", "mish", "softplus", "logsigmoid", "relu6")
    ]
    + [
        "F.gelu(x, approximate='tanh')",
        "F.hardtanh(x)",
        "F.hardswish(x) + F.hardsigmoid(x)",
        "F.glu(x)",
        "x.softmax(1)",
        "x.log_softmax(-1)",
    ],
    "binary": [
        f"torch.{name}(x, p)"
        for name in ("atan2", "maximum", "minimum", "fmod", "remainder", "logaddexp", "div", "mul")
    ]
    + [f"torch.{name}(x, 0)" for name in ("eq", "ne", "lt", "le", "gt", "ge")]
    + [f"torch.{kind}_{name}(i, i > 1)" for kind in ("logical", "bitwise") for name in ("and", "or", "xor")]
    + [
        "~(x > 0)",
        "i.logical_not()",
        "x.add(p, alpha=2)",
        "1 - x.sub(p, alpha=3)",
        "x**2.0 + p**x + 2**x",
        "(i - 2) // 3",
        "i / 3",
    ]
    + [
        "(i - 3).div(2, rounding_mode='trunc')",
        "x.clamp(0, 1)",
        "x.clamp(max=p)",
        "x.clamp(min=p.round() + p - p.detach())",
        "torch.where(x > 0, x, p)",
        "x.masked_fill(i > 1, -1e9)",
    ],
    "shapes": [
        *(
            "x.flatten(1).t()",
            "x[:, None].expand(-1, 2, -1, -1, -1)",
            "x.repeat(1, 2, 1, 1)",
            "x[:, :1].squeeze()",
            "x.flip(1, 2)",
        ),
        *(
            "x.roll((1, -2), (2, 3))",
            "x.diagonal(1, 2, 3)",
            "torch.cat([x, p], 2)",
            "x.split([1, 3], 1)[1]",
            "x[:, -1, 1:-1:2]",
        ),
        *(
            "F.pad(x, (1, -1, 2, 0), value=3.0)",
            "F.pad(x, (1, 2, 2, 1), mode='reflect')",
            "x.tril()",
            "F.unfold(x, 2)",
            "F.pixel_shuffle(x, 2)",
        ),
        *("torch.arange(1, 7) * x", "torch.full((2,), 3) + torch.ones_like(i[..., :2])", "x.new_empty(6).fill_(2) * x"),
        *(
            "put(x, (slice(None), 1), p[:, 0])",
            "put(x, (..., slice(1, 5, 2)), 2.0)",
            "put(x, (..., slice(-2, None)), p[..., :2])",
        ),
    ],
    "indices": [
        *(
            "x[:, i[0, 0, 0]]",
            "x[i[0, 0] % 3, :, i[0, 1]]",
            "x.index_select(2, i[0, 0, 0])",
            "x.gather(1, i[:2, :2])",
            "F.one_hot(i, 4)",
        ),
        *(
            "x.scatter(1, i[:, :1], p[:, :1])",
            "x.scatter(1, i, 2.0)",
            "x.scatter_add(1, i, p)",
            "x.scatter_reduce(1, i[:, :1], p[:, :1], 'amax')",
        ),
        *(
            "x.index_add(2, i[0, 0, 0], p)",
            "put(x, x > 0, 2.0)",
            "put(x, m := x > 0, p[m] * 2)",
            "x[x > 0].log().mean()",
            "x[i[:, 0, 0, 0] > 1].sum()",
        ),
        "F.embedding(i, x.flatten(2)[0], padding_idx=1)",
    ],
    "reductions": [
        f"x.{name}(2)"
        for name in ("sum", "mean", "amax", "amin", "argmax", "argmin", "logsumexp", "var", "std", "cumsum", "norm")
    ]
    + [
        "x.max()",
        "x.min(p)",
        "x.max(1, True)[0]",
        "x.min(-1)[0]",
        "x.min(-1)[1]",
        "(x > 0).any(1)",
        "(x > -1).all(-1)",
        "p.prod(1)",
        "p.cumprod(1)",
    ]
    + [
        "x.var((1, 2), unbiased=False, keepdim=True)",
        "F.normalize(x * (i[..., :1] > 0), dim=-1) * 1e-6",
        "x.norm(1, 1)",
        "(i > 1).sum()",
        "i.float().histc(4, 0, 3)",
    ]
    + [
        "x.sort(dim=1, descending=True, stable=True)[1]",
        "p.sort()[0]",
        "p.topk(2, 1, largest=False)[0]",
        "torch.cdist(x[0], p[0])",
    ],
    "losses": [
        *(
            "F.binary_cross_entropy(p, (i > 1).float())",
            "F.binary_cross_entropy_with_logits(x, p, p, reduction='none', pos_weight=p[0].detach())".replace(
                "p, p,", "p, p.detach(),"
            ),
        ),
        *(
            "F.cross_entropy(x, i[:, 0], ignore_index=1, label_smoothing=0.1)",
            "F.mse_loss(x, p)",
            "F.smooth_l1_loss(x, p)",
            "F.cosine_similarity(x, p)",
        ),
        "F.kl_div(x, p, reduction='batchmean')",
    ],
    "products": [
        *(
            "x @ p",
            "x[0, 0].mm(p[0, 0])",
            "x[0].bmm(p[0])",
            "torch.addmm(x[0, 0, 0], x[0, 1], p[0, 0], beta=2, alpha=3)",
            "x[0].baddbmm(x[1], p[0])",
        ),
        *(
            "F.linear(x, p[0, 0], p[0, 1, 0])",
            "torch.einsum('bchw,bdhw->bcd', x, p)",
            "attend(x, p, x, is_causal=True, scale=0.3)",
        ),
        *(
            "attend(x, p, x, i[:, :1] > 2)",
            "attend(x, p[:, :2], x[:, :2], p.masked_fill(i > 2, -torch.inf), enable_gqa=True)",
        ),
    ],
    "memory": [
        "torch.empty_strided((6,), (1,)).fill_(2) * x",
        "torch.empty_like(x.transpose(1, 2)).copy_(p.transpose(1, 2))",
        "F.adaptive_avg_pool2d(x, 1).as_strided((3, 4, 1, 1), (4, 1, 4, 4))",
        "torch.ops.aten.lift_fresh_copy(x)",
    ],
    "windows": [
        *(
            "F.conv2d(x, p[:2, :2, :3, :2], p[0, 0, 0, :2], 2, (1, 0), (1, 2), 2)",
            "F.conv1d(x[0], p[0, :, :, :2], padding='same')",
        ),
        *(
            "F.conv_transpose2d(x, p.transpose(0, 1)[..., :3, :3], None, 2, 1, 1, 2)",
            "F.conv3d(x[:, None], p[:, None, :2, :2, :2])",
        ),
        *(
            "F.max_pool2d(x, 3, 2, 1, ceil_mode=True)",
            "F.max_pool1d(x[0], 2)",
            "F.max_pool3d(x, 2)",
            "F.avg_pool2d(x, 3, 2, 1, True)",
        ),
        *(
            "F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)",
            "F.avg_pool3d(x, 2)",
            "F.adaptive_avg_pool2d(x, (4, 7))",
            "F.adaptive_avg_pool3d(x, 3)",
        ),
        *(
            "F.adaptive_max_pool2d(x, (4, 1))",
            "F.adaptive_max_pool3d(p, 2)",
            "F.grid_sample(x, p[:, 0, ..., None].expand(-1, -1, -1, 2) - 0.5, align_corners=False)",
        ),
    ],
    "resizing": [
        f"F.interpolate(x{cut}, scale_factor=1.7, mode='{mode}')"
        for cut in ("[0]", "", "[None]")
        for mode in ("nearest", "nearest-exact")
    ]
    + [
        "F.interpolate(x, scale_factor=2)",
        "F.interpolate(x[0], 4, mode='linear')",
        "F.interpolate(x[None], 5, mode='trilinear')",
    ]
    + [
        f"F.interpolate(x, {size}, mode='{mode}', align_corners={corners})"
        for mode in ("bilinear", "bicubic")
        for size, corners in (("(9, 4)", True), ("scale_factor=1.6", False))
    ],
    "norms": [
        *(
            "F.layer_norm(x, (6, 6), p[0, 0], p[0, 1])",
            "F.group_norm(x, 2, p[0, :, 0, 0], p[1, :, 0, 0])",
            "F.instance_norm(x)",
            "F.rms_norm(x, (6,))",
        ),
        *(
            "F.batch_norm(x, None, None, p[0, :, 0, 0], training=True)",
            "F.batch_norm(x, torch.ones(4), torch.full((4,), 2.0))",
        ),
    ],
}


def put(x, place, value):
    x = x.clone()
    x[place] = value
    return x


class Expressions(nn.Module):
    def __init__(self, texts):
        super().__init__()
        self.texts = texts

    def forward(self, xs, ps, i):
        names = {"torch": torch, "F": F, "put": put, "attend": F.scaled_dot_product_attention, "i": i}
        return [eval(text, names | {"x": x, "p": p}) for text, x, p in zip(self.texts, xs, ps, strict=True)]


def assert_same(module, inputs, fixed=(), labels=None):
    """Each output is weighed with random numbers, so that each entry's gradient counts."""
    tensors = jax.tree.map(lambda x: torch.tensor(x, requires_grad=True), inputs)
    model, expected = jaxpar.pytorch.wrap(module), jax.tree.leaves(module(*tensors, *map(torch.tensor, fixed)))
    weights = [np.random.default_rng(0).normal(size=x.shape).astype(np.float32) for x in expected]
    sum((x * torch.tensor(w)).sum() for x, w in zip(expected, weights, strict=True)).backward()

    def total(inputs):
        found = jax.tree.leaves(model(*inputs, *fixed))
        return sum((x * w).sum() for x, w in zip(found, weights, strict=True)), found

    gradients, found = jax.jit(jax.grad(total, has_aux=True))(inputs)
    labels = labels or [""] * 9
    for label, ours, theirs in zip(labels, found, expected, strict=False):
        assert ours.dtype == jnp.asarray(theirs.detach().numpy()).dtype, label
        np.testing.assert_allclose(ours, theirs.detach().numpy(), atol=2e-5, rtol=1e-5, err_msg=label)
    for label, ours, theirs in zip(labels * 2, jax.tree.leaves(gradients), jax.tree.leaves(tensors), strict=False):
        np.testing.assert_allclose(
            ours, 0 if theirs.grad is None else theirs.grad.numpy(), atol=1e-4, rtol=1e-4, err_msg=label
        )


@pytest.mark.parametrize("group", GROUPS)
def test_operations(group):
    rng, texts = np.random.default_rng(0), GROUPS[group]
    x, p = (
        rng.normal(size=(3, 4, 6, 6)).round(1).astype(np.float32),
        rng.uniform(0.1, 0.9, (3, 4, 6, 6)).astype(np.float32),
    )
    assert_same(Expressions(texts), ([x] * len(texts), [p] * len(texts)), [rng.integers(0, 4, x.shape)], texts)


def test_draws_have_the_distributions_of_pytorch():
    texts = [f"torch.{name}" for name in ("rand(x.shape)", "randn(x.shape)", "rand_like(x)", "randn_like(x)")]
    texts += ["torch.randint(2, 5, x.shape)", "torch.randperm(x.numel())", "p.bernoulli()", "F.dropout(p, 0.3)"]
    texts += [f"x.clone().{name}" for name in ("bernoulli_(0.2)", "uniform_(1, 3)", "normal_(1, 2)", "exponential_(2)")]
    module, inputs = Expressions(texts), [np.full((4, 5000), 0.6, np.float32)] * len(texts)
    torch.manual_seed(0)
    expected = module(*[list(map(torch.tensor, inputs))] * 2, None)
    for text, ours, theirs in zip(texts, jaxpar.pytorch.wrap(module)(inputs, inputs, None), expected, strict=True):
        assert scipy.stats.ks_2samp(np.ravel(ours).round(5), theirs.numpy().ravel().round(5)).statistic < 0.02, text


def test_running_statistics():
    module, x = nn.BatchNorm1d(4, momentum=0.3), np.random.default_rng(0).normal(1, 2, (3, 4, 2)).astype(np.float32)
    (model := jaxpar.pytorch.wrap(module))(x)
    module(torch.tensor(x))
    torch.testing.assert_close(jaxpar.pytorch.state_dict(model), module.state_dict())


def test_products_by_expert():
    from transformers.integrations import moe  # noqa: F401 (It defines the operation for a CPU.)

    text = "torch.ops.transformers.grouped_mm_fallback(x, p, (i + 0).int())"
    x, p = (np.random.default_rng(0).normal(size=shape).astype(np.float32) for shape in ((7, 8), (3, 8, 4)))
    assert_same(Expressions([text]), ([x], [p]), [np.array([2, 2, 7])])


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("LSTM", {"num_layers": 2, "bidirectional": True, "batch_first": True, "proj_size": 3}),
        ("GRU", {"num_layers": 2}),
        ("RNN", {"bias": False, "bidirectional": True}),
        ("RNN", {"nonlinearity": "relu"}),
    ],
)
def test_recurrent_layers(kind, settings):
    torch.manual_seed(0)
    assert_same(
        getattr(nn, kind)(4, 5, **settings), [np.random.default_rng(0).normal(size=(3, 6, 4)).astype(np.float32)]
    )
