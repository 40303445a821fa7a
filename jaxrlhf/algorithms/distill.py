"""On-policy distillation (Agarwal et al., 2024): on its own samples, the actor minimises its KL from a teacher."""

import dataclasses

import numpy as np

from jaxrlhf import config
from jaxrlhf.algorithms.grpo import GRPOTrainer
from jaxrlhf.algorithms.minibatches import minibatches_of
from jaxrlhf.algorithms.trainer import Outcome
from jaxrlhf.batching.microbatches import Microbatch
from jaxrlhf.core.frozen import open_frozen
from jaxrlhf.models.passes import ForwardPass, PerTarget
from jaxrlhf.models.transformer import Transformer
from jaxrlhf.rollout.batch import EpisodeBatch


class DistillTrainer(GRPOTrainer):
    _settings: config.Distill

    def step(self, step: int) -> Outcome:
        experience = self.collect(step)
        advantages = self.advantages(step, experience)  # 0 without rewards.
        has_loss = experience.batch.lengths > 0  # The teacher needs no score.
        minibatches = minibatches_of(self._settings, step, experience.batch, has_loss)
        return self.update_actor(step, experience, advantages, minibatches)

    def _add_models(self, longest: int) -> None:
        settings = self._settings
        model = self.actor.model
        self.teacher = open_frozen("teacher", settings.teacher, model, model.context, longest)
        self.frozen_models.append(self.teacher)
        self.objective = dataclasses.replace(
            self.objective, teacher=self.teacher, teacher_weight=settings.teacher_weight
        )
        frozen = {"teacher": self.teacher.network}
        self._compare = ForwardPass("teacher KL", model.network, self.shape, self._teacher_kl, self._meter, (), frozen)
        if self.data.held_out:
            self.programs += self._compare.programs

    def _teacher_kl(self, model: Transformer, batch: Microbatch, teacher: Transformer) -> PerTarget:
        teacher_kl = model.logprobs(batch, self._settings.rollout.temperature, teacher=teacher).teacher_kl
        assert teacher_kl is not None
        return {"teacher/kl": teacher_kl}

    def _measure(self, batch: EpisodeBatch) -> dict[str, np.ndarray]:
        found = self._compare(self.actor.model.weights, batch.packed(), teacher=self.teacher.weights)
        return super()._measure(batch) | found

    def _usual_stop_ids(self) -> list[int]:
        """A student learns to end its turns as its teacher does."""
        taught = [token for token in self.teacher.folder.stop_ids() if token < self.actor.model.folder.vocab_size]
        return [*super()._usual_stop_ids(), *taught]

    def _stop_ids_to_learn(self) -> list[int]:
        """The teacher's own stop tokens, if sampling uses any: the teacher would penalise every other one."""
        own = [token for token in self.teacher.folder.tokenizer.turn_end_ids() if token in self.stop_ids]
        return own or super()._stop_ids_to_learn()
