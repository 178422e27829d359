"""Models and settings as small as the tests allow."""

import shlex

import jax
import numpy as np
from flax import nnx

from jaxpar.models import Gpt2

FLAGS = shlex.split(
    "--arch resnet18 --width 2 --stride 8 --image-size 32 --anchor-sizes 7 --anchor-ratios 1 1.5 "
    "--proposals 24 24 --proposal-samples 16 --roi-size 2 --feature-width 8 --decoder 1 8 2 "
    "--max-tokens 10 --slots 3 --batch-size 8 --accumulate 1 --learning-rate 0.03 --no-meteor"
)


def random_gpt2(config):
    """Its weights are large, so that the next token depends on all the earlier ones."""
    rng = np.random.default_rng(0)

    def drawn(path, leaf):
        name = jax.tree_util.keystr(path)
        mean, deviation = (1, 0.1) if "scale" in name else (0, 0.1 if "bias" in name else 0.6)
        return jax.device_put(rng.normal(mean, deviation, leaf.shape).astype(np.float32))

    return jax.tree.map_with_path(drawn, nnx.eval_shape(lambda: Gpt2(config, nnx.Rngs(0))))
