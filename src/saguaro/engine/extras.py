"""Lays out what a pass's rows bring beside their tokens: images, and the choice of adapter."""

from collections.abc import Sequence as Many

import numpy as np

from saguaro.engine.sequence import Sequence
from saguaro.kv.batch import POSITION, SHARED, TOKEN, Batch, Extras, Span
from saguaro.models.blocks.extras import Columns
from saguaro.ops.backend import Logits
from saguaro.runtime.runner import Runner
from saguaro.vision.prompt import PromptImages


def forward(runner: Runner, sequences: Many[Sequence], spans: Many[Span]) -> Logits:
    """As `Runner.forward`, with a span for each sequence."""
    if not any(sequence.images or sequence.adapter is not None for sequence in sequences):
        return runner.forward(spans)
    seeing = {
        sequence: sequence.images
        for sequence, span in zip(sequences, spans, strict=True)
        if sequence.images and sequence.images.affects(span.start, span.start + len(span.tokens))
    }
    adapters = runner.adapters_for({sequence.adapter for sequence in sequences if sequence.adapter is not None})
    if not (seeing or adapters):
        return runner.forward(spans)
    # All of a model's images have the same form.
    example = next(iter(seeing.values()), None)
    extras = Extras(example.vectors, example.angle_pairs, adapters) if example else Extras(adapters=adapters)
    columns = Columns(extras, runner.hidden)
    batch = Batch.of(spans, runner.pool.page_size)
    states = np.zeros((len(batch.rows), columns.width), np.float32)
    for flag in (columns.is_text, columns.has_usual_angles, *columns.does_not_use.values()):
        states[:, flag] = 1
    batch = batch._replace(states=states, extras=extras, image_ends=np.zeros(len(states), np.int32))

    end = 0
    for sequence, span in zip(sequences, spans, strict=True):
        rows = slice(end, end + len(span.tokens))
        end = rows.stop
        if sequence.adapter is not None:
            states[rows, columns.uses[sequence.adapter]] = 1
            states[rows, columns.does_not_use[sequence.adapter]] = 0
        if sequence in seeing:
            _add_images(batch, rows, seeing[sequence], columns)
    return runner.run(batch)


def _add_images(batch: Batch, own: slice, images: PromptImages, columns: Columns) -> None:
    assert batch.states is not None and batch.image_ends is not None
    rows, states, ends = batch.rows[own], batch.states[own], batch.image_ends[own]
    positions = rows[:, POSITION]
    for run in images.runs:
        inside = (positions >= run.start) & (positions < run.stop)
        if inside.any():
            states[inside, columns.is_text] = 0
            states[inside, columns.image] = run.features[positions[inside] - run.start]
            rows[inside, TOKEN] = images.rules.filler_token
            if images.rules.sees_ahead != "nowhere":
                ends[inside] = run.stop
    if images.rules.sees_ahead == "everywhere":
        rows[:, SHARED] = np.maximum(rows[:, SHARED], ends)
    if images.angle_pairs:
        # The text before the first image has the usual angles, so that it is the same as in a prompt with none.
        moved = positions >= images.runs[0].start
        states[moved, columns.has_usual_angles] = 0
        states[moved, columns.cos_sin] = images.cos_sin(positions[moved])
