"""One dataset from import through labels, split, package, training and relabelling, to a rerun of the first experiment.

The images are the test set of "Optical Recognition of Handwritten Digits" (Alpaydin and Kaynak, UCI, CC BY 4.0).
"""

import hashlib
import tempfile
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits

import mldpfs
from mldpfs.loaders.torch import StreamingDataset

FIRST_DELIVERY = 1500
EPOCHS = 6


def write_images(directory: Path, images: np.ndarray, indices: range) -> list[str]:
    """Write each image as a file of 64 grey values, and return the relative paths."""
    directory.mkdir()
    paths = [f"{index:04}.grey" for index in indices]
    for path, index in zip(paths, indices):
        (directory / path).write_bytes(images[index].astype(np.uint8).tobytes())
    return paths


def decode_batch(batch: dict) -> dict:
    images = np.frombuffer(b"".join(batch["data"]), np.uint8).reshape(-1, 64)
    return {"x": images.astype(np.float32) / 16, "y": batch["label"]}


def train_model(package: mldpfs.Ref) -> torch.nn.Module:
    torch.manual_seed(0)
    model = torch.nn.Linear(64, 10)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    batches = StreamingDataset(
        package, split="train", columns=["data", "label"], transform=decode_batch, batch_size=64, shuffle=True, seed=0
    )
    for _ in range(EPOCHS):
        for batch in batches:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch["x"]), batch["y"]).backward()
            optimizer.step()
    mldpfs.record_run(f"linear-{hash_weights(model)}", package, {"epochs": EPOCHS})
    return model


def hash_weights(model: torch.nn.Module) -> str:
    return hashlib.sha256(
        b"".join(parameter.detach().numpy().tobytes() for parameter in model.parameters())
    ).hexdigest()[:16]


def measure_accuracy(model: torch.nn.Module, package: mldpfs.Ref) -> float:
    batches = StreamingDataset(package, split="eval", columns=["data", "label"], transform=decode_batch, batch_size=256)
    return torch.cat([model(batch["x"]).argmax(1) == batch["y"] for batch in batches]).float().mean().item()


def main(directory: Path) -> None:
    digits, store = load_digits(), directory / "store"
    dataset, labels, split = f"{store}/digits", f"{store}/digits:labels", f"{store}/digits:split"

    # The first labels have a mistake, as real ones do: every 7 is filed as a 1.
    paths = write_images(directory / "january", digits.data, range(FIRST_DELIVERY))
    true_labels = digits.target[:FIRST_DELIVERY]
    mldpfs.import_data(directory / "january", dataset)
    mldpfs.annotate(labels, {"path": paths, "label": np.where(true_labels == 7, 1, true_labels)})
    mldpfs.split(split, {"train": 4, "eval": 1})
    first = mldpfs.package("study", dataset, labels, split)
    first_model = train_model(first)
    print(f"Trained on {first}: weights {hash_weights(first_model)}")

    # Fix those labels, and add a second delivery. No image is copied, and none moves to another split.
    sevens = np.flatnonzero(true_labels == 7)
    mldpfs.annotate(labels, {"path": [paths[index] for index in sevens], "label": true_labels[sevens]}, upsert=True)
    paths = write_images(directory / "february", digits.data, range(FIRST_DELIVERY, len(digits.data)))
    mldpfs.import_data(directory / "february", dataset, append=True)
    mldpfs.annotate(labels, {"path": paths, "label": digits.target[FIRST_DELIVERY:]}, upsert=True)
    second = mldpfs.package(f"{store}/study", refresh=True)
    changes = mldpfs.diff(first, second)
    print(f"The refreshed package has {len(changes.added)} new rows and {len(changes.changed)} changed ones")
    before, after = measure_accuracy(first_model, second), measure_accuracy(train_model(second), second)
    print(f"Accuracy on its eval rows: {before:.0%} for the first model, {after:.0%} for a new one")

    # The first package still reads as it did.
    if hash_weights(train_model(first)) != hash_weights(first_model):
        raise SystemExit("The rerun differs")
    print("The rerun of the first experiment gives the same weights, bit for bit")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
