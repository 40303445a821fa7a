"""Where a stop string ends a turn that has reasoning."""

import pytest

from jaxrlhf.engines.stop_strings import StopStrings, StopWatch
from tests.data.stock import stock_tokenizer

ASKED = "<|im_start|>user\nUse <think> tags.<|im_end|>\n<|im_start|>assistant\n"
THOUGHT = "I must end with </answer>.\n\n" + "Let me see. " * 9 + "It is 42</answer>"
FINAL = "<|end|><|start|>assistant<|channel|>final<|message|>"


@pytest.mark.parametrize(
    ("name", "prompt", "stop", "kept", "rest"),
    [
        ("qwen3", ASKED, "</answer>", f"<think>\n{THOUGHT}\n</think>\n\n<answer>42</answer>", " Bye."),
        ("qwen3", ASKED, "</answer>", "<answer>42</answer>", " Bye."),
        ("qwen3", ASKED, "</answer>", f"<think>\n{THOUGHT}", None),
        ("qwen3", ASKED + "<think>\n", "\n\n", f"{THOUGHT}</think>\n\n42\n\n", "Bye."),
        ("qwen3", ASKED + "<think>\nSo", "</answer>", f"{THOUGHT}</think>42</answer>", " Bye."),
        ("qwen3", ASKED + "<think>\n\n</think>\n\n", "猫", "It is a 猫", " Bye."),
        ("qwen3", ASKED + "<think>\n", "</think>", f"{THOUGHT}</think>", "42"),
        ("qwen3", "Think in <think> tags. Answer:", "</answer>", "42</answer>", " Bye."),
        ("mistral_medium_3_5", "[INST]Go.[/INST]", "</answer>", f"[THINK]{THOUGHT}[/THINK]42</answer>", " Bye."),
        ("gptoss", "<|end|><|start|>assistant", "a", f"<|channel|>analysis<|message|>{THOUGHT}{FINAL}42 a", "!"),
        ("gemma4", "<|turn>model\n", "</answer>", f"<|channel>thought\n{THOUGHT}<channel|>42</answer>", " Bye."),
    ],
)
def test_a_stop_string_waits_for_the_reasoning_to_end(name, prompt, stop, kept, rest):
    tokenizer = stock_tokenizer(name)
    strings, prompt_ids = StopStrings([stop], tokenizer), tokenizer.encode(prompt)
    ids = tokenizer.encode(kept) + tokenizer.encode(rest or "")

    def end(sampled, size):
        """After so many tokens of an earlier request, and with so many at a time."""
        watch = StopWatch(strings, prompt_ids, ids[:sampled])
        for start in range(sampled, len(ids), size):
            if count := watch.add(ids[start : start + size]):
                return start + count

    expected = None if rest is None else len(tokenizer.encode(kept))
    assert {end(0, 1), end(0, 8), end(0, len(ids)), end(len(ids) // 3, 8)} == {expected}


def test_in_a_run_of_an_earlier_release_a_stop_string_does_not_wait(monkeypatch):
    tokenizer = stock_tokenizer("qwen3")
    monkeypatch.setattr(tokenizer, "has_legacy_rules", True)
    watch = StopWatch(StopStrings(["</answer>"], tokenizer), tokenizer.encode(ASKED + "<think>\n"))
    ids = tokenizer.encode(THOUGHT)
    assert tokenizer.spell(ids[: watch.add(ids)]).rstrip(".\n") == "I must end with </answer>"
