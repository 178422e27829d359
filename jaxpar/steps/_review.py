"""What a survey finds that would go wrong without a word. Each is a warning, since some set-ups get a right result."""

from collections.abc import Collection, Iterator, Sequence

from jaxpar._errors import shorten
from jaxpar._tracing._facts import Trait, merged
from jaxpar.steps._model import Architecture
from jaxpar.steps._survey import Survey


def faults_of_results(survey: Survey, microbatches: int) -> Iterator[str]:
    """For any of the user's functions."""
    if survey.failure:
        yield (
            f"The model or the loss fails with another number of rows ({survey.failure}), so jaxpar can't see which "
            "axis is the batch. It assumes the leading one, and makes none of its other checks. Take the number of "
            "rows from the arrays: it changes with padding and devices."
        )
    traits = merged([survey.results, *survey.written.values()]).traits
    if Trait.NOISE in traits:
        yield (
            "Random numbers are drawn for all rows from one key, such as ctx.key or the model's Rngs. They then repeat "
            "across devices and microbatches, and change with their number. Draw row by row from ctx.keys: "
            "jax.vmap(lambda key: jax.random.normal(key, shape))(ctx.keys)."
        )
    mixed = [site.what for site in survey.sites if site.is_result and Trait.MIXED in site.fact.traits]
    if mixed:
        yield (
            f"{mixed[0]} combines rows along the batch axis (by a mean, a sort, a shift, their number, or a broadcast "
            'of [rows, 1] against [rows]). That axis holds padding, and under "pmap" or exact= only some of the rows. '
            "If you mean to combine them, use ctx.sum, ctx.mean, or ctx.gather with ctx.valid."
        )
    if Trait.PLACE in survey.results.traits and Trait.NOISE not in traits and not mixed:
        yield (
            "A result depends on where a row sits among the local ones, which changes with devices and microbatches: "
            "on arange(len(x)), or on a NumPy array such as np.random's, which is also the same in every step. Use "
            "ctx.index for a row's place, and ctx.keys for its random numbers."
        )
    if microbatches > 1 and Trait.COMBINED in survey.results.traits:
        yield (
            f"With accumulate={microbatches}, ctx.gather, ctx.sum and ctx.mean see one microbatch, 1/{microbatches} of "
            "the batch, in evaluate and predict too. If rows must see the whole batch, use accumulate=1."
        )


def faults_of_state(
    survey: Survey, architecture: Architecture, microbatches: int, settled: Collection[str]
) -> Iterator[str]:
    """For a loss in training. `settled` has the weights that `after_step` writes."""
    stats = set(architecture.stats)
    own = [name for name in survey.written if name in stats and name not in survey.batch_statistics]
    # NNX's SpectralNorm and WeightNorm overwrite the weights of their `layer_instance` for one call, as they should.
    if parameters := [name for name in survey.written if name not in stats and "layer_instance/" not in name]:
        yield (
            f"The loss writes to the parameter(s) {shorten(parameters)}, and that is dropped after each step. Write "
            "them in a function that you give as Trainer(after_step=...)."
        )
    if local := [name for name in own if Trait.LOCAL in survey.written[name].traits]:
        yield (
            f"The loss sets the variable(s) {shorten(local)} from the batch's local rows, so padding is counted and "
            'under "pmap" the devices\' copies drift apart, while exact= counts only the first lane. Add the rows up '
            "with ctx.sum or ctx.mean first."
        )
    if microbatches > 1 and (repeated := [name for name in own if name not in settled]):
        yield (
            f"With accumulate={microbatches}, the loss updates the variable(s) {shorten(repeated)} {microbatches} "
            "times in each step. For one update, let the loss only add to a variable, and apply that in after_step."
        )
    if survey.dropped:
        yield (
            f"Updates of {shorten(survey.dropped)} never reach the model. Return an Equinox State after the loss's "
            "terms and metrics. Pass an NNX module through nnx.remat, nnx.vmap or nnx.jit, not through JAX's own."
        )


def faults_of_sites(survey: Survey, assumed: Sequence[str]) -> Iterator[str]:
    """For the real trace's sites that a survey which didn't fail couldn't answer for."""
    if assumed and not survey.failure:
        yield (
            f"{assumed[0]} holds the rows in a way that jaxpar can't follow, so it assumes that each row's entries lie "
            "side by side on the leading axis. Otherwise padding is counted. Take sizes from the arrays, not from "
            "batch_size, and join only arrays with equally many entries for each row."
        )
