"""A resume notices what has been edited, and nothing else."""

import json
import linecache
import shutil
import sys
import types
from dataclasses import replace

import pytest

import jaxrlhf
from jaxrlhf import UserError, config
from jaxrlhf.storage.record import changes_between, doubtful_changes, make_record
from tests.harness import online_config

pytestmark = pytest.mark.usefixtures("few_devices")

SOURCE = """
import dataclasses, functools, os, time
import shaping
from shaping import FLOOR, late
@dataclasses.dataclass
class Args:
    epochs: int = 3
ARGS, CFG = Args(), dict(steps=9, cap=50)
STEPS = 100
BAD = ['x']
text = 'only the name of an argument'
LOW = 1
LIMIT = LOW + 4
STARTED = time.time()
calls = int()
seen = []

@functools.cache
def words(text):
    return len(text.split())

class Judge:
    def __init__(self, target):
        self.target = target
    def __call__(self, text):
        return words(text) == self.target

def make(bonus):
    judge, small = Judge(7), (lambda x: x * 2, lambda x: x * 3)[1]
    def reward(completions, scale, floor=0.5):
        global calls
        calls += 1
        seen.append((STARTED, ARGS, CFG['cap'], BAD, FLOOR, late))
        return [scale * min(words(c), LIMIT) + judge(c) + small(floor) + shaping.curve(bonus) for c in completions]
    return reward

def unrelated():
    return dict(n=1, steps=CFG['steps'])

fn = functools.partial(make(0.25), scale=2)
"""
SHAPING = "def curve(x):\n    return x ** 2\nFLOOR = 11\ndef late():\n    return 21\n"


@pytest.fixture
def record_of(tmp_path, monkeypatch):
    def load(name, text):
        module = types.ModuleType(name)
        module.__file__ = str(tmp_path / f"{name}.py")
        (tmp_path / f"{name}.py").write_text(text)
        monkeypatch.setitem(sys.modules, name, module)
        exec(compile(text, module.__file__, "exec"), vars(module))
        return module

    def record(old="", new="", calls=0):
        assert not old or (SOURCE + SHAPING).count(old) == 1
        linecache.clearcache()
        load("shaping", SHAPING.replace(old, new))
        fn = load("my_rewards", SOURCE.replace(old, new)).fn
        for _ in range(calls):
            fn(["a b"])
        stage = config.PPO("r", actor=config.Model("m"), data=[config.Source("d")], rewards=[config.RewardFunction(fn)])
        return json.loads(json.dumps(make_record(stage, {})))

    return record


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("min(", "max(", "rewards[0].fn was edited"),
        ("floor=0.5", "floor=0.6", "rewards[0].fn was edited"),
        ("text.split()", "text", "(words)"),
        ("== self.target", "> self.target", "(Judge.__call__)"),
        ("x * 3", "x * 4", "(small)"),
        ("x ** 2", "x ** 3", "(curve)"),
        ("return 21", "return 22", "(late)"),
        ("scale=2", "scale=3", "other arguments (scale)"),
    ],
)
def test_an_edit_is_named(record_of, old, new, named):
    [change] = changes_between(record_of(), record_of(old, new))
    assert named in change


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("import shaping\n", "import shaping\n\n\n# Lines move.\n"),
        ("        global calls\n", '        """Words."""\n        global calls  # A count.\n\n'),
        ("min(words(c), LIMIT)", "min(\n  (words( c )),\n  LIMIT,\n)"),
        ("def words(text):", "def words(text: str) -> int:"),
        ("n=1,", "n=2,"),
        ("= 100", "= 200"),
        ("only the name", "the name"),
        ("x * 2,", "x * 5,"),
    ],
)
def test_comments_layout_state_and_other_code_are_no_edit(record_of, old, new):
    was, now = record_of(), record_of(old, new, calls=2)
    assert not changes_between(was, now)
    assert not doubtful_changes(was, now)


def test_a_constant_counts_as_code_and_a_value_made_at_run_time_is_only_in_doubt(record_of):
    was = record_of()
    for old, new in (("LOW = 1", "LOW = 2"), ("['x']", "['y']")):
        assert changes_between(was, record_of(old, new))
    for old, new, name in (
        ("make(0.25)", "make(0.5)", "bonus"),
        ("Judge(7)", "Judge(8)", "target"),
        ("FLOOR = 11", "FLOOR = 12", "FLOOR"),
        ("LOW = 1", "LOW = 1\nif True: LOW = 2", "LOW"),
        ("steps=9", "steps=10", "CFG"),
        ("int = 3", "int = 4", "epochs"),
    ):
        assert name in doubtful_changes(was, now := record_of(old, new))[0] and not changes_between(was, now)


def test_functions_are_compared_only_where_they_were_recorded(record_of):
    was, now = record_of(), record_of("min(", "max(")
    del was["functions"], was["stop_ids"]
    assert not changes_between(was, now)


@pytest.mark.slow
def test_a_run_refuses_edits_and_records_those_that_are_allowed(zoo, tmp_path):
    actor, judge = (shutil.copytree(path, tmp_path / n) for n, path in (("a", zoo()), ("j", zoo(head="score"))))
    one, other = (lambda completions: list(map(len, completions))), (lambda completions: [0] * len(completions))
    rewards = [config.RewardFunction(one), config.RewardModel(judge)]
    options = {"actor": config.Model(actor), "rollout": {"stop_token_ids": None}, "kl": config.KL(0), "steps": 1}
    jaxrlhf.run(settings := online_config(config.GRPO, zoo, tmp_path, rewards=rewards, **options))

    def refused(words, *changed):
        with pytest.raises(UserError, match=words):
            jaxrlhf.run(replace(settings, rewards=changed or rewards))

    refused(r"the code of rewards\[0\].fn was edited", config.RewardFunction(other), rewards[1])
    refused("the reward new differs", rewards[0], config.RewardModel(zoo(head="score", seed=1), name="new"))
    jaxrlhf.run(replace(settings, rewards=[replace(rewards[0], isolate=True), replace(rewards[1], name="new")]))
    (judge / "chat_template.jinja").write_text((judge / "chat_template.jinja").read_text() + "!")
    refused("the tokenizer of the reward model differs")
    (actor / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, 17]}))
    refused(r"the stop tokens were \[0\] and are \[0, 17\]")

    jaxrlhf.run(replace(settings, steps=2), allow_changes=True)
    jaxrlhf.run(replace(settings, steps=3, seed=5), allow_changes=True)
    changes = json.loads((tmp_path / "run/config.json").read_text())["changes"]
    assert [entry["step"] for entry in changes] == [1, 1, 2]
    assert "<b>After step 2:</b> seed was 0 and is 5" in (tmp_path / "run/report.html").read_text()
