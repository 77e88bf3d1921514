"""Tables as bytes, for worker processes and checkpoints. Unlike pickle, this omits the rest of a sliced buffer."""

import pyarrow as pa


def encode_stream(table: pa.Table) -> bytes:
    """Return `table` as an Arrow IPC stream, with its chunks and metadata."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())


def decode_stream(data: bytes) -> pa.Table:
    """Return the table in an Arrow IPC stream, after checking that its offsets are within bounds."""
    table = pa.ipc.open_stream(data).read_all()
    table.validate(full=True)
    return table
