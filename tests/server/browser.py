"""Headless Chromium and a sample store. `python -m tests.server.browser` regenerates docs/catalogue.png."""

import colorsys
import os
import random
import shutil
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from PIL import Image, ImageDraw
from playwright.sync_api import sync_playwright

import mldpfs
from mldpfs.api.search import describe
from tests.server.conftest import start_in_thread

OFFLINE_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
]
SIDE_COUNTS = {"triangle": 3, "square": 4, "pentagon": 5, "hexagon": 6, "circle": 60}


@contextmanager
def launch_chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE_FLAGS)
        yield browser
        browser.close()


def wait_for_page(page):
    page.wait_for_function(
        "() => !document.querySelector('[aria-busy]') && [...document.images].every(i => i.complete)"
    )


def draw_shapes(directory, image_ids):
    """Write one image for each id, and return a row with its path and label."""
    rows = []
    directory.mkdir(exist_ok=True)
    for image_id in image_ids:
        rng = random.Random(image_id)
        [label], hue = rng.choices(list(SIDE_COUNTS), [9, 7, 5, 4, 2]), rng.random()
        background, foreground = (
            tuple(int(255 * channel) for channel in colorsys.hls_to_rgb(hue, *tone))
            for tone in [(0.9, 0.6), (0.55, 0.6)]
        )
        image = Image.new("RGB", (256, 256), background)
        bounding_circle = (rng.randint(108, 148), rng.randint(108, 148), rng.randint(60, 96))
        ImageDraw.Draw(image).regular_polygon(bounding_circle, SIDE_COUNTS[label], rng.randrange(360), foreground)
        image.reduce(2).save(directory / f"{image_id:04}.jpg", quality=92)
        rows.append({"path": f"{image_id:04}.jpg", "label": label})
    return rows


def publish_shapes(directory, store, count):
    """Publish images, labels, a split and a package of the three, and record a training run."""
    settings, source = {"store": store}, directory / "pictures"
    labels = draw_shapes(source, range(count - 10))
    mldpfs.import_data(str(source), "shapes", message="First batch", **settings)
    labels += draw_shapes(source, range(count - 10, count))
    mldpfs.import_data(str(source), "shapes", message="Ten more", **settings)
    describe("shapes", "Drawings of regular polygons.", ["images", "synthetic"], **settings)
    mldpfs.terms("shapes", licence="CC0-1.0", **settings)
    mldpfs.annotate("shapes:labels", labels, **settings)
    mldpfs.split("shapes:split", {"train": 8, "val": 1, "test": 1}, **settings)
    mldpfs.package("shapes-train", "shapes", "shapes:labels", "shapes:split", **settings)
    text = "Drawings of regular polygons with their labels, split 8:1:1. For smoke tests of image classifiers."
    ref = describe("shapes-train", text, ["images", "classification", "synthetic"], **settings)
    mldpfs.record_run("tiny-cnn", ref, **settings)
    return store


if __name__ == "__main__":
    with ExitStack() as stack:
        os.environ["MLDPFS_AUTHOR"] = "pipeline"
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ["MLDPFS_CACHE_DIR"] = str(directory / "cache")
        server = start_in_thread(stack, publish_shapes(directory, "memory://datasets", 2400))
        page = stack.enter_context(launch_chromium()).new_page(
            viewport={"width": 1280, "height": 900}, device_scale_factor=1.5
        )
        page.goto(f"{server.url}/#/shapes-train")
        wait_for_page(page)
        page.screenshot(path=Path(__file__).parents[2] / "docs" / "catalogue.png", full_page=True)
