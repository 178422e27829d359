"""Values reach the step and come back unchanged, or a message names them. The user's data is read with care."""

import io
import time

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import jaxpar
from jaxpar.data import _collate
from tests import toy
from tests.toy import make_trainer


def scaled(params, batch):
    return params["w"] * batch["x"]


def trainer(loss=scaled, **options):
    return make_trainer({"w": 1.0}, loss=loss, **options)


def field(params, batch):
    return batch["field"]


def test_wide_ids_are_refused_only_if_the_step_reads_them(said):
    data = {"x": np.ones(3), "field": np.array([1, 2**32 + 7, 3])}
    trainer().fit(data, epochs=1, val=data)
    assert trainer().predict(data, scaled).tolist() == [1, 1, 1] and not said
    for source in (data, toy.as_list(data)):
        with pytest.raises(jaxpar.InputError, match=r"'field' holds int64 values .* 4294967303 becomes 7"):
            trainer().predict(source, field)
    with pytest.raises(jaxpar.InputError, match="'field'"):
        trainer(lambda params, batch: params["w"] * batch["field"], devices=2, strategy="pmap").fit(data, steps=1)
    assert trainer(precision="float64").predict(data, field).tolist() == [1, 2**32 + 7, 3]


RNG = np.random.default_rng(0)
TIMES = 1.7e9 + 0.5 + np.arange(20)


def predicted_twice(values, **options):
    """From arrays and from a list, which are narrowed in different places."""
    data, echo = {"x": np.ones(len(values)), "field": values}, trainer(**options)
    return [lambda source=source: echo.predict(source, field) for source in (data, toy.as_list(data))]


@pytest.mark.parametrize(
    "values",
    [
        1.7e9 + np.arange(20),
        TIMES[:2],
        np.r_[np.arange(16), TIMES],
        np.r_[np.full(16, 2460000.5), 2460000.5 + np.arange(16) / 1440],  # Julian dates, by the minute.
        np.r_[0, np.nan, TIMES],
        1.7e9 + RNG.uniform(0, 3e7, 16),  # Of a year, shuffled.
        RNG.uniform(1e9, 2e9, (16, 1)) + np.arange(5),  # Each row is a sequence.
        48.8566 + 1e-6 * RNG.permutation(20),
        np.r_[np.ones(19), 1e300],
        1e-60 * np.arange(20),
    ],
)
def test_floats_that_32_bits_would_blur_are_refused_in_any_batch(values):
    for predict in predicted_twice(values):
        with pytest.raises(jaxpar.InputError, match="'field' holds float64"):
            predict()


@pytest.mark.parametrize(
    ("values", "batch_size"),
    [
        (RNG.normal(size=(4, 500_000)), 2),  # Some columns' two values are equal in float32.
        (RNG.normal(5000, 1000, (4, 50_000)), 2),
        (RNG.uniform(1e6, 1e9, 600), 2),
        (np.exp(-(np.arange(20.0) ** 2)), 16),
        (np.tanh(RNG.uniform(1, 1.1, (16, 1)) * np.arange(30)), 16),
        (20 + np.exp(-np.arange(48.0)), 16),
        (2.0**30 * np.arange(20), 16),
    ],
)
def test_ordinary_floats_are_only_rounded(values, batch_size, said):
    for predict in predicted_twice(values, batch_size=batch_size):
        np.testing.assert_array_equal(predict(), values.astype(np.float32))
    assert not said


TYPES = arrays.scalar_dtypes() | st.sampled_from(
    [np.longdouble, np.clongdouble, ml_dtypes.bfloat16, "U3", "S3", "V4", [("a", "i8"), ("b", ">f4")]]
).map(np.dtype)


@settings(max_examples=60)
@given(dtype=TYPES, seed=st.integers(0, 99), small=st.booleans(), strategy=st.sampled_from(["sharded", "pmap"]))
def test_a_field_of_any_type_arrives_or_is_named(dtype, seed, small, strategy, said):
    rng = np.random.default_rng(seed)
    if small and dtype.kind in "biufc":
        values = rng.integers(0, 100, 5).astype(dtype)
    elif dtype.kind in "bU" or dtype.itemsize > 8:
        values = (rng.integers(0, 9, 5) * 10.0 ** rng.integers(0, 18 if dtype.names else 30)).astype(dtype)
    else:
        values = np.frombuffer(rng.bytes(5 * dtype.itemsize), dtype)
    results = []
    for devices in (1, 4):
        said.clear()
        _collate._warn_left_out.cache_clear()
        echo = trainer(devices=devices, strategy=strategy, batch_size=6)
        try:
            results.append(echo.predict({"x": np.ones(5), "field": values}, whole)["field"])
        except jaxpar.InputError as error:
            said.append(str(error))
        if said:
            assert all("'field" in message for message in said) and not (small and dtype.kind in "biufc")
            return
    for result in results:
        for name in dtype.names or [None]:
            ours, given_ = (result, values) if name is None else (result[name], values[name])
            with np.errstate(all="ignore"):
                np.testing.assert_allclose(ours.astype(np.clongdouble), given_.astype(np.clongdouble), 1e-7, 1e-37)


def whole(params, batch):
    return batch


@pytest.mark.parametrize("options", [{}, {"devices": 4, "strategy": "pmap"}])
def test_an_integer_ctx_sum_that_wraps_is_an_error(options):
    summing = trainer(lambda params, n, ctx: params["w"] * n * 0 + ctx.sum(n), **options)
    assert summing.evaluate(np.full(16, 2**20, np.int32)) == {"loss": 2**24, "examples": 16}
    with pytest.raises(jaxpar.InputError, match=r"'ctx\.sum' met 1 integer sum"):
        summing.evaluate(np.full(16, 300_000_000, np.int32))


def test_a_masked_array_is_refused_if_it_hides_anything():
    x = np.ma.masked_less([[1.0], [-9999.0]], 0)
    for data in ({"x": x}, {"x": list(x)}, [{"x": row} for row in x], [{"x": value} for value in x[:, 0]]):
        with pytest.raises(jaxpar.InputError, match="'x' is a masked array"):
            trainer().evaluate(data)
    assert trainer().evaluate({"x": x[:1]})["loss"] == 1


@pytest.mark.parametrize(
    "options", [{}, {"devices": 4, "strategy": "pmap", "accumulate": 2}, {"devices": 3, "strategy": "fsdp"}]
)
def test_integer_sums_do_not_overflow(options):
    def loss(params, batch):
        sums = {"sum": jaxpar.metrics.Sum((batch["n"], -batch["n"], batch["u"]))}
        return jaxpar.Mean((params["w"] - batch["x"]) ** 2, batch["n"]), sums

    data = {"x": np.full(16, 3.0), "n": np.full(16, 300_000_001, np.int32), "u": np.full(16, 2**32 - 1, np.uint32)}
    summing = trainer(loss, **options)
    [record] = summing.fit(data, epochs=1, val=data)
    for prefix in ("", "val/"):
        assert [record[f"{prefix}sum/{i}"] for i in range(3)] == [4_800_000_016, -4_800_000_016, 16 * (2**32 - 1)]
    assert record["loss"] == pytest.approx(4) and summing.model["w"] == pytest.approx(1.4)


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        (lambda x: {"z": x * 1j}, "'z' is complex"),
        (lambda x: {"m": jaxpar.metrics.confusion_matrix(x / 2, x.astype(int), 2)}, r"prediction\(s\) outside"),
        (lambda x: {"a": jaxpar.metrics.Sum(x[:, None]), "a/0": x}, "both named 'a/0'"),
        (lambda x: {"val/loss": x}, "has the name of a validation's result"),
    ],
)
def test_results_that_would_be_mangled_are_refused(metrics, message):
    with pytest.raises(jaxpar.InputError, match=message):
        trainer(lambda params, x: (params["w"] * x, metrics(x))).fit(np.ones(4), epochs=1, val=np.ones(4))


def test_wide_integers_in_the_model_and_outputs_that_change_type_are_refused():
    with pytest.raises(jaxpar.InputError, match="'table' holds integers beyond 32 bits"):
        make_trainer({"w": 1.0, "table": np.array([2**40])})
    with pytest.raises(jaxpar.InputError, match="cast it to one type"):
        trainer(batch_size=1).predict([{"field": 1}, {"field": 0.5}], field)


class Records:
    """Rows of one file, read through a handle that another data set shares."""

    def __init__(self, handle, first, length):
        self.handle, self.first, self.length = handle, first, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.handle.seek(4 * (self.first + index))
        time.sleep(0.0005)
        return {"x": np.frombuffer(self.handle.read(4), np.float32)[0], "expected": np.float32(self.first + index)}


def shared_file():
    handle = io.BytesIO(np.arange(160, dtype=np.float32).tobytes())
    return Records(handle, 0, 128), Records(handle, 128, 32)


def misread(params, batch):
    return params["w"] * 0 * batch["x"], {"wrong": batch["x"] != batch["expected"]}


def test_by_default_reads_never_overlap():
    train, val = shared_file()

    class Reading(jaxpar.Callback):
        def on_step(self, trainer, logs):
            assert all(val[index]["x"] == 128 + index for index in range(4))

    history = trainer(misread).fit(train, epochs=2, val=val, val_every_steps=2)
    history += trainer(misread, callbacks=[Reading()]).fit(train, epochs=1, val=lambda t: t.evaluate(val))
    assert all(record["wrong"] == record["val/wrong"] == 0 for record in history)


def test_an_error_with_several_threads_names_that_cause():
    with pytest.raises(jaxpar.InputError, match=r"3 threads read at once.*file handle"):
        trainer(workers=3).fit(jaxpar.data.map([1, 2], lambda example, rng: 1 / 0), steps=1)


class OnDisk:
    """Counts the rows that are read from an array."""

    def __init__(self, array):
        self.array, self.shape, self.dtype, self.rows_read = array, array.shape, array.dtype, 0

    def __getitem__(self, index):
        rows = self.array[index]
        self.rows_read += len(rows) if isinstance(index, slice) else 1
        return rows

    def __array__(self, dtype=None, copy=None):
        return self[:]


@pytest.mark.parametrize("library", ["numpy", pytest.param("h5py", marks=pytest.mark.external)])
def test_arrays_on_disk_are_read_by_the_batch(library, tmp_path):
    x = stored = np.arange(100_000, dtype=np.float32)
    if library == "h5py":
        stored = pytest.importorskip("h5py").File(tmp_path / "x.h5", "w").create_dataset("x", data=x)
    on_disk = OnDisk(stored)
    for data in ({"x": on_disk, "y": x}, jaxpar.data.map({"x": on_disk}, lambda example, rng: example)):
        histories = [trainer(batch_size=8, devices=3).fit(each, steps=2) for each in (data, {"x": stored}, {"x": x})]
        assert histories[0] == histories[1] == histories[2]
    assert on_disk.rows_read == 2 * 16


def test_arrays_on_disk_predict_in_order_and_are_recognised_again(tmp_path):
    x = np.arange(21, dtype=np.float32)
    for data in (OnDisk(x), x):
        np.testing.assert_array_equal(trainer().predict(data, lambda _, x: jnp.negative(x), out=tmp_path).arrays, -x)
