"""Reading, writing, importing and mapping with Ray."""

from mldpfs.pipelines.ray.datasource import Sink, Source
from mldpfs.pipelines.ray.functions import import_data, map, read, write

__all__ = ["Sink", "Source", "import_data", "map", "read", "write"]
