"""`Images(device="cuda")`: nvImageCodec decodes the JPEGs, and one kernel crops, resizes and flips them.

The work runs on the stream's decoding thread and a CUDA stream of its own. A batch is complete when it is returned.
"""

import dataclasses
import importlib
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from mldpfs.errors import InvalidArgument, MissingDependency
from mldpfs.images.cores import count_allotted_cores
from mldpfs.images.row_origins import RowOrigins
from mldpfs.images.transform import CropPlan, Images
from mldpfs.stream.config.options import Transform

from .device_transfer import resolve_device

_MAX_DECODED_PIXELS = 1 << 27  # in one call of the decoder: 384 MiB of GPU memory
_MAX_DECODER_THREADS = 4
WORKERS_MESSAGE = (
    "Images(device='cuda') cannot run in DataLoader workers: pass num_workers=0. It decodes in advance on a thread"
)


def uses_cuda(transform: Transform) -> bool:
    """Return whether `transform` is an `Images` that has a device."""
    return isinstance(transform, Images) and transform.device is not None


def bind_cuda_images(transforms: Sequence[Transform]) -> list[Transform]:
    """Return `transforms` with a `CudaImages` for each `Images` that has a device.

    Call this on the training thread, whose current device is the meaning of "cuda".
    """
    return [_make_cuda_images(transform) if uses_cuda(transform) else transform for transform in transforms]


def _make_cuda_images(images: Any) -> "CudaImages":
    if get_worker_info():
        raise InvalidArgument(WORKERS_MESSAGE)
    options = {field.name: getattr(images, field.name) for field in dataclasses.fields(images)}
    options["device"] = str(resolve_device(images.device))
    return CudaImages(**options)


class CudaImages(Images):
    """An `Images` whose pixels are a tensor on its device."""

    def _render_batch(self, plan: CropPlan, origins: RowOrigins | None) -> tuple[Any, dict[int, ValueError]]:
        from mldpfs.images.decode import is_complete_jpeg

        decoder = _get_decoder(str(self.device), self.threads or min(count_allotted_cores(), _MAX_DECODER_THREADS))
        jpeg_indices = np.flatnonzero([is_complete_jpeg(image) for image in plan.images])
        group_numbers = np.cumsum(plan.sizes[jpeg_indices].prod(axis=1)) // _MAX_DECODED_PIXELS
        is_pending = np.ones(len(plan.images), bool)
        failures: dict[int, ValueError] = {}
        with decoder.lock, torch.cuda.device(decoder.stream.device), torch.cuda.stream(decoder.stream):
            pixels = torch.empty((len(plan.images), *self.image_shape), dtype=torch.uint8, device=self.device)
            for group_number in np.unique(group_numbers):
                indices = jpeg_indices[group_numbers == group_number]
                output = pixels.permute(0, 2, 3, 1) if self.channels_first else pixels
                is_pending[decoder.render_jpegs(plan, indices, output)] = False
            if cpu_indices := np.flatnonzero(is_pending).tolist():
                cpu_pixels, failures = self._render_on_cpu(plan.select(cpu_indices), None)
                pixels[cpu_indices] = torch.from_numpy(cpu_pixels).to(pixels.device)
                decoder.synchronize()
        pixels.record_stream(torch.cuda.default_stream(pixels.device))  # where the training loop will read it
        return pixels, {cpu_indices[index]: error for index, error in failures.items()}


class _JpegDecoder:
    """nvImageCodec's decoder for one device, and its CUDA stream. Hold `lock` to use it."""

    def __init__(self, device: str, thread_count: int) -> None:
        try:
            self._codec = codec = importlib.import_module("nvidia.nvimgcodec")
            self._kernel = importlib.import_module(".resize_kernel", __package__)
        except ImportError as error:
            raise MissingDependency(
                f"Images(device={device!r}) needs the 'cuda' extra ({error}): "
                "run pip install '.[cuda]' in a clone of mldpfs"
            ) from error
        self.lock = threading.Lock()
        # With a high priority, its short kernels do not wait behind the queued kernels of a training step.
        self.stream = torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]
        kinds = codec.BackendKind.HW_GPU_ONLY, codec.BackendKind.GPU_ONLY, codec.BackendKind.HYBRID_CPU_GPU
        self._decoder = codec.Decoder(self.stream.device.index, thread_count, [codec.Backend(kind) for kind in kinds])
        self._parameters = codec.DecodeParams(apply_exif_orientation=False)

    def render_jpegs(self, plan: CropPlan, indices: np.ndarray[Any, Any], output: torch.Tensor) -> list[int]:
        """Render the images of `plan` at `indices` into `output`. Return the indices of those that were decoded."""
        code_streams = {}
        for index in indices.tolist():
            try:
                code_streams[index] = self._codec.CodeStream(np.frombuffer(plan.images[index].data, np.uint8))
            except RuntimeError:  # the CPU decodes it, or reports why it cannot
                continue
        decoded_images = self._decoder.decode(
            list(code_streams.values()), params=self._parameters, cuda_stream=self.stream.cuda_stream
        )
        rows = []
        for index, decoded in zip(code_streams, decoded_images, strict=True):
            image = plan.images[index]
            array = None if decoded is None else decoded.__cuda_array_interface__
            if array and tuple(array["shape"]) == (image.height, image.width, 3):
                rows.append((index, array["data"][0], array["strides"][0] if array["strides"] else 3 * image.width))
        decoded_indices = [row[0] for row in rows]
        if rows:
            parameters = np.hstack([rows, plan.boxes[decoded_indices], plan.reflections[decoded_indices]])
            device_parameters = torch.from_numpy(parameters).pin_memory().to(output.device, non_blocking=True)
            self._kernel.resize_crops(device_parameters, output)
        self.synchronize()  # the files and the decoded images are freed on return
        return decoded_indices

    def synchronize(self) -> None:
        """Wait for the stream's work, without occupying a core as `Stream.synchronize` does."""
        self.stream.record_event(torch.cuda.Event(blocking=True)).synchronize()  # type: ignore[no-untyped-call]


_get_decoder = cache(_JpegDecoder)
