"""Data parallelism on a CPU. A small network's operations are too short to share among threads.

So forked replicas of the objective, which share its weights, each load and compute a part of every batch.
"""

import math
import mmap
import multiprocessing
import pickle
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from cpc_speech.data.batches.loader import Loaded, WindowReader
from cpc_speech.data.batches.plan import Windows
from cpc_speech.model.errors import InputError
from cpc_speech.model.objectives.base import Objective, Totals, add_up
from cpc_speech.model.objectives.whole_batch import gathering_by
from cpc_speech.training.process.hardware import Hardware
from cpc_speech.training.process.signals import SIGNALS
from cpc_speech.training.step.optimiser import Threads
from cpc_speech.training.step.stepper import Outcome, Stepper, as_columns, is_out_of_memory
from cpc_speech.validation.threads import torch_threads

Batch = Windows | Loaded  # still to be read, or read by a loader process


class Part(NamedTuple):
    """One replica's rows of one batch."""

    rows: Batch
    number: int  # the batch's
    share: float  # of the batch's windows
    replicas: int  # that have a part of it


class Done(NamedTuple):
    """What a replica has found in its parts of one step."""

    totals: list[Totals]
    problems: dict[str, str]
    has_gradient: list[bool]  # for each weight


class Stepped(NamedTuple):
    outcome: Outcome
    windows: int
    problems: dict[str, str]  # of the audio files
    waited: float  # seconds, for audio to be read


def replica_count(objective: Objective, batch_size: int, hardware: Hardware) -> int:
    """One for each of PyTorch's threads, or fewer if that leaves the largest part no larger."""
    # Once autograd has started its threads for a GPU, it refuses to work in a forked process.
    can_fork = sys.platform == "linux" and not torch.accelerator.is_available()
    can_fork = can_fork and not multiprocessing.current_process().daemon
    mixes_windows = any(isinstance(each, nn.modules.batchnorm._BatchNorm) for each in objective.modules())
    if hardware.device.type != "cpu" or mixes_windows or not can_fork:
        return 1
    largest_part = math.ceil(batch_size / torch.get_num_threads())
    return math.ceil(batch_size / largest_part)


def _in_shared_memory(tensor: Tensor) -> Tensor:
    """A copy. The mapping is anonymous, since `share_memory_` needs room in /dev/shm."""
    memory = mmap.mmap(-1, tensor.nbytes)
    return torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape).copy_(tensor.detach())


def _send(connection: Connection, message: Any) -> None:
    connection.send_bytes(pickle.dumps(message))  # `send` would put each tensor in /dev/shm


class Replicas(ExitStack):
    """This process is replica 0, and updates the weights. The others exist within the context."""

    def __init__(self, stepper: Stepper, reader: WindowReader, count: int) -> None:
        super().__init__()
        self.stepper = stepper
        self.reader = reader
        self.count = count
        self.index = 0
        self.connections: list[Connection] = []  # to the others; in those, the one to replica 0
        self.gradients: list[list[Tensor]] = []  # of each of the others
        self.waited = 0.0

    def __enter__(self) -> Self:
        if self.count > 1:
            with ExitStack() as undo:
                undo.callback(self.close)
                self._start()
                undo.pop_all()
        return self

    def _start(self) -> None:
        self.enter_context(torch_threads(1))
        weights = self.stepper.weights
        for weight in weights:
            weight.data = _in_shared_memory(weight)
        context = multiprocessing.get_context("fork")
        for index in range(1, self.count):
            ours, theirs = context.Pipe()
            self.connections.append(self.enter_context(ours))
            self.gradients.append([_in_shared_memory(weight) for weight in weights])
            process = context.Process(target=self._serve, args=(index, theirs), daemon=True)
            with theirs:
                process.start()
            self.callback(process.join)
            self.callback(process.kill)
        self.threads = Threads(self.enter_context(ThreadPoolExecutor(self.count)), self.count)

    def step(self, step: int, batches: dict[int, Batch], learning_rate: float) -> Stepped:
        """As `Stepper.step`."""
        self.waited = 0.0
        windows = sum(map(_size, batches.values()))
        if self.count > 1 and (gathered := self._gradients_within_memory(batches)):
            totals, problems = gathered
            norms = self.stepper.update(step, learning_rate, self.threads)
            return Stepped(Outcome(totals, norms), windows, problems, self.waited)
        loaded = {number: self._load(batch) for number, batch in batches.items()}
        outcome = self.stepper.step(step, {number: x.batch for number, x in loaded.items()}, learning_rate)
        problems = {file: reason for each in loaded.values() for file, reason in each.problems.items()}
        return Stepped(outcome, windows, problems, self.waited)

    def _load(self, batch: Batch) -> Loaded:
        began = time.monotonic()
        loaded = batch if isinstance(batch, Loaded) else self.reader[batch]
        self.waited += time.monotonic() - began
        return loaded

    def _gradients_within_memory(self, batches: dict[int, Batch]) -> tuple[Totals, dict[str, str]] | None:
        """None if the memory ran out. This process then goes on alone, and can take a batch in pieces."""
        try:
            return self._gradients(batches)
        except (EOFError, ConnectionError):
            raise InputError("a training process was killed, perhaps for lack of memory") from None
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        self.close()
        self.count = 1
        return None

    def _gradients(self, batches: dict[int, Batch]) -> tuple[Totals, dict[str, str]]:
        own, *theirs = self._deal(batches)
        for connection, parts in zip(self.connections, theirs, strict=True):
            _send(connection, (parts, len(batches)))
        totals, problems, _ = self._compute(own, len(batches))
        for connection, gradients in zip(self.connections, self.gradients, strict=True):
            done: Done = self._receive(connection)
            totals += done.totals
            problems |= done.problems
            for weight, gradient, exists in zip(
                self.stepper.weights, gradients, done.has_gradient, strict=True
            ):
                if exists:
                    weight.grad = gradient.clone() if weight.grad is None else weight.grad.add_(gradient)
        return add_up(totals), problems

    def _deal(self, batches: dict[int, Batch]) -> list[list[Part]]:
        """Each replica's parts. A batch with few windows leaves the last replicas out."""
        dealt: list[list[Part]] = [[] for _ in range(self.count)]
        for number, batch in batches.items():
            windows = _size(batch)
            replicas = min(self.count, windows)
            for index in range(replicas):
                rows = slice(index * windows // replicas, (index + 1) * windows // replicas)
                share = (rows.stop - rows.start) / windows
                dealt[index].append(Part(_rows_of(batch, rows), number, share, replicas))
        return dealt

    def _compute(self, parts: list[Part], batches: int) -> Done:
        stepper = self.stepper
        stepper.clear_gradients()
        totals = []
        problems: dict[str, str] = {}
        for part in parts:
            loaded = self._load(part.rows)
            problems |= loaded.problems
            stepper.hardware.seed(stepper.seed, part.number, 1 + self.index)
            with gathering_by(partial(self._gather, part)):
                totals.append(stepper.backward(torch.tensor(part.share / batches), *as_columns(loaded.batch)))
        return Done(totals, problems, [weight.grad is not None for weight in stepper.weights])

    def _gather(self, part: Part, own: Tensor) -> Tensor:
        if self.index:
            _send(self.connections[0], own.numpy(force=True))
            arrays = self._receive(self.connections[0])
        else:
            others = self.connections[: part.replicas - 1]
            arrays = [own.numpy(force=True), *map(self._receive, others)]
            for connection in others:
                _send(connection, arrays)
        rows = [torch.from_numpy(array) for array in arrays]
        # Every replica computes the whole loss, which its share must then not scale down.
        rows[self.index] = own.detach() + (own - own.detach()) / part.share if own.requires_grad else own
        return torch.cat(rows)

    def _receive(self, connection: Connection) -> Any:
        message = pickle.loads(connection.recv_bytes())
        if isinstance(message, Exception):
            raise message
        return message

    def _serve(self, index: int, connection: Connection) -> None:
        """The life of a forked replica. It ends with replica 0, however that ends."""
        for number in SIGNALS:  # one that is sent to the whole group must let the step finish
            signal.signal(number, signal.SIG_IGN)
        for inherited in self.connections:
            inherited.close()
        self.index = index
        self.connections = [connection]
        with suppress(EOFError, ConnectionError):
            while True:
                parts, batches = self._receive(connection)
                try:
                    done = self._compute(parts, batches)
                except Exception as error:
                    _send(connection, error)
                    continue
                for weight, shared in zip(self.stepper.weights, self.gradients[-1], strict=True):
                    if weight.grad is not None:
                        shared.copy_(weight.grad)
                _send(connection, done)


def _size(batch: Batch) -> int:
    return len(batch.batch.audio if isinstance(batch, Loaded) else batch.rows)


def _rows_of(batch: Batch, rows: slice) -> Batch:
    if isinstance(batch, Loaded):  # copies, since a view would be pickled with all that it is a view of
        return Loaded(batch.batch.rows(torch.arange(rows.start, rows.stop)), batch.problems)
    return Windows(batch.rows[rows], batch.offsets[rows], batch.speakers[rows], batch.samples)
