"""The third step of a start: makes the objects that a plan describes. It decides nothing."""

from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache, partial

from saguaro.checkpoints.generation import recommended
from saguaro.engine.input_processor import InputProcessor
from saguaro.engine.loop import Engine
from saguaro.engine.scheduler import Scheduler
from saguaro.engine.verifier import Verifier
from saguaro.grammars.compiler import Grammars
from saguaro.grammars.sandbox import sandbox
from saguaro.launch.drafting import make_coupling
from saguaro.launch.loader import Loader
from saguaro.launch.plan import Plan
from saguaro.launch.prompt_caching import open_prompt_cache
from saguaro.launch.resolve import Resolved
from saguaro.launch.speculators import local_speculator
from saguaro.machine.device import device_of
from saguaro.policy.policy import Policy
from saguaro.runtime.runner import Runner
from saguaro.transport.remote import RemoteSpeculator
from saguaro.vision.reader import ImageReader


def build(plan: Plan, resolved: Resolved, loader: Loader, stack: ExitStack) -> tuple[Engine, InputProcessor]:
    """Whatever must be closed with the engine is put on `stack`."""
    stack.callback(sandbox.close)
    layout, capacity = plan.layout, plan.capacity
    target = replace(resolved.target_on(layout.target.device, layout.target.split), aux_layers=plan.aux_layers)
    pool = target.pool(capacity)
    start_target = cache(partial(loader.start_target, target, layout.target_with_spare_cores(), pool))

    # The speculator starts first, so that a child process loads the draft while this one loads the target.
    speculator = resolved.remote or stack.enter_context(
        local_speculator(plan.speculator, plan.draft, loader.take_draft(layout.draft.device), start_target)
    )
    runner = start_target()
    input_processor = _input_processor(plan, resolved, runner, stack)
    if isinstance(speculator, RemoteSpeculator) and not speculator.is_ready:
        speculator.wait_until_ready()

    prompt_cache = open_prompt_cache(resolved.settings, target, runner, stack)
    scheduler = Scheduler(pool, capacity.max_sequences, capacity.max_rows, plan.min_pass_rows, prompt_cache)
    verifier = Verifier(runner, make_coupling(resolved.settings))
    policy = Policy(plan.costs, may_pause=plan.may_pause)
    engine = Engine(scheduler, verifier, speculator, policy)
    engine.observers += loader.timing_checks(layout)
    return engine, input_processor


def _input_processor(plan: Plan, resolved: Resolved, runner: Runner, stack: ExitStack) -> InputProcessor:
    tokenizer = resolved.tokenizer.result()
    eos_ids = resolved.target.eos_ids
    if tokenizer.eos_id is not None:
        eos_ids |= {tokenizer.eos_id}
    suppressed = resolved.target.suppressed_tokens()
    device = plan.layout.target.device
    has_bfloat16 = device_of(device).multiplies_bfloat16()
    return InputProcessor(
        tokenizer,
        runner.pool,
        runner.vocab,
        eos_ids=eos_ids,
        suppressed_ids=suppressed.always,
        suppressed_first_ids=suppressed.first,
        max_length=plan.capacity.max_length,
        tree_config=plan.tree_config,
        defaults=resolved.target.sampling_defaults,
        recommended=recommended(resolved.target.generation_config),
        system=resolved.target.system,
        grammars=Grammars(tokenizer.as_json),
        allow_control_tokens=resolved.settings.allow_control_tokens,
        image_reader=stack.enter_context(closing(ImageReader(resolved.target, device, has_bfloat16))),
        adapters=resolved.target.adapters,
    )
