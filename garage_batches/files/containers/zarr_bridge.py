"""The store through which zarr reads our files. Importing this imports zarr."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype


class Bridge(Store):
    """Files of known sizes, of which `read(name, start, stop)` gives the bytes.

    zarr's own stores take a file that has gone for a chunk that holds only the fill value.
    """

    supports_writes = supports_partial_writes = supports_deletes = supports_listing = False

    def __init__(
        self, sizes: Mapping[str, int], read: Callable[[str, int, int], bytes], *, is_remote: bool
    ) -> None:
        super().__init__(read_only=True)
        self._sizes, self._read, self._is_remote = sizes, read, is_remote

    def __eq__(self, other: object) -> bool:
        return self is other

    async def exists(self, key: str) -> bool:
        """Whether the file was there when the store was opened."""
        return key in self._sizes

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        """The bytes of a file that `exists`."""
        if (size := self._sizes.get(key)) is None:
            return None
        if byte_range is None:
            start, stop = 0, size
        elif isinstance(byte_range, RangeByteRequest):
            start, stop = byte_range.start, byte_range.end
        elif isinstance(byte_range, OffsetByteRequest):
            start, stop = byte_range.offset, size
        else:
            start, stop = max(size - byte_range.suffix, 0), size
        if self._is_remote:  # so that zarr's other reads need not wait
            return prototype.buffer.from_bytes(
                await asyncio.to_thread(self._read, key, start, stop)
            )
        return prototype.buffer.from_bytes(self._read(key, start, stop))

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        """`get`, for each file and range."""
        return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

    def _unsupported(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("This store only reads chunks.")

    set = set_partial_values = delete = list = list_prefix = list_dir = _unsupported
