"""What `serve` and `chat` share: a model on the JAX sampler, with the template, sampling and stops of its run."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from jaxrlhf import config
from jaxrlhf.batching.lengths import Lengths
from jaxrlhf.engines.engine import Request
from jaxrlhf.engines.jax.engine import JaxEngine
from jaxrlhf.errors import UserError
from jaxrlhf.hf.folder import ModelFolder, open_model
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.rollout.history import History, call_end_ids
from jaxrlhf.runtime.context import Context
from jaxrlhf.runtime.programs import compile_now, use_compilation_cache

LEAST_TEMPERATURE = 1e-5  # Below it, scaled logits might overflow.
_USUAL_CONTEXT = 16_384
_USUAL_PROMPT = 1024  # It only sizes the cache and the prefill.


class ChatModel:
    """A model with its sampler and its history of turns. In `sampling`, None stands for the model's own setting."""

    def __init__(self, options: config.Model, max_tokens: int | None, slots: int, sampling: dict[str, Any]) -> None:
        use_compilation_cache()
        folder = open_model(options)
        self._has_own_template = folder.tokenizer.has_template
        if not self._has_own_template:
            folder.tokenizer.require_base_model()
            folder.tokenizer.use_plain_template()
        self._max_tokens = max_tokens or min(folder.architecture.max_positions, _USUAL_CONTEXT)
        folder.require_positions(self._max_tokens, "--max-tokens")
        if self._max_tokens < 2:
            raise UserError("--max-tokens must have room for a prompt and a reply.")

        sampling = {name: folder.generation.get(name) if value is None else value for name, value in sampling.items()}
        self._temperature = 1.0 if sampling["temperature"] is None else sampling["temperature"]
        prompt = min(_USUAL_PROMPT, self._max_tokens // 2)
        is_plain = options.attention == "plain"
        rollout = config.Rollout(
            max_new_tokens=self._max_tokens - prompt,
            max_episode_tokens=self._max_tokens - prompt,
            top_k=sampling["top_k"] or None,
            top_p=None if sampling["top_p"] == 1 else sampling["top_p"],
            engine=config.JaxSampler(attention="plain" if is_plain else "auto", cuda_graph=not is_plain),
            agent=lambda: None,  # The sampler then works in short calls, and caches earlier turns.
            **_turn_settings(folder),
        )
        stop_ids = [*folder.stop_ids(), *call_end_ids(folder.tokenizer, rollout.response_template)]
        self._rollout = rollout
        self._stop_ids = stop_ids
        context = Context.on_devices()
        self._model = Pretrained("model", folder, options, context)
        lengths = Lengths(prompt, prompt, prompt, 0)
        self._engine = JaxEngine(self._model, rollout, stop_ids, context, samples=slots, prompts=lengths)
        self._history = History(folder, stop_ids, self._max_tokens, response_template=rollout.response_template)

    @contextlib.contextmanager
    def loaded(self) -> Iterator[None]:
        with self._engine.running():
            self._model.load()
            compile_now(self._engine.programs)
            self._engine.submit([Request([0], seed=0, temperature=0, limit=1)])
            self._engine.poll()  # It takes its memory now, and not at the first request.
            try:
                yield
            finally:
                self._engine.interrupt()


def recorded_settings(folder: ModelFolder) -> dict[str, Any]:
    """The config of the model's run, if it was named by one."""
    run = folder.files.run
    return run.require_record()["config"] if run else {}


def _turn_settings(folder: ModelFolder) -> dict[str, Any]:
    """The stop strings and response template of the model's run, which an export has no place for."""
    recorded = recorded_settings(folder).get("rollout", {})
    template = json.loads(recorded.get("response_template") or "null")
    return {"stop": recorded.get("stop", ()), "response_template": template}
