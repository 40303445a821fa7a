"""The host's record of a pool: how many sequences hold each page, and what the pages contain."""

import collections

NO_PAGE = -1


class PagePool:
    """A page that nobody holds is free. It keeps its hash, and so can be found again, until it is handed out anew."""

    def __init__(self, pages: int) -> None:
        self._ref_counts = [0] * pages
        self._hashes: list[bytes | None] = [None] * pages
        self._by_hash: dict[bytes, int] = {}
        # In the order of handing out: pages without a hash, and then the least recently used.
        self._free = collections.OrderedDict.fromkeys(range(pages))

    @property
    def free(self) -> int:
        return len(self._free)

    def has(self, content: bytes | None) -> bool:
        return content in self._by_hash

    def is_held(self, content: bytes | None) -> bool:
        """Whether a sequence holds the page with this hash. Taking it then uses up no free page."""
        return content in self._by_hash and self._ref_counts[self._by_hash[content]] > 0

    def take(self, content: bytes | None = None) -> int:
        """The page with this hash, or else a free one, which the caller must fill."""
        if content in self._by_hash:
            page = self._by_hash[content]
            self._free.pop(page, None)
        else:
            page, _ = self._free.popitem(last=False)
            old_content = self._hashes[page]
            if old_content:
                del self._by_hash[old_content]
            self._hashes[page] = content
            if content:
                self._by_hash[content] = page
        self._ref_counts[page] += 1
        return page

    def take_all(self, contents: list[bytes | None]) -> list[int]:
        """A page for each hash. Cached pages are taken first, so that none is handed out for other content."""
        found = [self.take(content) if content in self._by_hash else NO_PAGE for content in contents]
        return [self.take(content) if page == NO_PAGE else page for content, page in zip(contents, found, strict=True)]

    def release(self, page: int) -> None:
        self._ref_counts[page] -= 1
        if not self._ref_counts[page]:
            self._free[page] = None
            self._free.move_to_end(page, last=self._hashes[page] is not None)
