"""Save a run's models: as checkpoints, as its final `model/`, and when it stops on an error."""

from collections.abc import Sequence
from contextlib import suppress

from callgrove.errors import CallgroveError, Interrupted
from callgrove.models.notes import NOTES_FILE, Notes
from callgrove.runs.checkpoints import Checkpoints, Progress
from callgrove.runs.folder import RunFolder
from callgrove.training.engine import Engine
from callgrove.util.signals import mute_closed_output
from callgrove.util.storage import flush, write_text
from callgrove.util.tracebacks import describe


class Saver:
    def __init__(self, engine: Engine, folder: RunFolder) -> None:
        self._engine, self._folder, self._checkpoints = engine, folder, Checkpoints(folder)
        self._saved: Progress | None = None

    def save(self, progress: Progress, names: Sequence[str] = ()) -> None:
        if progress != self._saved:
            # Otherwise a power cut could keep the checkpoint and lose its steps' metrics.
            flush(self._folder.path / "metrics.jsonl")
            self._checkpoints.save(progress, self._engine.models, self._engine.templates)
            self._saved = progress
        if names:
            self._folder.note(
                named=self._folder.named_steps() | dict.fromkeys(names, progress.step)
            )
        self._checkpoints.prune(self._engine.config.checkpoint)

    def export(self, step: int) -> None:
        config = self._engine.config
        for name in config.trained:
            initial, template = config.of_policy(name).model, self._engine.templates.get(name)
            self._checkpoints.export(step, name, initial, template)

    def note_finished(self, step: int) -> None:
        final = self._folder.evaluations().get(step)
        if final and "score/mean" in final.measured:  # `reward.normalise` uses this scale.
            notes = Notes.of(model := self._folder.path / "model")
            notes.score_scale = final.measured["score/mean"], final.measured["score/std"]
            write_text(model / NOTES_FILE, notes.model_dump_json(indent=2))
        self._folder.note(status="finished", steps=step)

    def abandon(self, error: BaseException, progress: Progress, *, between_steps: bool) -> None:
        """Save the finished steps, unless the weights may be part of the trouble."""
        suspect = type(error) in (KeyboardInterrupt, CallgroveError) or isinstance(error, OSError)
        # A write can find the terminal or our output's reader gone before a signal says so.
        if isinstance(error, OSError) and (mute_closed_output() or type(error) is BrokenPipeError):
            suspect = False
        try:
            if progress.step and between_steps and not suspect:
                self.save(progress)
        except (CallgroveError, OSError) as failure:  # The workers may be gone, or the disk full.
            if isinstance(error, Interrupted):  # Its message would say that the run was saved.
                cause = f"Stopped, but step {progress.step} was not saved: {failure}"
                error = CallgroveError(cause)
                raise error from failure
        finally:
            status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
            with suppress(OSError):  # A full disk must not hide the first error.
                self._folder.note(status=status, steps=progress.step, error=describe(error))
