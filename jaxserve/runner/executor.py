"""The one way to change what is on the devices: an ordered stream of commands.

A command is plain data, so other hosts can replay the stream. Every device runs every program,
on its own share of the state that is split and on its own copy of the rest.
"""

import logging
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar, get_args

import jax
from jax.sharding import Mesh, NamedSharding
from jax.stages import Compiled, Lowered

from jaxserve.compilation.programs import ProgramCache
from jaxserve.layers.residual import AXIS
from jaxserve.runner.state import DeviceState, Part
from jaxserve.utils.container import usable_cores
from jaxserve.utils.progress import progress_bar, progress_line
from jaxserve.weights.sharding import on_each_device

Payload = TypeVar("Payload")

logger = logging.getLogger(__name__)

_WHOLE, _SPLIT = jax.P(), jax.P(AXIS)
_SPLIT_STATE = ("weights", "adapters", "kv", "states")


@dataclass(frozen=True)
class Program(Generic[Payload]):
    """A pure `function(size, payload, state)`, which returns the new state and a result.

    It sees only the parts of the state that it `reads` and `updates`. The latter are donated.
    """

    function: Callable[[int, Payload, DeviceState], tuple[DeviceState, Any]]
    idle_payloads: Mapping[int, Payload]
    """For each size that it is used at, a payload that changes nothing."""
    reads: tuple[Part, ...] = ()
    updates: tuple[Part, ...] = ()
    takes: Any = _WHOLE
    gives: Any = _WHOLE
    """How the payload and the result are split, as `shard_map`'s specs."""
    is_served: bool = True
    """False for one that only the Python API launches, and a server needn't wait for."""


class Command(NamedTuple):
    program: str
    size: int
    payload: Any
    """A pytree of NumPy arrays, whose shapes follow from the size."""


class Executor:
    def __init__(
        self, mesh: Mesh, facts: object = None, compiler_options: dict[str, Any] | None = None
    ) -> None:
        """With `facts`, which is all that its programs depend on, it keeps them on disk."""
        self.mesh, self.is_cpu = mesh, mesh.devices.flat[0].platform == "cpu"
        self.sharding = NamedSharding(mesh, _WHOLE)
        self.relay: Callable[[Command], None] | None = None
        """Tells the other hosts of a command."""
        self.routines: dict[str, Callable[[Any], None]] = {}
        """Commands that each host carries out in Python, on one array of integers."""
        self.programs: dict[str, Program] = {}
        self.state = DeviceState()
        self._cache, self._compiler_options = ProgramCache(mesh, facts), compiler_options
        self._is_warm = False
        self._compiled: dict[tuple[str, int], Compiled] = {}
        self._allocators: dict[tuple[Part, ...], Callable[[], dict[Part, Any]]] = {}
        self._scratch: list[Part] = []

    @property
    def num_compiled(self) -> int:
        return len(self._compiled)

    def add(self, name: str, program: Program[Payload]) -> Callable[[int, Payload], Any]:
        """Returns the function that launches it, at a size and with a payload."""
        self.programs[name] = program
        return lambda size, payload: self.execute(Command(name, size, payload))

    def sharding_of(self, name: Part) -> NamedSharding:
        """A leaf that is split holds the devices' shares end to end, along its first axis."""
        return NamedSharding(self.mesh, _SPLIT if name in _SPLIT_STATE else _WHOLE)

    def allocator(self, create: Callable[[], dict[Part, Any]]) -> Any:
        """`create` makes one device's state."""
        names = jax.eval_shape(on_each_device(create, self.mesh, (), _WHOLE))
        shardings = {name: self.sharding_of(name) for name in names}
        specs = {name: sharding.spec for name, sharding in shardings.items()}
        return jax.jit(on_each_device(create, self.mesh, (), specs), out_shardings=shardings)

    def declare(
        self, name: str, create: Callable[[], dict[Part, Any]], lasts: bool = False
    ) -> None:
        """Adds state that has only its shapes until `allocate`.

        Unless it `lasts`, the state is of no use while the engine is idle, but as a cache.
        """
        prepared = self._cache.prepare(
            f"allocate_{name}", (), lambda: self.allocator(create).lower()
        )
        allocator = prepared()
        shapes = allocator.out_info
        self.state = self.state.with_parts(shapes)
        self.release(shapes)
        self._allocators[tuple(shapes)] = allocator
        if not lasts:
            self._scratch += shapes

    def allocate(self) -> None:
        """Gives memory to all declared state that has none."""
        for names, allocator in self._allocators.items():
            leaves = jax.tree.leaves(self.state.part(names[0]))
            if not any(isinstance(leaf, jax.Array) for leaf in leaves):
                self.state = self.state.with_parts(allocator())

    def release(self, names: Iterable[Part] | None = None) -> None:
        """Frees state, by default all that doesn't last. Its shapes stay, to compile against."""

        def free(name: Part, array: Any) -> jax.ShapeDtypeStruct:
            if isinstance(array, jax.Array) and not array.is_deleted():
                array.block_until_ready().delete()
            return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=self.sharding_of(name))

        for name in self._scratch if names is None else names:
            shapes = jax.tree.map(partial(free, name), self.state.part(name))
            self.state = self.state.with_parts({name: shapes})

    def execute(self, command: Command) -> Any:
        """Launches the command on every host, and returns its result without waiting for it."""
        if self.relay:
            self.relay(command)
        routine = self.routines.get(command.program)
        return routine(command.payload) if routine else self.execute_here(command)

    def execute_here(self, command: Command) -> Any:
        program, state = self.programs[command.program], self.state
        reads, updates = (
            list(map(state.part, program.reads)),
            list(map(state.part, program.updates)),
        )
        updated, result = self.compiled(command)(command.payload, reads, updates)
        self.state = state.with_parts(dict(zip(program.updates, updated, strict=True)))
        return result

    def compiled(self, command: Command) -> Compiled:
        if command[:2] not in self._compiled:
            if self._is_warm:
                logger.warning("A step is waiting for the program %s_%d", *command[:2])
            self._compiled[command[:2]] = self._prepare(command, announces=True)()
        return self._compiled[command[:2]]

    def lower(self, command: Command) -> Lowered:
        program = self.programs[command.program]

        def run(payload: Any, reads: list[Any], updates: list[Any]) -> tuple[list[Any], Any]:
            parts = dict(zip(program.reads + program.updates, reads + updates, strict=True))
            before = DeviceState().with_parts(parts)
            after, result = program.function(command.size, payload, before)
            for name in set(get_args(Part)) - set(program.updates):
                assert after.part(name) is before.part(name), f"{run.__name__} changes {name}"
            return list(map(after.part, program.updates)), result

        run.__name__ = f"{command.program}_{command.size}"
        names = program.reads, program.updates
        reads, updates = (list(map(self.state.part, group)) for group in names)
        read, updated = ([self.sharding_of(name).spec for name in group] for group in names)
        gives = updated, program.gives
        jitted = jax.jit(
            on_each_device(run, self.mesh, (program.takes, read, updated), gives),
            donate_argnums=2,
            out_shardings=jax.tree.map(partial(NamedSharding, self.mesh), gives),
            compiler_options=self._compiler_options,
        )
        return jitted.lower(command.payload, reads, updates)

    def warm_up(self) -> None:
        """Compile all that a server needs, and run each once. Call it before any request."""
        self.compile_all(served_only=True)
        for command in self.idle_commands(served_only=True):
            self.execute_here(command)
        jax.block_until_ready(self.state)
        self._is_warm = True

    def compile_all(self, served_only: bool = False, threads: int | None = None) -> None:
        """Every program at every size. By default, on a thread for each core."""
        commands = [c for c in self.idle_commands(served_only) if c[:2] not in self._compiled]
        if not commands:
            return
        pool = ThreadPoolExecutor(threads or usable_cores())
        with progress_bar("Compiling", len(commands)) as advance, ExitStack() as on_exit:
            on_exit.callback(pool.shutdown, cancel_futures=True)  # Ctrl-C needn't wait for them.
            # Lowering holds the interpreter's lock, and compiling doesn't.
            compiling = {pool.submit(self._prepare(command)): command for command in commands}
            for done in as_completed(compiling):
                self._compiled[compiling[done][:2]] = done.result()
                advance(1)

    def close(self) -> None:
        self.state = DeviceState()
        for held in (self.programs, self.routines, self._compiled, self._allocators):
            held.clear()

    def _prepare(self, command: Command, announces: bool = False) -> Callable[[], Compiled]:
        program = self.programs[command.program]
        state = [self.state.part(name) for name in (*program.reads, *program.updates)]
        name = f"{command.program}_{command.size}"

        def lower() -> Lowered:
            if announces:
                progress_line(f"Compiling {name}")
            return self.lower(command)

        has_users_code = "processors" in program.updates
        return self._cache.prepare(name, (command.payload, state), lower, has_users_code)

    def idle_commands(self, served_only: bool) -> list[Command]:
        return [
            Command(name, size, payload)
            for name, program in self.programs.items()
            if program.is_served or not served_only
            for size, payload in program.idle_payloads.items()
        ]
