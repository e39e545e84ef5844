"""cuDNN's variant packs. A variant pack holds the addresses for one launch of a plan."""

import struct
from collections.abc import Callable
from ctypes import addressof, c_double, c_float, c_void_p
from operator import itemgetter
from typing import Any

from convtune.backends.cuda.cudnn.binding import check
from convtune.backends.cuda.cudnn.constants import Attr, Kind, Type
from convtune.backends.cuda.cudnn.graph import Uid
from convtune.core.interrupts import Finalized
from convtune.core.problem import Problem

# Looked up once, because reading a member of an enumeration is slow beside a launch.
_PACK, _INT64, _VOID_PTR = Kind.VARIANT_PACK, Type.INT64, Type.VOID_PTR
_UIDS, _POINTERS = Attr.VARIANT_PACK_UNIQUE_IDS, Attr.VARIANT_PACK_DATA_POINTERS
_WORKSPACE = Attr.VARIANT_PACK_WORKSPACE
_pack_address = struct.Struct("P").pack
_ROUNDER = 1.5 * 2**23


class VariantPack(c_void_p, Finalized):
    """A finalized variant pack. It owns the scalars that the plan reads from the host."""

    scalars: Any


class PackMaker:
    """Makes the variant packs for one graph, with few foreign calls. Any thread may use a maker."""

    def __init__(
        self,
        library: Any,
        uids: list[Uid],
        problem: Problem,
        corrections: Callable[[Any, int], int],
    ) -> None:
        """``corrections`` finds their address, given those of the filter and the workspace."""
        self._library, self._count = library, len(uids)
        self._uids = struct.pack(f"{len(uids)}q", *uids)
        self._pack_addresses = struct.Struct(f"{len(uids)}P").pack
        self._select = itemgetter(*(uid - Uid.FIRST for uid in uids))
        self._has_more = any(uid > Uid.Z for uid in uids)
        self._real = c_double if problem.dtype == "float64" else c_float
        self._constants = 3, 1 / 6, _ROUNDER, problem.epilogue.zero_point - _ROUNDER
        self._corrections = corrections

    def make(self, workspace: int, alpha: float, beta: float, *addresses: float) -> VariantPack:
        """Return a pack. ``addresses`` are those of first, second, result, bias and z."""
        library, count, pack = self._library, self._count, VariantPack()
        put = library.cudnnBackendSetAttribute
        if self._has_more:
            pack.scalars = tuple(map(self._real, (alpha, beta, *self._constants)))
            on_host = list(map(addressof, pack.scalars))  # as in ``ON_HOST``
            corrections = self._corrections(addresses[1], workspace)
            addresses += (*on_host[:4], alpha, *on_host[4:], corrections)  # alpha: the scales
        pointers = self._pack_addresses(*self._select(addresses))
        status = (
            library.cudnnBackendCreateDescriptor(_PACK, pack)
            or put(pack, _UIDS, _INT64, count, self._uids)
            or put(pack, _POINTERS, _VOID_PTR, count, pointers)
            or put(pack, _WORKSPACE, _VOID_PTR, 1, _pack_address(workspace))
            or library.cudnnBackendFinalize(pack)
        )
        if pack:
            pack.when_freed(library.cudnnBackendDestroyDescriptor, c_void_p(pack.value))
        if status:
            check(library, status, "make a variant pack")
        return pack
