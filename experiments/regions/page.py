"""Pages that show each image with its boxes and sentences. They need nothing outside their folder."""

import html
import logging
import math
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from PIL import Image

import jaxpar
from experiments.regions.data.examples import Frame
from experiments.regions.data.splits import Split
from experiments.shared.pixels import read_pixels, resize

log = logging.getLogger("jaxpar.experiments")

IMAGES_PER_PAGE = 100
_PICTURE_SIDE = 448
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem; color: #1c1c1c }
h2 { font-size: 1rem; margin: 0; overflow-wrap: anywhere } nav a, nav b { margin-right: .5em }
article { display: flex; flex-wrap: wrap; gap: 1.5rem; padding: 1.5rem 0; border-top: 1px solid #ccc }
article div { flex: 1 1 18rem } svg { flex: none; max-width: 100%; height: auto; align-self: start }
rect { fill: none; stroke: #ddd; stroke-dasharray: 3; pointer-events: visibleStroke }
.selected rect { stroke: #ffd400; stroke-width: 2; stroke-dasharray: none } .abnormal rect { stroke: #ff4040 }
text { font-size: 12px; fill: #fff; stroke: #000; stroke-width: 3; paint-order: stroke }
.notice { background: #fff3c4; padding: .6rem 1rem } mark { background: #ffd9d9 }
"""


def write_pages(folder: Path, split: Split, entry: Callable[[int], dict[str, Any]], synthetic: bool) -> None:
    """`index.html`, `page-2.html` and so on, with `pictures/`. Each process writes its share of them."""
    pages = math.ceil(len(split) / IMAGES_PER_PAGE)
    (folder / "pictures").mkdir(exist_ok=True)
    for page in range(jaxpar.cluster.rank(), pages, jaxpar.cluster.world_size()):
        indices = range(len(split))[page * IMAGES_PER_PAGE :][:IMAGES_PER_PAGE]
        entries = [entry(index) for index in indices]
        with ThreadPoolExecutor() as threads:
            articles = list(threads.map(lambda i, shown: _article(folder, i, split.path(i), shown), indices, entries))
        text = _page(page, pages, articles, synthetic)
        (folder / _page_name(page)).write_text(text, encoding="utf-8", errors="replace")
        log.info("Wrote page %d of %d.", page + 1, pages)


def _page_name(page: int) -> str:
    return f"page-{page + 1}.html" if page else "index.html"


def _page(page: int, pages: int, articles: Iterable[str], synthetic: bool) -> str:
    links = (f"<b>{n + 1}</b>" if n == page else f'<a href="{_page_name(n)}">{n + 1}</a>' for n in range(pages))
    navigation = f"<nav>Page {' '.join(links)}</nav>" if pages > 1 else ""
    origin = " These images, or the sentences that the model learned from, are synthetic." if synthetic else ""
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f"<title>Generated reports</title><style>{_STYLE}</style>\n<h1>Generated reports</h1>"
        f'<p class="notice">Written by a model, for research. Not for clinical use.{origin}</p>'
        "<p>Solid boxes have a sentence, and dashed ones don't. Red ones were classified as abnormal.</p>"
        f"{navigation}\n{''.join(articles)}{navigation}</html>\n"
    )


def _article(folder: Path, index: int, path: Path, entry: dict[str, Any]) -> str:
    title = f"<h2>{html.escape(entry['image'])}</h2>"
    if entry.get("unreadable"):
        return f"<article><div>{title}<p>This image can't be read.</p></div></article>\n"
    pixels, picture = read_pixels(path), f"pictures/{index}.jpg"
    width, height = Frame(pixels.shape[1], pixels.shape[0], _PICTURE_SIDE).sides.tolist()
    Image.fromarray(resize(pixels, height, width)).save(folder / picture, quality=85)

    shapes, items = [], []
    for region in entry["regions"]:
        left, top, right, bottom = (side * _PICTURE_SIDE / max(pixels.shape[:2]) for side in region["box"])
        name, kinds = html.escape(region["name"]), " ".join(kind for kind in ("selected", "abnormal") if region[kind])
        label = f'<text x="{left + 3:.1f}" y="{top + 13:.1f}">{name}</text>' if region["selected"] else ""
        sides = f'x="{left:.1f}" y="{top:.1f}" width="{right - left:.1f}" height="{bottom - top:.1f}"'
        shapes.append(f'<g class="{kinds}"><title>{name}</title><rect {sides}/>{label}</g>')
        if region["selected"]:
            flag = " <mark>abnormal</mark>" if region["abnormal"] else ""
            items.append(f"<li><b>{name}</b>{flag}: {html.escape(region['sentence'])}</li>")
    report = html.escape(entry["report"]) or "<i>No sentence was written.</i>"
    return (
        f'<article><svg width="{width}" height="{height}" viewBox="0 0 {width} {height}">'
        f'<image href="{picture}" width="{width}" height="{height}"/>{"".join(shapes)}</svg>'
        f"<div>{title}<p>{report}</p><ul>{''.join(items)}</ul></div></article>\n"
    )
