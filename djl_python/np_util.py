"""Lists of arrays as bytes, under the names that handlers import."""

from protocol.wire.ndlist import from_nd_list, to_nd_list, to_npz

__all__ = ["from_nd_list", "to_nd_list", "to_npz"]
