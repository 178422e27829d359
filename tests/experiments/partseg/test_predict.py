import jax.numpy as jnp
import numpy as np
import optax
import pytest
from PIL import Image

import jaxpar
from experiments.partseg import export, generate, predict
from experiments.partseg.parts import Parts
from experiments.partseg.settings import PartsegSettings

PARTS = Parts(
    [
        {"name": "Table", "folder": "tables", "labels": [0, 1]},
        {"name": "Lamp", "folder": "lamps", "labels": [2, 7]},
        {"name": "Unused", "folder": "unused", "labels": []},
    ]
)


def read(path, **settings):
    return [(c.name.as_posix(), c.category) for c in predict.read_clouds(path, PARTS, PartsegSettings(**settings))]


def write_points(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("0 0 0\n1 1 1\n")


def test_every_point_gets_its_own_label():
    rng = np.random.default_rng(0)
    clouds = [predict.Cloud(None, i % 2, rng.normal(size=(size, 3))) for i, size in enumerate([5, 16, 49, 1, 32])]
    trainer = jaxpar.Trainer({"w": np.zeros(1)}, optax.sgd(1), lambda model, batch: 0, batch_size=3, quiet=True)

    def by_side(model, batch):
        return 2 * batch["category"][:, None] + (batch["points"][..., 0] > 0).astype(jnp.int32)

    labelled = predict.label_clouds(trainer, by_side, clouds, points=16, seed=0)

    for cloud, numbers in zip(clouds, labelled, strict=True):
        np.testing.assert_array_equal(numbers, 2 * cloud.category + (cloud.points[:, 0] > cloud.points[:, 0].mean()))


def test_outputs_keep_the_coordinates_and_the_files_labels(tmp_path):
    xyz = np.array([[5000000.125, 0, 0], [5000001.5, 2, -1], [5000000, 1e-3, 4]])

    predict.write_cloud(predict.Cloud(tmp_path / "bay" / "é.v2.pts", 1, xyz), np.array([3, 2, 3]), PARTS, tmp_path)

    header, body = (tmp_path / "bay" / "é.v2.ply").read_text().split("end_header\n")
    rows = np.loadtxt(body.splitlines())
    assert header.startswith("ply\nformat ascii 1.0\nelement vertex 3\n")
    assert header.count("property") == rows.shape[1]
    np.testing.assert_array_equal(rows, np.column_stack([xyz, export.palette(2)[[1, 0, 1]], [7, 2, 7]]))
    assert (tmp_path / "bay" / "é.v2.seg").read_text() == "7\n2\n7\n"
    assert Image.open(tmp_path / "bay" / "é.v2.png").format == "PNG"


def test_the_preview_draws_up_as_up_and_near_over_far():
    image = np.array(export.preview(np.array([[0, 1.0, 0], [0, -1, 0]]), np.array([[250, 0, 0], [0, 0, 250]]), {}))
    oblique, _, from_above = np.split(image, 3, axis=1)

    def rows_of(view, channel):
        return np.nonzero((view[..., 1] == 0) & (view[..., channel] > 0))[0]

    assert rows_of(oblique, 0).max() < 64 < 192 < rows_of(oblique, 2).min()
    assert len(rows_of(from_above, 0)) > len(rows_of(from_above, 2))


def test_categories_come_from_the_flag_or_the_folders(tmp_path):
    write_points(tmp_path, "lamps/points/a.pts", "table/b.TXT", "table/._b.txt", "__MACOSX/c.txt", "notes.md")

    assert read(tmp_path) == [("lamps/points/a.pts", 1), ("table/b.TXT", 0)]
    assert read(tmp_path / "table" / "b.TXT", category="lamp") == [("b.TXT", 1)]
    with pytest.raises(jaxpar.InputError, match=r"no category 'Unused'.*Table, Lamp\.$"):
        read(tmp_path, category="Unused")
    write_points(tmp_path, "d.xyz")
    with pytest.raises(jaxpar.InputError, match=r"d\.xyz is not known\. Give --category"):
        read(tmp_path)


def test_two_files_may_not_share_their_outputs(tmp_path):
    write_points(tmp_path, "a.pts", "a.txt")

    with pytest.raises(jaxpar.InputError, match="Rename one"):
        read(tmp_path, category="Lamp")


def test_predictions_may_not_land_on_the_inputs_own_files(tmp_path):
    write_points(tmp_path, "a.pts")

    predict.require_apart(tmp_path, tmp_path / "labelled")
    for data in (tmp_path, tmp_path / "a.pts"):
        with pytest.raises(jaxpar.InputError, match="another --predictions"):
            predict.require_apart(data, tmp_path)


def test_a_data_set_gives_its_test_shapes(tmp_path):
    generate.main(tmp_path)

    assert read(tmp_path)[3:5] == [("tables/test_3.txt", 0), ("lamps/test_0.txt", 1)]
    with pytest.raises(SystemExit):
        generate.main(tmp_path)
