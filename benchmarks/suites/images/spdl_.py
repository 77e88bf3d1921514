"""An SPDL pipeline over memory-mapped Arrow files. SPDL has no storage format, and its own decoder needs FFmpeg."""

import random
from functools import partial
from pathlib import Path

import pyarrow as pa
import spdl.io
import torch
from spdl.pipeline import PipelineBuilder

from benchmarks.suites.loader import consumer
from benchmarks.suites.loader.sides.torch_batches import ShuffledIndices, collate_table


def decode_with_ffmpeg(jpeg):
    """Return a frame with the distribution of RandomResizedCrop, except that a box is clamped instead of redrawn."""
    area, aspect = random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
    extent = f"w='min(iw,sqrt(iw*ih*{area * aspect}))':h='min(ih,sqrt(iw*ih*{area / aspect}))'"
    filters = [
        f"crop={extent}:x=(iw-ow)*{random.random()}:y=(ih-oh)*{random.random()}",
        f"scale={consumer.IMAGE_SIDE}:{consumer.IMAGE_SIDE}:flags=bilinear",
        *(["hflip"] if random.random() < 0.5 else []),
        "format=pix_fmts=rgb24",
    ]
    return spdl.io.decode_packets(spdl.io.demux_image(jpeg), filter_desc=",".join(filters))


class SpdlLoader:
    def __init__(self, job, threads, decoder):
        paths = sorted(Path(job.location).glob("*.arrow"))
        table = pa.concat_tables(pa.ipc.open_stream(pa.memory_map(str(path))).read_all() for path in paths)
        self.table, self.job, self.threads, self.decoder = table, job, threads, decoder
        self.indices = ShuffledIndices(job)
        torch.set_num_threads(1)

    def load_batch(self, indices):
        rows = pa.concat_tables(self.table.slice(index, 1) for index in indices)
        if self.decoder != "ffmpeg":
            return collate_table(rows, self.job, self.decoder)
        frames = [decode_with_ffmpeg(jpeg) for jpeg in rows["data"].to_pylist()]
        return {"data": spdl.io.to_torch(spdl.io.convert_frames(frames)), "id": torch.tensor(rows["id"].to_pylist())}

    def __iter__(self):
        builder = PipelineBuilder().add_source(self.indices).pipe(self.load_batch, concurrency=self.threads)
        pipeline = builder.add_sink(2).build(num_threads=self.threads, max_failures=0)
        with pipeline.auto_stop():
            yield from pipeline


measure_loader = partial(consumer.measure_loader, SpdlLoader)
