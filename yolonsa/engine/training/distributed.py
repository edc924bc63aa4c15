"""Distributed training with PyTorch DDP. Only rank 0 accesses the run directory."""

import atexit
import gc
import os
import pickle
import socket
import sys
import time
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

import torch
from torch import Tensor, distributed

from yolonsa.engine.acceleration.devices import select_device
from yolonsa.engine.training.events import EventEmitter
from yolonsa.errors import YolonsaError
from yolonsa.interrupts import interrupt_worker, start_worker

POLL_INTERVAL_SECONDS = 0.1
ERROR_FILE, EVENT_FILE = "error.txt", "events.pickle"  # in the directory that the parent shares with its ranks


@dataclass(frozen=True)
class DistributedContext:
    """A process's rank in its process group, and the collectives that a run uses. The default is one process."""

    rank: int = 0
    world_size: int = 1
    skip_collectives: bool = False  # for timing rank 0's step while the other ranks wait

    @property
    def is_main_process(self) -> bool:
        """Whether this is rank 0."""
        return self.rank == 0

    def run_and_broadcast[Value](self, compute: Callable[[], Value]) -> Value:
        """Run `compute` on rank 0. Every rank then returns its result, or raises its `YolonsaError`."""
        if self.world_size == 1 or self.skip_collectives:
            return compute()
        payload: list[Any] = [None]
        if self.is_main_process:
            try:
                payload[0] = compute()
            except YolonsaError as error:
                payload[0] = error
        distributed.broadcast_object_list(payload)
        if isinstance(payload[0], YolonsaError):
            raise payload[0]
        return payload[0]

    def gather_objects[Value](self, value: Value) -> list[Value]:
        """Return every rank's picklable `value`, in rank order, on every rank."""
        values = [value] * self.world_size
        if self.world_size > 1 and not self.skip_collectives:
            distributed.all_gather_object(values, value)
        return values

    def merge_dictionaries[Key, Value](self, values: dict[Key, Value]) -> dict[Key, Value]:
        """Return the union of every rank's `values`, on every rank. The lowest rank's value of a key is kept."""
        return dict(ChainMap(*self.gather_objects(values)))

    def map_shards[Item, Result](
        self, process_shard: Callable[[Sequence[Item]], Sequence[Result]], items: Sequence[Item]
    ) -> list[Result]:
        """Divide `items` among the ranks. Each gets all results in order, or raises the first `YolonsaError`."""
        if self.world_size == 1 or self.skip_collectives:
            return list(process_shard(items))
        start, stop = (len(items) * rank // self.world_size for rank in (self.rank, self.rank + 1))
        own_results: Sequence[Result] | YolonsaError
        try:
            own_results = process_shard(items[start:stop]) if start < stop else []
        except YolonsaError as error:
            own_results = error
        results: list[Result] = []
        for shard_results in self.gather_objects(own_results):
            if isinstance(shard_results, YolonsaError):
                raise shard_results
            results += shard_results
        return results

    def broadcast_tensors(self, tensors: list[Tensor]) -> None:
        """Overwrite `tensors` on every rank with those of rank 0, in one collective."""
        if self.world_size > 1 and not self.skip_collectives and tensors:
            flat = torch.cat([tensor.flatten() for tensor in tensors])
            distributed.broadcast(flat, 0)
            chunks = flat.split([tensor.numel() for tensor in tensors])
            torch._foreach_copy_(
                tensors, [chunk.view_as(tensor) for chunk, tensor in zip(chunks, tensors, strict=True)]
            )


def is_distributed_launch() -> bool:
    """Return whether torchrun or `launch_workers` started this process as one of several ranks."""
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ


@contextmanager
def init_distributed(device: str | None) -> Iterator[DistributedContext]:
    """Join the process group of torchrun or `launch_workers`, if there is one, and yield this process's context."""
    if not is_distributed_launch():
        yield DistributedContext()
        return
    if not distributed.is_initialized():
        use_nccl = select_device(device).type == "cuda" and distributed.is_nccl_available()  # Windows has no NCCL
        distributed.init_process_group(
            "nccl" if use_nccl else "gloo",
            os.environ.get("YOLONSA_RENDEZVOUS", "env://"),
            timedelta(hours=24),  # the other ranks wait while rank 0 validates or trains a labeller's head
            int(os.environ["WORLD_SIZE"]),
            int(os.environ["RANK"]),
        )
        atexit.register(_destroy_process_group)
    yield DistributedContext(distributed.get_rank(), distributed.get_world_size())


def _destroy_process_group() -> None:
    gc.collect()  # a DDP wrapper in a reference cycle keeps the group's threads alive, and they abort Python at exit
    distributed.destroy_process_group()


def _forward_events(event_file: IO[bytes], emit_event: EventEmitter) -> None:
    """Emit the complete events that rank 0 has appended to `event_file` since the last call."""
    while True:
        offset = event_file.tell()
        try:
            method_name, event = pickle.load(event_file)
        except EOFError, pickle.UnpicklingError:
            event_file.seek(offset)
            return
        emit_event(method_name, event)


def launch_workers(world_size: int, request: str, emit_event: EventEmitter) -> None:
    """Run `yolonsa.engine.rank` once for each device of this machine.

    The ranks rendezvous through a private directory and communicate on loopback, whereas torchrun listens on every
    interface.

    Args:
        world_size: The number of processes.
        request: The serialised arguments of `yolonsa.engine.rank`.
        emit_event: Receives rank 0's events in this process.

    Raises:
        YolonsaError: If a rank raised one, or exited with a non-zero code.
    """
    with TemporaryDirectory() as temporary_directory, ExitStack() as stack:
        error_path = Path(temporary_directory, ERROR_FILE)
        # A file, because Windows cannot pass a further descriptor to a child process.
        event_file = stack.enter_context(Path(temporary_directory, EVENT_FILE).open("w+b"))
        loopback = "Loopback Pseudo-Interface 1" if sys.platform == "win32" else socket.if_indextoname(1)
        environment = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, **os.environ}
        environment["YOLONSA_RENDEZVOUS"] = f"file://{temporary_directory}/rendezvous"
        environment["OMP_NUM_THREADS"] = str(max(1, torch.get_num_threads() // world_size))
        workers = []
        for rank in map(str, range(world_size)):
            rank_environment = environment | {"WORLD_SIZE": str(world_size), "RANK": rank, "LOCAL_RANK": rank}
            # A rank exits when its standard input closes, so none outlives this block or this process.
            worker = start_worker("yolonsa.engine.rank", [request, temporary_directory], rank_environment)
            workers.append(stack.enter_context(worker))
        try:
            while not any(exit_codes := [worker.poll() for worker in workers]) and None in exit_codes:
                _forward_events(event_file, emit_event)
                time.sleep(POLL_INTERVAL_SECONDS)
            _forward_events(event_file, emit_event)
        except KeyboardInterrupt:
            for worker in workers:
                interrupt_worker(worker)
            workers[0].wait()
            for worker in workers[1:]:
                worker.communicate()  # after KeyboardInterrupt, Popen.__exit__ waits for only 0.25 seconds
            raise
        if error_path.exists():
            raise YolonsaError(error_path.read_text(encoding="utf-8"))
        if any(exit_codes):
            raise YolonsaError(
                f"A training process failed (exit codes by rank: {exit_codes}). Continue with resume=True."
            )
