"""Works out with PyTorch what each stage should give, and leaves it in files for a Python that has no PyTorch.

python -m tests.core.expected FOLDER
"""

import pickle
import sys
from pathlib import Path

import torch
from torch.nn.functional import logsigmoid

import jaxrlhf
from jaxrlhf import config
from tests.core.stages import STAGES
from tests.harness import OPTIMIZER, offline_config, online_config
from tests.stages.helpers import ROWS, conversation, reply_logprobs
from tests.stages.plain_torch import PlainOnline, Trained, scores_of
from tests.tiny import Zoo, load_torch, make_tokenizer, read_jsonl


def online(kind, zoo, folder):
    """PyTorch cannot draw our samples, so it learns from those of a run of ours."""
    settings = online_config(kind, zoo, folder)
    jaxrlhf.run(settings)
    plain = PlainOnline(settings)
    for step, file in enumerate(sorted(folder.glob("run/rollouts/*.jsonl")), 1):
        samples = read_jsonl(file)
        plain.step(step, samples, [range(len(samples))])
    return settings, plain.actor


def offline(kind, zoo, folder):
    """Each step takes all the rows, so that their order does not matter."""
    head = "score" if kind is config.RewardTraining else "language"
    options = config.Model(zoo(head=head), optimizer=OPTIMIZER)
    settings = offline_config(kind, zoo, folder, rows=ROWS, batch_size=len(ROWS), steps=2, model=options)
    model, reference = load_torch(options.path, head), load_torch(options.path, head)

    def merit(row, side):
        if kind is config.RewardTraining:
            return scores_of(model, make_tokenizer().apply_chat_template(conversation(row, side))["input_ids"])[-1]
        return settings.effective_beta * (reply_logprobs(model, row, side) - reply_logprobs(reference, row, side)).sum()

    plain = Trained(model, OPTIMIZER)
    for _ in range(settings.steps):
        if kind is config.SFT:
            terms = torch.cat([reply_logprobs(model, row, "chosen") for row in ROWS])
        else:
            terms = logsigmoid(torch.stack([merit(row, "chosen") - merit(row, "rejected") for row in ROWS]))
        plain.update(-terms.mean())
    return settings, plain


def write_case(name, folder):
    kind = getattr(config, name)
    folder.mkdir(parents=True)
    settings, plain = (online if issubclass(kind, config.Online) else offline)(kind, Zoo(folder), folder)
    plain.model.save_pretrained(folder / "trained")
    (folder / "case.pickle").write_bytes(pickle.dumps((settings, plain.losses)))


if __name__ == "__main__":
    for stage in STAGES:
        write_case(stage, Path(sys.argv[1]).resolve() / stage)
