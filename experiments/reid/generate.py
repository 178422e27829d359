"""Synthetic people, seen by six cameras, in Market-1501's layout. No score on them says anything about real people.

An identity is its clothes, hair and bag. A camera has its own background, light and sharpness, and each image its own
pose, position and clutter.
"""

import colorsys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tyro
from PIL import Image, ImageDraw, ImageFilter

from experiments.reid.market import FOLDERS
from experiments.shared.folders import make_empty_folder

CAMERAS, CAMERAS_PER_PERSON, SHOTS = 6, 4, 3
WIDTH, HEIGHT = 64, 128

Colour = tuple[int, ...]


def _colour(rng: np.random.Generator, saturation: float = 1.0) -> Colour:
    hsv = rng.random(), saturation * rng.uniform(0.2, 1), rng.uniform(0.25, 0.95)
    return tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(*hsv))


@dataclass(frozen=True)
class Person:
    shirt: Colour
    trim: Colour
    trousers: Colour
    hair: Colour
    bag: Colour | None
    pattern: int
    hem: int

    @classmethod
    def random(cls, rng: np.random.Generator) -> "Person":
        bag = _colour(rng) if rng.random() < 0.5 else None
        colours = _colour(rng), _colour(rng), _colour(rng), _colour(rng, 0.4)
        return cls(*colours, bag, pattern=int(rng.integers(3)), hem=int(rng.choice([92, 118])))

    def draw(self, canvas: ImageDraw.ImageDraw, rng: np.random.Generator) -> None:
        skin, half, stride = (205, 160, 130), rng.uniform(9, 14), rng.uniform(0, 9)
        for side in (-1, 1):
            hip, foot = np.array([32 + side * half / 2, 66]), np.array([32 + side * (half / 2 + stride), 120])
            canvas.line([*hip, *foot], skin, 7)
            canvas.line([*hip, *(hip + (foot - hip) * (self.hem - 66) / 54)], self.trousers, 11)
            canvas.line([32 + side * half, 28, 32 + side * (half + rng.uniform(1, 9)), 62], self.shirt, 6)
        canvas.rectangle([32 - half, 25, 32 + half, 68], self.shirt)
        if self.pattern == 1:
            for top in range(30, 66, 10):
                canvas.rectangle([32 - half, top, 32 + half, top + 3], self.trim)
        elif self.pattern == 2:
            canvas.rectangle([28, 25, 36, 68], self.trim)
        canvas.ellipse([24, 5, 40, 25], skin)
        canvas.pieslice([23, 4, 41, 24], 180, 360, self.hair)
        if self.bag:
            middle = 32 + rng.choice([-1, 1]) * (half + 4)
            canvas.rectangle([middle - 6, 54, middle + 6, 74], self.bag)


@dataclass(frozen=True)
class Camera:
    background: Colour
    gain: np.ndarray
    blur: float

    @classmethod
    def random(cls, rng: np.random.Generator) -> "Camera":
        return cls(_colour(rng, 0.5), rng.uniform(0.85, 1.15, 3) * rng.uniform(0.7, 1.1), rng.uniform(0.3, 1.2))

    def shoot(self, person: Person, rng: np.random.Generator) -> Image.Image:
        scene = Image.new("RGB", (WIDTH, HEIGHT), self.background)
        for left, top, width, height in rng.uniform((-10, -10, 5, 5), (WIDTH, HEIGHT, 35, 50), (5, 4)):
            ImageDraw.Draw(scene).rectangle([left, top, left + width, top + height], _colour(rng, 0.6))
        figure = Image.new("RGBA", scene.size)
        person.draw(ImageDraw.Draw(figure), rng)
        scale = rng.uniform(0.85, 1.05)
        figure = figure.resize((round(scale * WIDTH), round(scale * HEIGHT)))
        scene.paste(figure, (int(rng.integers(-5, 10)), int(rng.integers(-4, 10))), figure)
        pixels = np.asarray(scene.filter(ImageFilter.GaussianBlur(self.blur))) * self.gain
        return Image.fromarray((pixels + rng.normal(0, 5, pixels.shape)).clip(0, 255).astype(np.uint8))


def write_people(root: Path, identities: int) -> None:
    """`identities` to train on and as many others to test on, with background people and junk in the gallery."""
    rng = np.random.default_rng(0)
    cameras = [Camera.random(rng) for _ in range(CAMERAS)]
    for folder in FOLDERS.values():
        (root / folder).mkdir(parents=True)

    def save(split: str, identity: int, person: Person, camera: int, frame: int) -> None:
        name = f"{identity:04d}" if identity >= 0 else "-1"
        path = root / FOLDERS[split] / f"{name}_c{camera + 1}s1_{frame:06d}_00.jpg"
        cameras[camera].shoot(person, rng).save(path, quality=90)

    for identity in range(1, 2 * identities + 1):
        person = Person.random(rng)
        for place, camera in enumerate(rng.permutation(CAMERAS)[:CAMERAS_PER_PERSON]):
            for shot in range(SHOTS):
                tested = "query" if shot == 0 and place < 2 else "gallery"
                save("train" if identity <= identities else tested, identity, person, camera, shot)
    for frame in range(identities):
        save("gallery", 0 if frame % 4 else -1, Person.random(rng), frame % CAMERAS, frame)


def main(folder: Path, /) -> None:
    """Writes 100 synthetic identities to train on, and 100 others to test on, into a new or empty folder."""
    make_empty_folder(folder)
    write_people(folder, 100)


if __name__ == "__main__":
    tyro.cli(main)
