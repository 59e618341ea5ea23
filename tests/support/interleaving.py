"""Interleave the programs of a launch, which Triton's interpreter otherwise runs in turn."""

import functools
import inspect
import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Semaphore, local
from unittest.mock import patch

import triton.language as tl  # noqa: F401  The interpreter looks for it in a kernel's globals.
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, interpreter_builder

# A launch that switches programs more often than this has a deadlock.
MAX_SWITCHES = 20000


class ProgramScheduler:
    """Runs each program on a thread, one at a time, and switches at random at every atomic.

    Attributes:
        atomic_order: The grid index of the program that ran each atomic operation.
    """

    def __init__(self, random, resident_count):
        self.atomic_order = []
        self._random, self._resident_count = random, resident_count
        self._suspended, self._thread_state = Semaphore(0), local()
        self._is_cancelled = False

    def suspend(self):
        """Let the scheduler choose the next program. Return when it chooses the calling one."""
        grid_index = interpreter_builder.grid_idx
        self._suspended.release()
        self._thread_state.resumed.acquire()
        assert not self._is_cancelled, f"the programs switched more than {MAX_SWITCHES} times"
        interpreter_builder.grid_idx = grid_index
        self.atomic_order.append(grid_index)

    def _run_program(self, program, grid_index, resumed, resident):
        self._thread_state.resumed = resumed
        resumed.acquire()
        try:
            interpreter_builder.grid_idx = grid_index
            program()
        finally:
            resident.remove(resumed)
            self._suspended.release()

    def run(self, program, grid_indices):
        """Run `program` at each of `grid_indices`, in random order, a few at a time as SMs do."""
        pending, resident, futures = self._random.sample(grid_indices, len(grid_indices)), [], []
        with ThreadPoolExecutor(len(pending)) as pool:
            switch_count = 0
            while pending or resident:
                while pending and len(resident) < self._resident_count:
                    resident.append(Semaphore(0))
                    arguments = program, pending.pop(), resident[-1], resident
                    futures.append(pool.submit(self._run_program, *arguments))
                switch_count += 1
                self._is_cancelled = switch_count > MAX_SWITCHES
                self._random.choice(resident).release()
                self._suspended.acquire()
        for future in futures:
            future.result()


@contextmanager
def interleave_programs(random, resident_count):
    """Interleave up to `resident_count` programs of each launch, and yield the scheduler."""
    scheduler = ProgramScheduler(random, resident_count)
    initialize, run_atomic = GridExecutor.__init__, InterpreterBuilder.create_atomic_rmw

    def initialize_executor(executor, kernel, *arguments):
        initialize(executor, kernel, *arguments)
        grid_indices = []

        @functools.wraps(kernel)
        def defer_program(**kernel_arguments):
            grid_indices.append(interpreter_builder.grid_idx)
            if len(grid_indices) == math.prod(interpreter_builder.grid_dim):
                scheduler.run(functools.partial(kernel, **kernel_arguments), grid_indices)

        defer_program.__signature__ = inspect.signature(kernel)
        executor.fn = defer_program

    def run_atomic_between_switches(*arguments):
        scheduler.suspend()
        result = run_atomic(*arguments)
        scheduler.suspend()
        return result

    with (
        patch.object(GridExecutor, "__init__", initialize_executor),
        patch.object(InterpreterBuilder, "create_atomic_rmw", run_atomic_between_switches),
    ):
        yield scheduler
