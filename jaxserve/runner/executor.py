"""The one way to change what is on the device: an ordered stream of commands.

A command is plain data, so the stream could be replayed on another host.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.stages import Compiled, Lowered

from jaxserve.progress import progress_bar

# With conditionals and loops, which XLA leaves out by default, each program is one CUDA graph.
_GPU_OPTIONS = {
    "xla_gpu_enable_command_buffer": (
        "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,CONDITIONAL,WHILE"
    )
}


@dataclass(frozen=True)
class Program:
    """A pure `function(size, payload, *reads, *updates)`, which returns `(*updates, result)`.

    `reads` and `updates` name parts of the device's state. Those that it updates are donated.
    """

    function: Callable[..., tuple]
    idle_payloads: Mapping[int, Any]
    """For each size that it is used at, a payload that changes nothing."""
    reads: tuple[str, ...] = ()
    updates: tuple[str, ...] = ()


class Command(NamedTuple):
    program: str
    size: int
    payload: Any
    """A pytree of NumPy arrays, whose shapes follow from the size."""


class Executor:
    def __init__(self, device: jax.Device) -> None:
        self.is_cpu = device.platform == "cpu"
        self.sharding = NamedSharding(Mesh(np.array([device]), ("model",)), jax.P())
        self.programs: dict[str, Program] = {}
        self.state: dict[str, Any] = {}
        self._compiled: dict[tuple[str, int], Compiled] = {}
        self._scratch: dict[tuple[str, ...], Callable[[], dict[str, Any]]] = {}

    @property
    def num_compiled(self) -> int:
        return len(self._compiled)

    def allocate(self, create: Callable[[], dict[str, Any]], lasts: bool = False) -> None:
        """Unless it `lasts`, the state is of no use while the engine is idle, but as a cache."""
        allocate = jax.jit(create, out_shardings=self.sharding)
        self.state |= (created := allocate())
        if not lasts:
            self._scratch[tuple(created)] = allocate

    def release(self, names: Iterable[str] | None = None) -> None:
        """Frees state, by default all that doesn't last. Its shapes stay, to compile against."""

        def free(array: Any) -> jax.ShapeDtypeStruct:
            if isinstance(array, jax.Array):
                array.block_until_ready().delete()
            return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=self.sharding)

        for name in chain.from_iterable(self._scratch) if names is None else names:
            self.state[name] = jax.tree.map(free, self.state[name])

    def reallocate(self) -> None:
        for allocate in self._scratch.values():
            self.state |= allocate()

    def execute(self, command: Command) -> Any:
        """Launches the command, and returns its result without waiting for it."""
        program, state = self.programs[command.program], self.state
        reads, updates = [state[n] for n in program.reads], [state[n] for n in program.updates]
        *updated, result = self.compiled(command)(command.payload, reads, updates)
        state.update(zip(program.updates, updated, strict=True))
        return result

    def compiled(self, command: Command) -> Compiled:
        if command[:2] not in self._compiled:
            self._compiled[command[:2]] = self.lower(command).compile()
        return self._compiled[command[:2]]

    def lower(self, command: Command) -> Lowered:
        program = self.programs[command.program]

        def run(payload: Any, reads: Sequence[Any], updates: Sequence[Any]) -> tuple:
            return program.function(command.size, payload, *reads, *updates)

        run.__name__ = f"{command.program}_{command.size}"
        reads, updates = ([self.state[n] for n in ns] for ns in (program.reads, program.updates))
        jitted = jax.jit(
            run,
            donate_argnames="updates",
            out_shardings=self.sharding,
            compiler_options=None if self.is_cpu else _GPU_OPTIONS,
        )
        return jitted.lower(command.payload, reads, updates)

    def warm_up(self) -> None:
        """Compile every program at every size, and run each once. Call it before any request."""
        self.compile_all()
        for command in self._idle_commands():
            self.execute(command)
        jax.block_until_ready(self.state)

    def compile_all(self) -> None:
        if not (commands := [c for c in self._idle_commands() if c[:2] not in self._compiled]):
            return
        pool = ThreadPoolExecutor(os.cpu_count())
        with progress_bar("Compiling", len(commands)) as advance, ExitStack() as on_exit:
            on_exit.callback(pool.shutdown, cancel_futures=True)  # Ctrl-C needn't wait for them.
            # Lowering holds the interpreter's lock, and compiling doesn't.
            compiling = {pool.submit(self.lower(command).compile): command for command in commands}
            for done in as_completed(compiling):
                self._compiled[compiling[done][:2]] = done.result()
                advance(1)

    def close(self) -> None:
        for held in (self.state, self.programs, self._compiled, self._scratch):
            held.clear()

    def _idle_commands(self) -> list[Command]:
        return [
            Command(name, size, payload)
            for name, program in self.programs.items()
            for size, payload in program.idle_payloads.items()
        ]
