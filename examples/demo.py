"""The main job on real images: publish scikit-learn's digits, mount them, and train on the stream.

The digits are the test set of "Optical Recognition of Handwritten Digits" (Alpaydin and Kaynak, UCI, CC BY 4.0).
"""

import filecmp
import sys
import tempfile
from pathlib import Path

import torch
from PIL import Image
from sklearn.datasets import load_digits

import mldpfs
from mldpfs.fuse.checks import check_fuse
from mldpfs.loaders.torch import StreamingDataset

TARGET_ACCURACY = 0.95
MAX_EPOCHS = 40


def save_digits(directory: Path) -> None:
    digits = load_digits()
    for index, (pixels, label) in enumerate(zip(digits.images, digits.target)):
        path = directory / ("test" if index % 5 == 0 else "train") / str(label) / f"{index:04}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels * 15).astype("uint8")).save(path)


def read_mount(ref: mldpfs.Ref, source: Path, mount_point: Path, cache: Path) -> None:
    try:
        check_fuse()
    except mldpfs.MldpfsError as error:
        print(f"Not mounting: {error}")
        return
    with mldpfs.mount(ref, mount_point, cache_dir=cache) as mounted:
        paths = sorted(path.relative_to(mounted) for path in mounted.rglob("*.png"))
        matching_paths, _, _ = filecmp.cmpfiles(source, mounted, paths, shallow=False)
    if len(matching_paths) != len(list(source.rglob("*.png"))):
        sys.exit("The mount differs from its source")
    print(f"Mounted it, and read {len(matching_paths):,} files that equal their sources, such as {paths[0]}")


def train_model(ref: mldpfs.Ref, cache: Path) -> None:
    options = {
        "columns": ["data", "label"],
        "encode": ["label"],
        "transform": mldpfs.Images(size=8),
        "cache_dir": cache,
    }
    training = StreamingDataset(ref, split="train", batch_size=32, shuffle=True, **options)
    testing = StreamingDataset(ref, split="test", batch_size=128, **options)

    torch.manual_seed(0)
    torch.set_num_threads(1)  # the model is too small for more
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    def compute_logits(batch: dict) -> torch.Tensor:
        return model(batch["data"][..., 0] / 255)

    for epoch in range(1, MAX_EPOCHS + 1):
        for batch in training:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(compute_logits(batch), batch["label"].long()).backward()
            optimizer.step()
        with torch.no_grad():
            is_correct = torch.cat([compute_logits(batch).argmax(1) == batch["label"] for batch in testing])
        accuracy = is_correct.float().mean().item()
        print(f"Epoch {epoch}: {accuracy:.1%} of {len(is_correct)} held-out digits are right")
        if accuracy >= TARGET_ACCURACY:
            return
    sys.exit(f"The model did not reach {TARGET_ACCURACY:.0%}")


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="mldpfs-demo-") as name:
        home = Path(name)
        source, cache = home / "digits", home / "cache"
        save_digits(source)
        ref = mldpfs.import_data(source, home / "store/digits", pattern="{split}/{label}/*.png", cache_dir=cache)
        print(f"Published {ref}")
        read_mount(ref, source, home / "mount", cache)
        train_model(ref, cache)


if __name__ == "__main__":
    main()
