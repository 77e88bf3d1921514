from functools import partial
from pathlib import Path

import boto3
import webdataset
from torch.utils.data import DataLoader

from benchmarks.suites.loader import consumer, shapes
from benchmarks.suites.loader.sides.torch_batches import build_worker_options, collate_rows, skip_collation


def write_dataset(source, target, chunk_mb):
    # An integer mtime avoids an extended header for each tar member.
    with webdataset.ShardWriter(f"{target}/%05d.tar", maxsize=chunk_mb << 20, encoder=False, mtime=1) as writer:
        for index, sample in enumerate(shapes.iter_samples(shapes.load_table(source))):
            writer.write({"__key__": str(index), "data": bytes(sample["data"])})


def _list_shards(job):
    if not job.remote:
        return sorted(map(str, Path(job.location).glob("*.tar")))
    # Signed URLs let it use curl, which starts far sooner than the AWS command line.
    bucket, prefix = job.location.removeprefix("s3://").split("/", 1)
    client = boto3.client("s3")
    keys = [item["Key"] for item in client.list_objects_v2(Bucket=bucket, Prefix=f"{prefix}/")["Contents"]]
    return [client.generate_presigned_url("get_object", {"Bucket": bucket, "Key": key}) for key in keys]


def open_loader(job, workers=0, decoder=None):
    def collate_samples(samples):
        return collate_rows(
            [{"data": sample["data"], "id": int(sample["__key__"])} for sample in samples], job, decoder
        )

    shards = _list_shards(job)
    dataset = webdataset.WebDataset(shards, shardshuffle=len(shards), empty_check=False).shuffle(500)
    dataset = dataset.batched(job.shape.batch_size, collation_fn=collate_samples)
    return DataLoader(dataset, batch_size=None, collate_fn=skip_collation, **build_worker_options(workers))


measure_loader = partial(consumer.measure_loader, open_loader)
