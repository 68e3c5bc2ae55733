"""XLA's distributed runtime: one client over all processes, and the meetings of their ranks."""

import contextlib
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from wholeop.engine.coordination import Service
from wholeop.engine.meetings import SAME_PROGRAMS, Meetings
from wholeop.engine.peers import Agreement, Peers
from wholeop.engine.presence import Beacon

_LABEL = "_wholeop_label"


class Cluster:
    def __init__(self, peers: Peers, service: Service, make_client: Callable[[], Any]) -> None:
        self.peers = peers
        self.service = service
        self.agreement = Agreement(peers, peers.store, "call of shard", SAME_PROGRAMS)
        self.gatherings: set[str] = set()
        """The digests of the programs that only give each rank all of a tensor."""
        self.isolates_collectives = False
        """Whether each must run as a program of its own."""
        self._meetings = Meetings(peers)
        self._has_run: set[str] = set()
        with peers.watched("the other ranks' devices"), service.connecting():
            self.client = make_client()

    def expect_meetings(self) -> None:
        if self.peers.show_presence is None:
            self.peers.show_presence = Beacon(self.peers).show

    def is_new(self, digest: str) -> bool:
        return digest not in self._has_run

    def label(self, buffer: Any, origin: str) -> None:
        """No rank has all of a split buffer, so the ranks tell one from another by its origin."""
        setattr(buffer, _LABEL, origin)

    def meet(self, digest: str, arguments: list[Any], checksum: str, has_room: bool) -> bool:
        """Returns once all ranks have come to this sharded program, with the same arguments.

        Gives whether all have room for it. If so, they must run it.
        """
        origins = (getattr(x, _LABEL, "") for x in arguments if not x.is_fully_replicated)
        split = zlib.crc32(" ".join(origins).encode())
        deed = f"the program {digest} on the split inputs {split:08x} and whole ones {checksum}"
        is_gathering = digest in self.gatherings
        return self._meetings.attend(deed, is_gathering, not self.is_new(digest), has_room)

    @contextlib.contextmanager
    def running(self, digest: str | None, results: list[Any]) -> Iterator[None]:
        """For a program with collectives. Only a sharded one, which all ranks run, has a digest."""
        peers = self.peers
        with contextlib.ExitStack() as stack:
            if digest is not None and self.is_new(digest):
                self._has_run.add(digest)
                stack.enter_context(self.service.connecting())
            stack.enter_context(peers.watched("a program with collectives"))
            try:
                yield
            except Exception as error:
                # Some of its collectives have run, so the ranks are out of step for good.
                cause = str(error).splitlines()[0] if str(error) else type(error).__name__
                if "gloo" in cause.lower() or "nccl" in cause.lower():
                    peers.fail(f"another rank has ended or cannot be reached: {cause}")
                peers.report(f"a program with collectives failed: {cause}")
                raise
        if digest is not None:
            for index, buffer in enumerate(results[0]):
                self.label(buffer, f"result {index} of round {self._meetings.round}")
