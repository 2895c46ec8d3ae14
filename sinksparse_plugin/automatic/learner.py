"""Deciding, as each generation's steps begin, whether it is observed, checks masks, or runs sparse.

A pipeline's progress bar encloses exactly its steps, so that is what is wrapped. All that is learnt is in the cache
folder, in files that are written whole, so processes can share it: at worst, two observe where one would have done.
"""

import inspect
import logging
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import mean
from typing import Any

from sinksparse_plugin.attention.call import Call
from sinksparse_plugin.attention.handlers import Handler, Watcher
from sinksparse_plugin.attention.options import Options
from sinksparse_plugin.attention.report import Stats
from sinksparse_plugin.automatic.checking import Checker
from sinksparse_plugin.automatic.keys import generation_key, prompt_digest
from sinksparse_plugin.automatic.shelf import Shelf
from sinksparse_plugin.calibration.choice import DEFAULT_DENSITY
from sinksparse_plugin.integrations.diffusers.adapters import adapted_transformers
from sinksparse_plugin.integrations.diffusers.adapters.base import Adapter
from sinksparse_plugin.integrations.diffusers.calibration import Calibration
from sinksparse_plugin.integrations.diffusers.eager import eager
from sinksparse_plugin.integrations.diffusers.inference import sparse_handlers
from sinksparse_plugin.integrations.diffusers.parallel import ulysses_group
from sinksparse_plugin.integrations.diffusers.processors import handled_by
from sinksparse_plugin.masks.calibrated import Masks
from sinksparse_plugin.masks.header import Provenance
from sinksparse_plugin.settings import Settings
from sparseattn_core.errors import InputError, UnsupportedError
from sparseattn_core.outputs import prepare_output
from sparseattn_core.patching import wrap_method
from sparseattn_core.paths import expanded
from sparseattn_core.schema import require_share

# docs/benchmarks.md has what fewer prompts lose, and the errors of good and of bad masks.
_OBSERVED_PROMPTS = 3
_MOST_ERROR = 0.2
_FEWEST_STEPS = 5  # One for each of the default's phases. Less is taken for a warm-up.

_OUTSIDE = "the transformer was called from outside the pipeline"
_logger = logging.getLogger("sinksparse")


class _Dense(Handler):
    def __init__(self, stats: Stats, reason: str) -> None:
        self.reason, self._stats = reason, stats

    def reason_for_dense(self, call: Call) -> str:
        return self.reason

    def note_dense(self, reason: str) -> None:
        self._stats.count_dense(reason)


class Learner:
    def __init__(
        self, pipe: Any, density: float = DEFAULT_DENSITY, cache_dir: str | Path | None = None, **keywords: Any
    ) -> None:
        self._pipe = pipe
        self._patched = weakref.WeakSet(model for model, _ in self._transformers.values())
        if not hasattr(pipe, "progress_bar"):
            raise InputError("A bare transformer's generations have no visible end. Give masks, from `Calibration`.")
        if any(ulysses_group(model) for model, _ in self._transformers.values()):
            raise UnsupportedError("Masks can't be made under context parallelism. Give some, from `calibrate`.")
        require_share("density", density)
        own = {name: keywords.pop(name) for name in Options.model_fields if name in keywords}
        self._options, self._settings = Options.parse(own, "The options"), Settings.from_preset(**keywords)
        for model, adapter in self._transformers.values():
            self._options.dense_layers_among(len(adapter.layers(model)))
        self._folder = expanded(cache_dir or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "sinksparse"))
        prepare_output(self._folder / "any", overwrite=True)

        self.stats, self._density, self._undo = Stats(), density, ExitStack()
        self._latents_shape, self._unsaved, self._is_on = (0,), set[str](), True
        self._last_masks: dict[str, Masks] = {}  # By key. A large model's take seconds to read and check.
        self._undo.enter_context(handled_by(pipe, lambda name: _Dense(self.stats, _OUTSIDE)))
        self._undo.callback(wrap_method(pipe, "prepare_latents", self._prepare_latents))
        self._undo.callback(wrap_method(pipe, "progress_bar", self._progress_bar))

    def __getstate__(self) -> dict[str, Any]:
        """No run could end on a copy or a pickle of the pipeline, so that stays dense."""
        return {"_is_on": False}

    @property
    def _transformers(self) -> dict[str, tuple[Any, Adapter]]:
        return adapted_transformers(self._pipe)

    def stop(self) -> None:
        self._is_on, self._last_masks = False, {}
        self._undo.close()

    def _prepare_latents(self, prepare: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        prepared = prepare(*args, **kwargs)
        self._latents_shape = tuple((prepared[0] if isinstance(prepared, tuple) else prepared).shape[1:])
        return prepared

    @contextmanager
    def _progress_bar(self, make_bar: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Iterator[Any]:
        with ExitStack() as generation:
            if self._is_on and self._is_in_charge():
                generation.enter_context(self._generation())
            yield generation.enter_context(make_bar(*args, **kwargs))

    def _is_in_charge(self) -> bool:
        """It is not while a later `apply` with masks, or a `Calibration`, is in force."""
        if any(model not in self._patched for model, _ in self._transformers.values()):
            _logger.warning("Sink-Sparse is off, since the pipeline has another transformer. Call `apply` again.")
            self.stop()
            return False
        model, adapter = next(iter(self._transformers.values()))
        shared = getattr(adapter.layers(model)[0].processor, "shared", None)
        return shared is not None and isinstance(shared.handler, _Dense) and shared.handler.reason == _OUTSIDE

    def _generation(self) -> Any:
        if self._pipe.num_timesteps < _FEWEST_STEPS:
            return self._dense(f"a generation of under {_FEWEST_STEPS} steps makes no masks")
        key = generation_key(self._pipe, self._latents_shape, self._settings, self._density, self._options)
        shelf = Shelf(self._folder, key)
        if checked := self._last_masks.get(key) or shelf.masks("checked"):
            self._last_masks = {key: checked}
            return handled_by(self._pipe, sparse_handlers(self._pipe, checked, self._options, self.stats))
        if key in self._unsaved:
            return self._dense("masks could not be made or saved")
        if shelf.path("rejected").exists():
            return self._dense("the masks failed their check")
        return self._checking(shelf, masks) if (masks := shelf.masks("unchecked")) else self._observing(shelf)

    def _dense(self, reason: str) -> Any:
        return handled_by(self._pipe, lambda name: _Dense(self.stats, reason))

    @contextmanager
    def _watching(self, shelf: Shelf, watchers: list[Watcher], seen: list[str], reason: str) -> Iterator[list[str]]:
        """Gives a list that has the prompt's digest afterwards, if it was a new one and every step ran."""
        prompts: list[str] = []
        failures: list[Exception] = []

        def hook_for(adapter: Adapter) -> Callable[..., None]:
            def before_call(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
                if not prompts:
                    arguments = inspect.signature(type(model).forward).bind(model, *args, **kwargs).arguments
                    prompts.append(prompt_digest(arguments[adapter.prompt_argument][0]))
                pause = "masks need other prompts than those seen" if prompts[0] in seen else None
                for watcher in watchers:
                    watcher.pause, watcher.failures = "watching failed" if failures else pause, failures
                self.stats.count_dense(pause or reason, len(adapter.layers(model)))

            return before_call

        with ExitStack() as hooks:
            for model, adapter in self._transformers.values():
                hooks.enter_context(model.register_forward_pre_hook(hook_for(adapter), with_kwargs=True, prepend=True))
            yield prompts
        if failures:
            self._give_up(shelf, failures[0])
        if failures or self._pipe.interrupt or set(prompts) <= set(seen):
            prompts.clear()

    @contextmanager
    def _keeping(self, shelf: Shelf) -> Iterator[None]:
        """The generation is the user's, and must not be lost to a full disk."""
        try:
            yield
        except (InputError, OSError) as error:
            self._give_up(shelf, error)

    def _give_up(self, shelf: Shelf, error: Exception) -> None:
        self._unsaved.add(shelf.key)
        _logger.warning("Sink-Sparse stays dense at this size: %s", error)

    @contextmanager
    def _observing(self, shelf: Shelf) -> Iterator[None]:
        calibration = Calibration(self._pipe, backend=self._options.backend, **self._settings.model_dump())
        seen = shelf.resume(calibration)
        for observer in calibration.observers.values():
            observer.sample_from(len(seen))
        watchers: list[Watcher] = list(calibration.observers.values())
        with calibration, self._watching(shelf, watchers, seen, "the generation was observed, to make masks") as new:
            yield
        if new:
            provenance = Provenance(prompts=seen + new)
            with self._keeping(shelf):
                if len(provenance.prompts) < _OBSERVED_PROMPTS:
                    calibration.save_statistics(shelf.path("statistics"), overwrite=True, provenance=provenance)
                else:
                    shelf.put("unchecked", calibration.masks(self._density, provenance=provenance))

    @contextmanager
    def _checking(self, shelf: Shelf, masks: Masks) -> Iterator[None]:
        errors: list[float] = []
        options = self._options.model_copy(update={"dense_first_steps": 0, "dense_last_steps": 0})
        checkers = {name: Checker(self._pipe, name, masks, options, errors) for name in self._transformers}
        with (
            eager(),
            handled_by(self._pipe, checkers.__getitem__),
            self._watching(
                shelf, [*checkers.values()], masks.header.provenance.prompts, "the masks were being checked"
            ) as new,
        ):
            yield
        if new and errors:
            with self._keeping(shelf):
                passes = mean(errors) <= _MOST_ERROR
                shelf.put("checked" if passes else "rejected", masks)
                verdict = (
                    "runs sparse from the next generation on, so a seed will give a slightly different result"
                    if passes
                    else "stays dense. Try a higher density"
                )
                _logger.warning(
                    "Sink-Sparse's masks for this size move attention by %.0f%%. It %s.", 100 * mean(errors), verdict
                )
