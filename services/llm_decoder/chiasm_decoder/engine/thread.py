"""Runs the engine on a thread of its own, and connects it to the event loop."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import contextmanager

from torch import Tensor

from chiasm_core.protocol.messages import GenerateOutput
from chiasm_core.tasks import until_stalled
from chiasm_decoder.engine.core import Engine
from chiasm_decoder.engine.pacing import Pacer, merged
from chiasm_decoder.scheduling.scheduler import Outputs
from chiasm_decoder.scheduling.sequence import Sequence

log = logging.getLogger(__name__)

Outbox = asyncio.Queue[GenerateOutput | None]


class EngineThread:
    """Only the thread touches the scheduler. Commands reach it in order, so a cancel never overtakes."""

    def __init__(self, engine: Engine, stall_seconds: float) -> None:
        self.engine = engine
        self.loop = asyncio.get_running_loop()
        self.commands: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self.outboxes: dict[Sequence, Outbox] = {}
        # The position that each feeder waits for. Only the engine's thread uses this.
        self.milestones: dict[Sequence, tuple[int, asyncio.Event]] = {}
        self.pacer = Pacer()
        engine.before_waiting = self._send
        self.healthy = True
        self.resting = False  # the thread waits for a command because it has nothing to run
        self.stall_seconds = stall_seconds
        self.watchdog = asyncio.create_task(self._watch(stall_seconds))
        self.thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self.thread.start()

    @contextmanager
    def outbox(self, sequence: Sequence) -> Iterator[Outbox]:
        """The queue that gets a sequence's outputs. Leaving the context aborts the sequence."""
        outbox = self.outboxes[sequence] = Outbox()
        try:
            yield outbox
        finally:
            self.outboxes.pop(sequence, None)
            self.commands.put(lambda: self._remove(sequence))

    async def updates(self, outbox: Outbox) -> AsyncGenerator[GenerateOutput, None]:
        """A sequence's outputs. If the engine dies they end with no finish, and the gateway fails over."""
        while self.healthy and (output := await outbox.get()):
            while not (output.finish or outbox.empty()) and (later := outbox.get_nowait()):
                output = merged(output, later)
            yield output
            if output.finish:
                return

    def add(self, sequence: Sequence) -> None:
        self.commands.put(lambda: self.engine.scheduler.add(sequence))

    def give_embeddings(self, sequence: Sequence, tile: str, embeddings: Tensor) -> None:
        self.commands.put(lambda: self.engine.scheduler.add_embeddings(sequence, tile, embeddings))

    async def wait_for_prefill(self, sequence: Sequence, position: int) -> None:
        """Returns once the sequence's prefill has computed the tokens before `position`."""
        event = asyncio.Event()
        self.commands.put(lambda: self.milestones.update({sequence: (position, event)}))
        await event.wait()

    async def wait_for_commands(self) -> None:
        """Returns once the commands so far have run, such as the removal of a cancelled sequence."""
        event = asyncio.Event()
        self.commands.put(lambda: self.loop.call_soon_threadsafe(event.set))
        await event.wait()

    def stop(self) -> None:
        self.healthy = False
        self.commands.put(None)
        self.watchdog.cancel()
        for outbox in self.outboxes.values():
            outbox.put_nowait(None)

    async def close(self) -> None:
        """Stops the thread and waits for its last step, unless it has stalled."""
        seconds = self.stall_seconds if self.healthy else 0
        self.stop()
        await asyncio.to_thread(self.thread.join, seconds)

    async def _watch(self, seconds: float) -> None:
        def has_work() -> bool:
            return not (self.resting and self.commands.empty())

        def progress() -> tuple[int, int]:
            return self.engine.steps, self.engine.model.backend.progress()

        await until_stalled(has_work, progress, seconds)
        self.stop()

    def _send(self) -> None:
        """Passes outputs on. Writing them takes the GIL, so overlapped steps first launch their successor."""
        if outputs := self.pacer.take(time.monotonic(), everything=self._has_nothing_to_run()):
            self.loop.call_soon_threadsafe(self._deliver, outputs)

    def _deliver(self, outputs: Outputs) -> None:
        for sequence, output in outputs:
            if outbox := self.outboxes.get(sequence):
                outbox.put_nowait(output)
            if output.finish:
                self.outboxes.pop(sequence, None)

    def _run(self) -> None:
        try:
            while self._take_commands():
                for sequence, output in self.engine.step():
                    self.pacer.add(sequence, output)
                if not self.engine.in_flight:
                    self._send()
                self._report_milestones()
        except BaseException:
            log.exception("The engine has died.")
            self.loop.call_soon_threadsafe(self.stop)

    def _take_commands(self) -> bool:
        """Runs the queued commands, waiting for one if there is no other work. Returns False to stop."""
        wait = self._has_nothing_to_run()
        while wait or not self.commands.empty():
            self.resting = wait and self._may_rest()
            command = self.commands.get()
            self.resting = wait = False
            if not command:
                return False
            command()
        return True

    def _has_nothing_to_run(self) -> bool:
        return self.engine.idle or not self.engine.busy

    def _may_rest(self) -> bool:
        """False if sequences cannot run although none waits for embeddings: the watchdog sees a stall."""
        sequences = [*self.engine.scheduler.running, *self.engine.scheduler.waiting]
        return not sequences or any(
            sequence.embeddings.incoming or sequence.embeddings.deferred for sequence in sequences
        )

    def _report_milestones(self) -> None:
        for sequence, (position, event) in list(self.milestones.items()):
            if sequence.num_computed_tokens >= position:
                del self.milestones[sequence]
                self.loop.call_soon_threadsafe(event.set)

    def _remove(self, sequence: Sequence) -> None:
        self.engine.scheduler.finish(sequence)
        self.milestones.pop(sequence, None)
