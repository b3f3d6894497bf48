"""Lets KV cache groups and recurrent states share one buffer, so that each takes what the load needs.

The buffer is divided into pages of one size, as in Jenga. A page belongs to one pool at a time, and holds
a whole number of its blocks, for all of its layers. A page that no sequence references can go to any pool.
"""

from array import array
from collections import OrderedDict
from collections.abc import Iterable

from chiasm_decoder.cache.blocks import NULL_BLOCK, BlockPool
from chiasm_decoder.cache.capacity import PageFormat
from chiasm_decoder.cache.states import StatePool


class Pages:
    """The pages in which no block is referenced."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.free = list(reversed(range(count)))
        self.evictable: OrderedDict[int, PagedPool] = OrderedDict()  # with cached blocks, in LRU order
        self.promised = 0  # that running sequences are about to need, so a pool with a choice leaves them

    @property
    def available(self) -> int:
        return len(self.free) + len(self.evictable)

    def take(self) -> int:
        if self.free:
            return self.free.pop()
        page, owner = self.evictable.popitem(last=False)
        owner.clear(page)
        return page


class PagedPool(BlockPool):
    """A block pool that takes pages as it needs them. It fills one at a time, whose rest is in `free`.

    A *hole* is an unreferenced block in a page that has referenced ones. Only this pool can use it.
    """

    def __init__(self, pages: Pages, format: PageFormat, window: int | None = None) -> None:
        super().__init__(0, window)
        self.pages = pages
        self.format = format
        self.size = pages.count * format.blocks
        self.ref_counts = array("i", bytes(4 * pages.count * format.stride))
        self.referenced: dict[int, int] = {}  # by page, the number of its blocks that are, if any
        self.pages_with_holes: set[int] = set()
        self.holes = 0

    @property
    def available(self) -> int:
        return self.holes + self.pages.available * self.format.blocks

    @property
    def num_referenced(self) -> int:
        return len(self.referenced) * self.format.blocks - self.holes

    def pages_for(self, blocks: int) -> int:
        """The pages that so many more blocks take. Freeing blocks returns pages only if each fills one."""
        return blocks if self.format.blocks == 1 else max(0, -((self.holes - blocks) // self.format.blocks))

    def allocate(self) -> int:
        # Evicting the least recently used page is best for the prefix cache. But once most of the unused
        # memory is in holes, they are filled first, the fullest page's first, so that other pages drain.
        fills_holes = self.holes > max(0, (self.pages.available - self.pages.promised) * self.format.blocks)
        if not self.free or (fills_holes and self.free[0] // self.format.stride not in self.referenced):
            page = max(self.pages_with_holes, key=self.referenced.__getitem__) if fills_holes else None
            self.free = self.clear(self.pages.take() if page is None else page)
        self._reference(block := self.free.pop())
        return block

    def share(self, keys: list[bytes]) -> list[int]:
        blocks = list(map(self.by_key.__getitem__, keys))
        for block in blocks:
            self._reference(block)
        return blocks

    def evict(self, key: bytes) -> None:
        if (block := self.by_key.get(key, NULL_BLOCK)) >= 0 and not self.ref_counts[block]:
            del self.by_key[self.key_of.pop(block)]
            if (page := block // self.format.stride) not in self.referenced:
                self._give_back(page)

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if block >= 0:
                self.ref_counts[block] -= 1
                if not self.ref_counts[block] and not self._count(page := block // self.format.stride, -1):
                    self._give_back(page)

    def clear(self, page: int) -> list[int]:
        """Evicts a page's unreferenced blocks and returns them, the first last."""
        blocks = [block for block in reversed(self.format.blocks_of(page)) if not self.ref_counts[block]]
        for block in blocks:
            if block in self.key_of:
                del self.by_key[self.key_of.pop(block)]
        if self.free and self.free[0] // self.format.stride == page:
            self.free = []
        return blocks

    def _reference(self, block: int) -> None:
        self.ref_counts[block] += 1
        if self.ref_counts[block] == 1 and self._count(page := block // self.format.stride, 1) == 1:
            self.pages.evictable.pop(page, None)

    def _count(self, page: int, change: int) -> int:
        """Changes a page's number of referenced blocks, and returns it."""
        before = self.referenced.pop(page, 0)
        if count := before + change:
            self.referenced[page] = count
        self.holes += (bool(count) - bool(before)) * self.format.blocks - change
        (self.pages_with_holes.add if 0 < count < self.format.blocks else self.pages_with_holes.discard)(page)
        return count

    def _give_back(self, page: int) -> None:
        if any(map(self.key_of.__contains__, self.format.blocks_of(page))):
            self.pages.evictable[page] = self
        else:
            self.clear(page)
            self.pages.evictable.pop(page, None)
            self.pages.free.append(page)


class PagedStatePool(PagedPool, StatePool):
    """Recurrent states and their snapshots, in pages."""
