"""TFRecord: `tf.train.Example`s, the header as JSON and then each sky's fields as raw bytes.

All skies' records have one length, so any of them can be read or written in its place.
"""

import struct
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from resunet_cmb.common.io.datasets.header import DTYPE, Example, Header, Reader
from resunet_cmb.common.outputs import naming_a_full_disk

_BEFORE, _AFTER = 12, 4  # a record's length with its checksum, and the data's checksum


def create(path: Path, header: Header) -> None:
    path.write_bytes(_records([{"header": header.to_json().encode()}], path))


def write(path: Path, header: Header, first: int, examples: Example) -> None:
    rows = list(zip(*examples.values(), strict=True))
    features = ({k: m.tobytes() for k, m in zip(examples, row, strict=True)} for row in rows)
    records = _records(features, path)
    with path.open("r+b") as file:
        file.seek(_record_size(path, 0) + first * (len(records) // len(rows)))
        file.write(records)


def finish(path: Path) -> None:
    """Nothing marks the end: a file is whole if it has the length that its header implies."""


def open_reader(path: Path) -> tuple[Header, Reader]:
    start = _record_size(path, 0)
    header = Header.from_json(_features(path, 0, start).get("header", b""), path)
    size = _record_size(path, start)
    if path.stat().st_size != start + header.count * size:
        raise ValueError(f"{path} is truncated: it lacks some of its {header.count} skies.")

    def read(indices: Sequence[int]) -> Example:
        rows = [_features(path, start + int(index) * size, size) for index in indices]
        return {
            name: np.array([np.frombuffer(row[name], DTYPE).reshape(shape) for row in rows])
            for name, shape in header.shapes.items()
        }

    return header, read


def _records(examples: Iterable[dict[str, bytes]], beside: Path) -> bytes:
    """TensorFlow's writer cannot append, but its files can be joined."""
    import tensorflow as tf

    scratch = beside.with_name("records")
    try:
        with (
            naming_a_full_disk(scratch, "the dataset"),
            tf.io.TFRecordWriter(str(scratch)) as writer,
        ):
            for features in examples:
                example = tf.train.Example()
                for name, value in features.items():
                    example.features.feature[name].bytes_list.value.append(value)
                writer.write(example.SerializeToString(deterministic=True))
        return scratch.read_bytes()
    finally:
        scratch.unlink(missing_ok=True)


def _record_size(path: Path, offset: int) -> int:
    with path.open("rb") as file:
        file.seek(offset)
        size = _BEFORE + struct.unpack("<Q", file.read(8).ljust(8))[0] + _AFTER
    if offset + size > path.stat().st_size:
        raise ValueError(f"{path} is truncated, or is not an uncompressed TFRecord file.")
    return size


def _features(path: Path, offset: int, size: int) -> dict[str, bytes]:
    import tensorflow as tf
    from google.protobuf.message import DecodeError

    with path.open("rb") as file:
        file.seek(offset + _BEFORE)
        try:
            example = tf.train.Example.FromString(file.read(size - _BEFORE - _AFTER))
        except DecodeError as error:
            raise ValueError(f"{path} is damaged. Write it again.") from error
    return {name: b"".join(f.bytes_list.value) for name, f in example.features.feature.items()}
