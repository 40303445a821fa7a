"""The host's record of a pool: how many sequences hold each page, and what the pages contain."""

import collections

NO_PAGE = -1


class PagePool:
    """A page that nobody holds is free. It keeps its hash, and so can be found again, until it is handed out anew."""

    def __init__(self, pages: int) -> None:
        self._ref_counts = [0] * pages
        self._digests: list[bytes | None] = [None] * pages
        self._by_digest: dict[bytes, int] = {}
        # In the order of handing out: pages without a hash, and then the least recently used.
        self._free = collections.OrderedDict.fromkeys(range(pages))

    @property
    def free(self) -> int:
        return len(self._free)

    def has(self, digest: bytes | None) -> bool:
        return digest in self._by_digest

    def is_held(self, digest: bytes | None) -> bool:
        """Whether a sequence holds the page with this hash. Taking it then uses up no free page."""
        return digest in self._by_digest and self._ref_counts[self._by_digest[digest]] > 0

    def take(self, digest: bytes | None = None) -> int:
        """The page with this hash, or else a free one, which the caller must fill."""
        if digest in self._by_digest:
            page = self._by_digest[digest]
            self._free.pop(page, None)
        else:
            page, _ = self._free.popitem(last=False)
            old_digest = self._digests[page]
            if old_digest:
                del self._by_digest[old_digest]
            self._digests[page] = digest
            if digest:
                self._by_digest[digest] = page
        self._ref_counts[page] += 1
        return page

    def take_all(self, digests: list[bytes | None]) -> list[int]:
        """A page for each hash. Cached pages are taken first, so that none is handed out for other tokens."""
        found = [self.take(digest) if digest in self._by_digest else NO_PAGE for digest in digests]
        return [self.take(digest) if page == NO_PAGE else page for digest, page in zip(digests, found, strict=True)]

    def release(self, page: int) -> None:
        self._ref_counts[page] -= 1
        if not self._ref_counts[page]:
            self._free[page] = None
            self._free.move_to_end(page, last=self._digests[page] is not None)
