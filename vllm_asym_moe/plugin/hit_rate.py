"""The caches' hit rate in the log. A thread writes it, since a replayed graph runs no Python."""

import threading
import weakref
from collections.abc import Sequence

from vllm_asym_moe.core.cache import ExpertCache
from vllm_asym_moe.core.log import logger
from vllm_asym_moe.plugin.offload_plan import size_text


class HitRate:
    """For one model's caches, which it does not keep alive. Its thread ends with them."""

    def __init__(self, caches: Sequence[ExpertCache], seconds: float | None) -> None:
        """With no `seconds` between the lines, there are none."""
        self._last = weakref.WeakKeyDictionary(dict.fromkeys(caches, (0, 0)))
        self._seconds, self._stop = seconds, threading.Event()
        weakref.finalize(caches[0], self._stop.set)

    def start(self) -> None:
        """After the warm-up, whose routing would mislead the policy as well as the reader."""
        for cache in self._last:
            cache.clear()
        if self._seconds:
            threading.Thread(target=self._run, name="asym_moe hit rate", daemon=True).start()

    def _run(self) -> None:
        while not self._stop.wait(self._seconds):
            self.report()

    def report(self) -> None:
        """On the reads since the last line, if there were any."""
        hits = misses = copied = 0
        for cache, last in list(self._last.items()):
            now = self._last[cache] = cache.recent_counts
            if now[0] < last[0] or now[1] < last[1]:  # a reload has cleared it
                last = 0, 0
            hits, misses = hits + now[0] - last[0], misses + now[1] - last[1]
            copied += (now[1] - last[1]) * cache.pool.nbytes // cache.capacity
        if reads := hits + misses:
            line = "asym_moe expert cache hit rate: %.1f%% of %s reads; %s copied to the GPU"
            logger.info(line, 100 * hits / reads, f"{reads:,}", size_text(copied))
