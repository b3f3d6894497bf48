"""A tile's rows on the wire and in the store: this header, then the rows as they lie in memory."""

import struct

HEADER = struct.Struct("<8sII")  # the dtype's name, rows, width
