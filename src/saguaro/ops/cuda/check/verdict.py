"""Tunes a model's kernels, and decides which features this card may use, if it may be used at all.

The *plain* kernels have every feature off. They must agree with the reference ops, and give a row the same bits alone,
in a tree and in a prompt. A feature must then give the plain kernels' bits, inside graphs too.
"""

import logging
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from saguaro.errors import DeviceError
from saguaro.kv.batch import Batch
from saguaro.ops.cuda.card import Card
from saguaro.ops.cuda.check import against_reference
from saguaro.ops.cuda.check.sandbox import ROWS, Sandbox
from saguaro.ops.cuda.graphs import Passes
from saguaro.ops.cuda.launcher import Features, Launcher
from saguaro.ops.cuda.ops import Model
from saguaro.ops.cuda.sampling import Sampling
from saguaro.ops.cuda.tuner import tune

logger = logging.getLogger(__name__)

_PLAIN = Features()
# For a row alone, and for the tree.
_BUCKETS = (1, 2 * ROWS)

# Takes each line of a report. None of them has a path or a text in it.
Report = Callable[[str], None]


class SelfCheck:
    def __init__(self, model: Model, report: Report) -> None:
        self._sandbox = Sandbox(model)
        self._card = Card.of(model.device)
        self._report = report
        # Making passes runs the model once.
        Passes(self._sandbox.recording, _PLAIN, ())
        self._ways = self._sandbox.ways()

    def usable(self, wanted: Features) -> Features:
        self._check_ops()
        expected = self._check_order()
        if self._fault(wanted, expected) is None:
            features = wanted
        else:
            features = self._one_by_one(wanted, expected)
            # A fault may have left the device unusable.
            if fault := self._fault(features, expected):
                raise self._refusal(f"a pass {fault}")
        self._report(f"features in use: {', '.join(map(_spelled, features.names)) or 'none'}")
        if features.tuned_tiles:
            for (shape, rows), tile in self._sandbox.model.tiling.chosen.items():
                bits = shape.form.bits or 8 * shape.dtype.itemsize
                self._report(f"tile for {rows} rows by {shape.outputs}x{shape.inputs} in {bits} bits: {tile}")
        return features

    def check_sampling(self, sampling: Sampling) -> None:
        if not against_reference.samples_rightly(sampling, self._sandbox.model.device):
            raise self._refusal("the filters or the draw differ from the reference")
        self._report("filters and draw: the reference's tokens")

    def _check_ops(self) -> None:
        [batch] = self._ways.get("in a tree") or self._ways["in a block"]
        for op, error in against_reference.op_errors(self._sandbox, batch).items():
            if error > against_reference.TOLERANCE:
                raise self._refusal(f"the kernels of `{op}` differ from the reference by {error:.0%}")
            self._report(f"{op}: within {error:.1e} of the reference")

    def _check_order(self) -> Tensor:
        """Returns the logits that every way gives."""
        (first_way, expected), *others = self._logits(Passes(self._sandbox.model, _PLAIN, ())).items()
        for way, logits in others:
            if not torch.equal(logits, expected):
                raise self._refusal(f"a row has other bits {way} than {first_way}")
        self._report(f"equal bits: {', '.join(self._ways)}")
        return expected

    def _one_by_one(self, wanted: Features, expected: Tensor) -> Features:
        kept = _PLAIN
        for name in wanted.names:
            more = replace(kept, **{name: True})
            if fault := self._fault(more, expected):
                line = f"turned off {_spelled(name)}, with which a pass {fault}"
                logger.warning("The GPU's self-check %s. The text is not affected.", line)
                self._report(line)
            else:
                kept = more
        return kept

    def _fault(self, features: Features, expected: Tensor) -> str | None:
        model = self._sandbox.model
        try:
            if features.tuned_tiles:
                model.tiling.examples.clear()
                Passes(model, replace(features, tuned_tiles=False), ())  # which shows the shapes of the products
                tune(Launcher(features), model.tiling, self._card)
            found = self._logits(Passes(model, features, _BUCKETS))
        except Exception as error:  # compilers and drivers raise all kinds, and their messages may have paths
            logger.debug("With %s:", features, exc_info=True)
            return f"raised {type(error).__name__}"
        return next((f"has other bits {way}" for way, own in found.items() if not torch.equal(own, expected)), None)

    def _logits(self, passes: Passes) -> dict[str, Tensor]:
        def logits_of(batch: Batch) -> Tensor:
            return passes(batch).logits.nan_to_num()  # a copy, in which NaN equals itself

        return {way: torch.cat([logits_of(batch) for batch in batches]) for way, batches in self._ways.items()}

    def _refusal(self, cause: str) -> DeviceError:
        self._report(f"FAILED: {cause}")
        return DeviceError(
            f"the self-check failed on the {self._card}: {cause}. Use --backend torch or --device cpu, "
            "and please send us what `saguaro bench MODEL --check` prints"
        )


def _spelled(feature: str) -> str:
    return feature.replace("_", " ")
