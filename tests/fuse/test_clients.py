"""Third-party programs that read from a mount."""

import subprocess
import sys
import textwrap

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import safetensors.numpy
from PIL import Image

import mldpfs
from tests.support.needs import require_program
from tests.vfs.model import add_random_files, read_directory_snapshot


def run_python(code, *arguments):
    process = subprocess.run([sys.executable, "-c", textwrap.dedent(code), *arguments], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


def test_image_dataset_loads_in_dataloader_workers(tmp_path, publish, mount):
    for index in range(60):
        directory = tmp_path / f"source/{'train' if index < 45 else 'val'}/class{index % 3}"
        directory.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), index).save(directory / f"{index}.png")
    mount_point = mount(publish(tmp_path / "source", pattern="{split}/{label}/*"), split="train")
    assert [path.name for path in mount_point.iterdir()] == ["train"]
    code = """
        import os, sys, numpy, torch, PIL.Image

        class ImageFolder(torch.utils.data.Dataset):
            def __init__(self, root):
                classes = sorted(entry.path for entry in os.scandir(root) if entry.is_dir())
                self.samples = [(file.path, label) for label, path in enumerate(classes) for file in os.scandir(path)]

            def __len__(self):
                return len(self.samples)

            def __getitem__(self, index):
                path, label = self.samples[index]
                return numpy.array(PIL.Image.open(path)), label

        loader = torch.utils.data.DataLoader(ImageFolder(sys.argv[1]), 4, shuffle=True, num_workers=2)
        print(sorted((int(image[0, 0]), int(label)) for batch in loader for image, label in zip(*batch)))
    """
    assert run_python(code, mount_point / "train") == str([(index, index % 3) for index in range(45)])


def test_tfrecord_dataset_reads_from_mount(tmp_path):
    code = """
        import os, sys, mldpfs, tensorflow as tf

        os.chdir(sys.argv[1])
        os.mkdir("source")
        records = [os.urandom(3000) for _ in range(600)]
        for shard in range(3):
            with tf.io.TFRecordWriter(f"source/{shard}.tfrecord") as writer:
                for record in records[shard::3]:
                    writer.write(record)
        with mldpfs.mount(mldpfs.import_data("source", "data", block_size="500kB"), "mount") as path:
            dataset = tf.data.TFRecordDataset(sorted(tf.io.gfile.glob(f"{path}/*.tfrecord")), num_parallel_reads=3)
            print(list(dataset.as_numpy_iterator()) == records)
    """
    assert run_python(code, tmp_path) == "True"


def test_arrow_reads_a_table(mount):
    table = pa.table({"n": np.arange(20_000), "split": ["train", "val"] * 10_000})
    mount_point = mount(mldpfs.write(table, "data", block_size="50kB"), split="val", where="n >= 100")
    expected = table.take(np.arange(101, 20_000, 2))
    parts = pyarrow.dataset.dataset(mount_point, format="arrow")
    assert len(parts.files) > 3
    assert parts.to_table() == expected
    assert pa.concat_tables(pa.ipc.open_file(pa.memory_map(path)).read_all() for path in parts.files) == expected


def test_numpy_and_safetensors_map_mounted_files(tmp_path, publish, mount):
    weights = np.random.default_rng(0).random((700, 1000))
    (tmp_path / "source").mkdir()
    np.save(tmp_path / "source/weights.npy", weights)
    safetensors.numpy.save_file({"weights": weights}, tmp_path / "source/model.safetensors")
    mount_point = mount(publish(tmp_path / "source", block_size="1MB"))
    assert np.array_equal(np.load(mount_point / "weights.npy", mmap_mode="r")[::-7], weights[::-7])
    private = np.load(mount_point / "weights.npy", mmap_mode="c")
    private[0] = 0
    assert np.array_equal(np.load(mount_point / "weights.npy"), weights)
    with safetensors.safe_open(mount_point / "model.safetensors", "numpy") as model:
        assert np.array_equal(model.get_tensor("weights"), weights)


def test_tar_rsync_and_find_see_the_source_tree(tmp_path, publish, mount):
    require_program("rsync")
    source = add_random_files(tmp_path / "source", 7)
    mount_point = mount(publish(source))
    (tmp_path / "untarred").mkdir()
    subprocess.run(["tar", "-C", mount_point, "-Scf", tmp_path / "all.tar", "."], check=True)
    subprocess.run(["tar", "-C", tmp_path / "untarred", "-xf", tmp_path / "all.tar"], check=True)
    subprocess.run(["rsync", "-aHAX", f"{mount_point}/", tmp_path / "synced"], check=True)
    assert (
        read_directory_snapshot(tmp_path / "untarred")
        == read_directory_snapshot(tmp_path / "synced")
        == read_directory_snapshot(source)
    )

    def run_find(root):
        return sorted(subprocess.check_output(["find", ".", "-printf", r"%p %y %m\0"], cwd=root).split(b"\0"))

    assert run_find(mount_point) == run_find(source)
