"""The engine's thread, and the event loop's view of it."""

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
from chiasm_decoder.engine.core import Engine, Updates
from chiasm_decoder.engine.pacing import Pacer, merged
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
        self.milestones: dict[Sequence, tuple[int, asyncio.Event]] = {}  # only the thread touches these
        self.pacer = Pacer()
        engine.before_waiting = self._send
        self.healthy = True
        self.resting = False  # it waits for a command, and is right to
        self.watchdog = asyncio.create_task(self._watch(stall_seconds))
        threading.Thread(target=self._run, name="engine", daemon=True).start()

    @contextmanager
    def outbox(self, sequence: Sequence) -> Iterator[Outbox]:
        """Where the sequence's updates go. Leaving takes it out of the engine."""
        outbox = self.outboxes[sequence] = Outbox()
        try:
            yield outbox
        finally:
            self.outboxes.pop(sequence, None)
            self.commands.put(lambda: self._remove(sequence))

    async def updates(self, outbox: Outbox) -> AsyncGenerator[GenerateOutput, None]:
        """They end without a finish if the engine dies, which sends the gateway to another replica."""
        while self.healthy and (update := await outbox.get()):
            while not (update.finish or outbox.empty()) and (later := outbox.get_nowait()):
                update = merged(update, later)
            yield update
            if update.finish:
                return

    def add(self, sequence: Sequence) -> None:
        self.commands.put(lambda: self.engine.scheduler.add(sequence))

    def give_rows(self, sequence: Sequence, tile: str, rows: Tensor) -> None:
        """Any thread may call this."""
        self.commands.put(lambda: sequence.receive_rows(tile, rows))

    async def reached(self, sequence: Sequence, position: int) -> None:
        """Returns once prefill has come to `position`."""
        event = asyncio.Event()
        self.commands.put(lambda: self.milestones.update({sequence: (position, event)}))
        await event.wait()

    def stop(self) -> None:
        self.healthy = False
        self.commands.put(None)
        self.watchdog.cancel()
        for outbox in self.outboxes.values():
            outbox.put_nowait(None)

    async def _watch(self, seconds: float) -> None:
        def has_work() -> bool:
            return not (self.resting and self.commands.empty())

        def progress() -> tuple[int, int]:
            return self.engine.steps, self.engine.model.backend.progress()

        await until_stalled(has_work, progress, seconds)
        self.stop()

    def _send(self) -> None:
        """Writing them out takes the GIL, so while steps overlap they wait until the next is queued."""
        if updates := self.pacer.take(time.monotonic(), everything=self._has_nothing_to_run()):
            self.loop.call_soon_threadsafe(self._deliver, updates)

    def _deliver(self, updates: Updates) -> None:
        for sequence, update in updates:
            if outbox := self.outboxes.get(sequence):
                outbox.put_nowait(update)
            if update.finish:
                self.outboxes.pop(sequence, None)

    def _run(self) -> None:
        try:
            while self._take_commands():
                for sequence, update in self.engine.step():
                    self.pacer.add(sequence, update)
                if not self.engine.in_flight:
                    self._send()
                self._report_milestones()
        except BaseException:
            log.exception("The engine has died.")
            self.loop.call_soon_threadsafe(self.stop)

    def _take_commands(self) -> bool:
        """Runs those that have come, and waits for one if there is nothing else to do. False means stop."""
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
        """Sequences that cannot run, although none of them waits for rows, are stuck."""
        sequences = [*self.engine.scheduler.running, *self.engine.scheduler.waiting]
        return not sequences or any(sequence.incoming or sequence.deferred for sequence in sequences)

    def _report_milestones(self) -> None:
        for sequence, (position, event) in list(self.milestones.items()):
            if sequence.num_computed_tokens >= position:
                del self.milestones[sequence]
                self.loop.call_soon_threadsafe(event.set)

    def _remove(self, sequence: Sequence) -> None:
        self.engine.scheduler.remove(sequence)
        self.milestones.pop(sequence, None)
        sequence.rows.clear()
