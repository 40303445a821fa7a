import dataclasses
import os
import re
import threading

import pytest

from jaxrlhf import config
from jaxrlhf.data import tokenizing
from jaxrlhf.data.prepare import Recipe, cache_key, prepare
from jaxrlhf.errors import UserError
from tests.data.helpers import chat, targets, template_ids, tiny_tokenizer, write_rows


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXRLHF_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "data"


def prepared(source, tokenizer=None, kind="prompts", max_tokens=99, vocab_size=999, **options):
    dataset, tally = prepare(Recipe(source, tokenizer or tiny_tokenizer(), kind, max_tokens, vocab_size, **options))
    tally.log(source.title)
    return dataset


def test_prompts_over_the_limit_are_dropped_and_counted_never_cut(tmp_path, log_lines):
    tokenizer = tiny_tokenizer(template="tagged")
    ids = template_ids(tokenizer, chat("xx"), add_generation_prompt=True)
    source = write_rows(tmp_path / "a.jsonl", [{"prompt": "xxx"}, {"prompt": "xx"}, {"prompt": "x" * 10**6}])
    dataset = prepared(source, tokenizer, max_tokens=len(ids))
    assert [prompt.ids for prompt in dataset] == [ids] and dataset.lengths.tolist() == [len(ids)]
    assert log_lines == [f"{source.path}: kept 1 of 3 rows; dropped 2: over {len(ids)} tokens."]


@pytest.mark.parametrize(("kind", "lengths"), [("reward_pairs", [[4, 5]]), ("dpo_pairs", [[3, 4]])])
def test_pairs_that_are_too_long_or_the_same_are_dropped(kind, lengths, tmp_path, log_lines):
    sides = [("y", "zz"), ("y", "y"), ("y" * 9 + "a", "y" * 9 + "b")]
    rows = [{"prompt": "x", "chosen": chosen, "rejected": rejected, "gap": 2} for chosen, rejected in sides]
    dataset = prepared(write_rows(tmp_path / "a.jsonl", rows), kind=kind, max_tokens=8, margin_column="gap")
    assert dataset.lengths.tolist() == lengths and dataset[0].margin == 2.0
    assert "kept 1 of 3 rows; dropped 1: the two sides are the same; dropped 1: over 8 tokens" in log_lines[0]


def test_examples_come_back_from_disk_as_they_went_in(tmp_path):
    tokenizer = tiny_tokenizer(template="tagged")
    rows = [{"prompt": "a", "response": "猫", "n": 1}, {"messages": chat("c", "d"), "tags": [0.5, {"k": None}]}]
    source = write_rows(tmp_path / "a.jsonl", rows)
    prompts, demonstrations = prepared(source, tokenizer), prepared(source, tokenizer, "demonstrations")
    assert prompts.column_names == ["response", "n", "tags"]
    assert (prompts[0].content, prompts[0].columns) == ("a", {"response": "猫", "n": 1, "tags": None})
    assert (prompts[-1].content, prompts[-1].columns["tags"]) == (chat("c"), [0.5, {"k": None}])
    assert [targets(tokenizer, tokens) for tokens in demonstrations] == [["猫<|close|>"], ["d<|close|>"]]


def test_an_id_beyond_the_embedding_is_refused_only_in_a_kept_row(tmp_path):
    tokenizer = tiny_tokenizer("sentencepiece")
    rows = len(tokenizer.hf)
    tokenizer.hf.add_special_tokens({"pad_token": "[PAD]"})
    pairs = [
        {"chosen": f"\n\nHuman: a\n\nAssistant: {reply}", "rejected": "\n\nHuman: a\n\nAssistant: no"}
        for reply in ("yes", "[PAD]" + "x" * 50)
    ]
    source = write_rows(tmp_path / "a.jsonl", pairs)
    assert len(prepared(source, tokenizer, "reward_pairs", max_tokens=50, vocab_size=rows)) == 1
    with pytest.raises(UserError, match=rf"a.jsonl, line 2: The token '\[PAD\]' has id {rows}.*resize_embeddings=True"):
        prepared(source, tokenizer, "reward_pairs", vocab_size=rows)


def test_bad_rows_are_counted_up_to_a_share(tmp_path, log_lines):
    rows = [chat("a")] * 18 + [{"prompt": ""}, chat("a") * 2]
    source, tokenizer = write_rows(tmp_path / "a.jsonl", rows, max_bad_fraction=0.1), tiny_tokenizer("bos", "bracketed")
    assert len(prepared(source, tokenizer)) == 18
    assert re.search(r"1 x the prompt is empty\s+\S+ line 19\s+1 x the chat.*\s+.* line 20: roles must", log_lines[1])
    with pytest.raises(UserError, match="2 of 20 rows are malformed, which is more than 5%"):
        prepared(dataclasses.replace(source, max_bad_fraction=0.05), tokenizer)


def test_nothing_kept_is_an_error_and_leaves_nothing_behind(tmp_path, cache):
    with pytest.raises(UserError, match="has no rows"):
        prepared(write_rows(tmp_path / "a.jsonl", []))
    with pytest.raises(UserError, match=r"none of 1 rows can be used.\s+1 x not a pair"):
        prepared(write_rows(tmp_path / "a.jsonl", [{"prompt": "a"}]), kind="dpo_pairs")
    assert not list(cache.iterdir())


def test_a_second_start_reuses_the_work_and_logs_the_same(tmp_path, log_lines, monkeypatch):
    source = write_rows(tmp_path / "a.jsonl", [chat("a"), {"prompt": "b"}, {"prompt": "x" * 200}])
    first, first_lines = prepared(source), log_lines.copy()
    monkeypatch.delattr(tokenizing, "to_prompt")
    tokenizer = tiny_tokenizer()
    assert list(prepared(source, tokenizer)) == list(first)
    assert tokenizer.has_template and "plain" in first_lines[0]
    assert log_lines == 2 * first_lines


def test_strings_before_the_first_conversation_get_the_plain_template_too(tmp_path):
    dataset = prepared(write_rows(tmp_path / "a.jsonl", [{"prompt": "a"}, chat("a")]))
    assert dataset[0].ids == dataset[1].ids == tiny_tokenizer().hf("User: a\n\nAssistant:").input_ids


def test_the_fingerprint_follows_content_and_not_paths_or_times(tmp_path):
    source = write_rows(tmp_path / "a.jsonl", [{"prompt": "a", "n": "1"}])
    before, times = prepared(source).fingerprint, os.stat(source.path)
    (tmp_path / "b.csv").write_text("prompt,n\na,1")
    assert prepared(config.Source(tmp_path / "b.csv")).fingerprint == before
    write_rows(tmp_path / "a.jsonl", [{"prompt": "a", "n": "2"}])
    os.utime(source.path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert prepared(source).fingerprint != before


def test_a_damaged_entry_is_made_again(tmp_path, cache):
    source = write_rows(tmp_path / "a.jsonl", [{"prompt": "the cat"}])
    first = list(prepared(source))
    (ids,) = cache.glob("*/*.arrow")
    ids.write_bytes(b"")
    assert list(prepared(source)) == first


def key(tokenizer=None, options=(), **settings):
    return cache_key(config.Source("a", **settings), "content", tokenizer or tiny_tokenizer(), options)


def test_all_that_shapes_the_examples_is_in_the_key():
    keys = [key(), key(tiny_tokenizer("bos")), key(tiny_tokenizer(template="tagged")), key(options=(1,))]
    keys += [key(system_prompt="a"), key(reward_prompt="a"), key(chat=False), key(split="test")]
    assert len(set(keys)) == len(keys)
    assert key(weight=2, max_bad_fraction=0.5) == key()


def test_with_a_map_fn_the_cache_goes_by_the_rows_that_it_gives(tmp_path, cache, monkeypatch):
    def with_note(row):
        return {"prompt": (tmp_path / "note").read_text(), "price": row["price"]}

    (tmp_path / "a.jsonl").write_text('{"price": 1.50}')
    source = config.Source(tmp_path / "a.jsonl", map_fn=with_note)
    for note in ("first", "second"):
        (tmp_path / "note").write_text(note)
        assert prepared(source)[0].content == note
    as_prompt = dataclasses.replace(source, map_fn=lambda row: {"prompt": row["price"]})
    assert prepared(as_prompt)[0].content == "1.50"

    monkeypatch.delattr(tokenizing, "to_prompt")
    (tmp_path / "note").write_text("first")
    assert prepared(source)[0].content == "first" and len(list(cache.iterdir())) == 3


def test_a_map_fn_sees_each_row_once_and_what_it_leaves_out_is_counted(tmp_path, log_lines):
    def first_time(row):
        seen.append(row["n"])
        if seen.count(row["n"]) == 1:
            return {"messages": chat("a"), "extra": threading.Lock() if row["n"] == 3 else row["n"]}

    seen, rows = [], [{"n": n} for n in (1, 1, 2, 3)]
    dataset = prepared(write_rows(tmp_path / "a.jsonl", rows, map_fn=first_time, max_bad_fraction=0.5))
    assert list(dataset.column("extra")) == [1, 2] and seen == [1, 1, 2, 3]
    assert "dropped 1: map_fn returned None" in log_lines[-2]
    assert re.search(r"1 x map_fn gave a column that is not data\s+\S+ line 4: cannot pickle", log_lines[-1])


def test_a_map_fn_that_fails_on_every_row_is_not_run_to_the_end(tmp_path):
    seen = []
    source = write_rows(tmp_path / "a.jsonl", [{"n": 1}] * 1500, map_fn=lambda row: seen.append(row) or row["m"])
    with pytest.raises(
        UserError, match=r"(?s)The start of .*none of 1,000 rows.*map_fn raised KeyError.*keys are \['n'\]"
    ):
        prepared(source)
    assert len(seen) == 1000
