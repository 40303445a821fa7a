"""Programs that are compiled once, for shapes known before any array exists."""

import concurrent.futures
import contextlib
import functools
import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh

from jaxrlhf.cache import cache_folder
from jaxrlhf.log import logger
from jaxrlhf.runtime import hosts
from jaxrlhf.runtime.allocator import make_room, release_freed_memory
from jaxrlhf.runtime.mesh import abstract_array
from jaxrlhf.runtime.out_of_memory import PROGRAM_NOTE
from jaxrlhf.runtime.platform import platform_of


class Program:
    """A jitted function with declared inputs. Other shapes are an error, so it can never recompile.

    `inputs` are trees of `ShapeDtypeStruct`s with shardings, and `outputs` a matching prefix tree of shardings.
    `transient` describes all arrays that exist as it starts, other than models and optimisers.
    """

    def __init__(
        self,
        name: str,
        fn: Callable[..., Any],
        inputs: tuple[Any, ...],
        outputs: Any,
        donate: tuple[int, ...] = (),
        transient: Any = (),
    ) -> None:
        self.name = name
        self.inputs = inputs
        self.transient = transient
        self._mesh = jax.tree.leaves(outputs)[0].mesh
        self.device = self._mesh.devices.flat[0]  # One of those that it runs on.
        self.compiler_options = platform_of(self.device).compiler_options
        # Set these before it compiles.
        self.is_one_graph = False  # On a GPU, whether its loops run without the host.
        self.overlaps_collectives = False  # With the products of a scan over layers.
        self.stand_in: Callable[..., Any] | None = None  # Answers in its place when `plan` rehearses a step.
        self._jitted = jax.jit(fn, out_shardings=outputs, donate_argnums=donate)
        self._compiled: jax.stages.Compiled | None = None
        self._compiling = threading.Lock()

    def trace(self) -> jax.stages.Traced:
        return self._jitted.trace(*self.inputs)

    @property
    def is_compiled(self) -> bool:
        return self._compiled is not None

    @property
    def compiled(self) -> jax.stages.Compiled:
        with self._compiling:
            if self._compiled is None:
                self._compiled = self.trace().lower().compile(self._options())
        return self._compiled

    def __call__(self, *arguments: Any) -> Any:
        """Host values, which must be the same on every host, are placed as the inputs declare."""
        if self.stand_in:
            return self.stand_in(*arguments)
        try:
            if self.device.platform == "cpu":
                make_room(self._allocated_bytes)
            return self.compiled(*jax.tree.map(placed, self.inputs, arguments))
        except jax.errors.JaxRuntimeError as error:
            error.add_note(PROGRAM_NOTE + self.name)
            raise

    @functools.cached_property
    def _allocated_bytes(self) -> int:
        """The memory that each call allocates."""
        memory: Any = self.compiled.memory_analysis()
        return memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes

    def _options(self) -> dict[str, Any]:
        graph = platform_of(self.device).graph_options if self.is_one_graph else {}
        overlap = _overlap_options(self._mesh) if self.overlaps_collectives else {}
        return graph | overlap | self.compiler_options


@functools.cache
def _overlap_options(mesh: Mesh) -> dict[str, Any]:
    """The platform's options for overlapping collectives, or none if this version of the compiler refuses them."""
    options = dict(platform_of(mesh.devices.flat[0]).overlap_options)
    if mesh.size == 1 or not options:
        return {}
    try:
        jax.jit(jax.numpy.negative).lower(abstract_array(mesh, (), "float32")).compile(options)
    except jax.errors.JaxRuntimeError as error:
        logger.warning(f"Collectives will overlap less, as this compiler refuses our options for that: {error}")
        return {}
    return options


def placed(wanted: jax.ShapeDtypeStruct, value: Any) -> jax.Array:
    if isinstance(value, jax.Array):
        return value
    array = np.asarray(value, wanted.dtype)
    return jax.make_array_from_callback(array.shape, wanted.sharding, lambda index: array[index])


def shardings_of(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, tree)


def zeros_program(name: str, shapes: Any, transient: Any = ()) -> Program:
    def zeros() -> Any:
        return jax.tree.map(lambda leaf: jax.numpy.zeros(leaf.shape, leaf.dtype), shapes)

    return Program(name, zeros, (), shardings_of(shapes), transient=transient)


@contextlib.contextmanager
def compiling_ahead(programs: Sequence[Program]) -> Iterator[None]:
    """Compiles on spare cores. If a compilation fails, the program's first call repeats it and raises the error."""
    pool = concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 4))
    if jax.process_count() == 1:  # Several hosts may tune kernels together, and so must compile in one order.
        for program in programs:
            compiling = pool.submit(getattr, program, "compiled")
            compiling.add_done_callback(lambda _: release_freed_memory())
    try:
        yield
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def compile_now(programs: Sequence[Program]) -> None:
    """Returns once all are compiled, so that no later call has to."""
    waiting = [program for program in programs if not program.is_compiled]
    with compiling_ahead(waiting):
        for program in waiting:
            program.compiled  # noqa: B018


def use_compilation_cache() -> None:
    """Keeps compiled programs between runs: in the user's folder for JAX's cache, or else in ours.

    Only host 0 writes the cache. GPU hosts tune kernels together, so one that compiles would wait 24 hours for one
    that has found the program in its cache. So hosts that do not share the folder use none, which costs no time.
    """
    given = jax.config.values["jax_compilation_cache_dir"]
    folder = hosts.on_each(lambda: str(cache_folder("programs")) if given is None else given)
    if given is None:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    path = epath.Path(folder) if folder else None
    problem = hosts.on_leader(lambda: _why_unusable(path) if path else None)
    if problem:  # JAX would warn for each program.
        logger.warning(f"Compiled programs are not cached, as the folder {folder} cannot be used: {problem}.")
        folder = None
    elif hosts.not_sharing(path):
        logger.info("Compiled programs are not cached, as the hosts share no JAX_COMPILATION_CACHE_DIR.")
        folder = None
    if folder != given:
        jax.config.update("jax_compilation_cache_dir", folder)
        compilation_cache.reset_cache()  # JAX looks at the setting only in its first compilation.


def _why_unusable(folder: epath.Path) -> str | None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        return error.strerror or str(error)
    return None


@contextlib.contextmanager
def traced(folder: epath.Path) -> Iterator[None]:
    """Writes a trace of the devices and of the step's phases, for XProf and Perfetto."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # Every Python call would bury the rest.
    with tempfile.TemporaryDirectory() as scratch:  # The profiler cannot write to a bucket.
        with jax.profiler.trace(scratch, profiler_options=options):
            yield
        for file in Path(scratch).rglob("*.*"):
            target = folder / file.relative_to(scratch)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(file.read_bytes())
    logger.info(f"The step's trace is in {folder}.")


class CompilationCounter:
    """Counts every program that JAX compiles or takes from its cache, ours or not, while it is entered."""

    def __init__(self) -> None:
        self.count = 0

    def __enter__(self) -> "CompilationCounter":
        jax.monitoring.register_event_duration_secs_listener(self._on_event)
        return self

    def __exit__(self, *_: object) -> None:
        jax.monitoring.unregister_event_duration_listener(self._on_event)

    def take(self) -> int:
        """The count since the last call."""
        count, self.count = self.count, 0
        return count

    def _on_event(self, event: str, duration_secs: float, **_: str | int) -> None:
        if event == "/jax/core/compile/backend_compile_duration":
            self.count += 1
