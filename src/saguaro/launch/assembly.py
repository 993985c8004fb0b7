"""From settings to a running engine, in three steps: resolve, plan and build."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from saguaro.checkpoints.checkpoint import Checkpoint
from saguaro.config import Settings
from saguaro.engine.driver import Driver
from saguaro.engine.input_processor import InputProcessor
from saguaro.engine.loop import Engine
from saguaro.engine.trace import Trace
from saguaro.errors import RankError
from saguaro.forks import left_alone_by_forks
from saguaro.kv.files import private_folder
from saguaro.launch.build import build
from saguaro.launch.fitting import Machine
from saguaro.launch.loader import Loader, StartTarget
from saguaro.launch.models import Model, ModelCache
from saguaro.launch.neighbours import ALONE, Neighbours
from saguaro.launch.plan import Plan, make_plan
from saguaro.launch.rank_info import RankInfo
from saguaro.launch.resolve import resolve
from saguaro.launch.splitting import placed, remember
from saguaro.machine.placement import Layout

logger = logging.getLogger(__name__)

OnLoss = Callable[[RankError], None]


@dataclass(frozen=True)
class Assembly(AbstractContextManager["Assembly"]):
    """A running engine, with the plan that it was built from."""

    engine: Engine
    input_processor: InputProcessor
    driver: Driver
    settings: Settings
    target: Checkpoint
    plan: Plan
    owned: ExitStack  # its processes, connections and files

    @property
    def layout(self) -> Layout:
        return self.plan.layout

    def close(self) -> None:
        if not self.driver.is_inherited:
            self.driver.close()
            self.owned.close()

    def __exit__(self, *exception: object) -> None:
        self.close()


def assemble(
    settings: Settings,
    model_cache: ModelCache | None = None,
    on_loss: OnLoss = logger.error,
    neighbours: Neighbours = ALONE,
) -> Assembly:
    """`on_loss` is called from another thread if a tensor-parallel rank is lost, even while the engine is idle."""
    info = RankInfo.of(settings)
    if info.rank > 0:
        from saguaro.launch.ranks import follow

        follow(settings, info)  # never returns

    with ExitStack() as stack:
        # 1. Resolve.
        resolved = stack.enter_context(resolve(settings, {} if model_cache is None else model_cache))
        resolved.target.suppressed_tokens()  # only to refuse a generation config that is not supported
        resolved = neighbours.make_room(resolved)
        settings = resolved.settings
        if settings.prompt_cache:
            private_folder(Path(settings.prompt_cache).expanduser())  # only to refuse one that cannot be used
        machine = Machine.detect(settings, info.local_size)
        placed(resolved, machine)  # only to refuse what cannot fit the memory, before it is downloaded
        traces = [stack.enter_context(closing(Trace(settings.trace)))] if settings.trace else []
        resolved.download()

        # 2. Plan.
        loader = Loader(resolved, _target_starter(settings, info, on_loss, stack), neighbours)
        plan = make_plan(resolved, machine, loader.measure)
        for warning in plan.warnings:
            logger.warning("%s", warning)

        # 3. Build.
        engine, input_processor = build(plan, resolved, loader, stack)
        remember(resolved, machine, plan.layout)
        engine.observers += traces
        logger.info("%s", plan.summary)
        return Assembly(
            engine,
            input_processor,
            Driver(engine),
            settings,
            resolved.target,
            plan,
            left_alone_by_forks(stack.pop_all()),
        )


def _target_starter(settings: Settings, info: RankInfo, on_loss: OnLoss, stack: ExitStack) -> StartTarget:
    if info.size == 1:
        return Model.runner
    from saguaro.launch.ranks import TensorParallelGroup

    return stack.enter_context(closing(TensorParallelGroup(settings, info, on_loss))).runner
