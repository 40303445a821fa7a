"""Reward models and the similarity reward, against PyTorch."""

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

from jaxrlhf import UserError, cli, config, score
from jaxrlhf.data.examples import Prompt
from jaxrlhf.data.messages import turn
from jaxrlhf.rewards.classifier import ClassifierScorer
from jaxrlhf.rewards.similarity import SimilarityScorer
from jaxrlhf.runtime.context import Context
from tests.harness import episode_of, torch_logits
from tests.stages.plain_torch import scores_of
from tests.tiny import BOS, CHAT_TEMPLATE, END, TURN, edited_copy, load_torch, make_tokenizer, read_jsonl, write_jsonl

pytestmark = pytest.mark.usefixtures("few_devices")
TEXTS = ["good cat", "red dog<|end|>bad bird", "blue bird sings<|end|>"]


def loaded(path, group_size=1, **options):
    scorer = ClassifierScorer("test", config.RewardModel(path, **options), Context.on_devices(None, 64), 32, group_size)
    scorer.model.load()
    return scorer


@pytest.mark.parametrize("pad_id", [END, None])
def test_scores_follow_the_rule_of_transformers_where_the_end_id_stands_between_turns(zoo, pad_id):
    folder = zoo(head="score", pad_token_id=pad_id)
    theirs, ids = load_torch(folder, "score"), [make_tokenizer().encode(text) for text in TEXTS]
    ours = loaded(folder, group_size=2).score_items(TEXTS)
    np.testing.assert_allclose(ours, [torch_logits(theirs, one)[0] for one in ids], atol=1e-4)
    assert ours[1] == pytest.approx(scores_of(theirs, ids[1])[-1].item(), abs=1e-4)


@pytest.mark.parametrize(
    ("head", "bias", "settings", "options"),
    [
        ("v_head.summary", 0.75, {}, {}),
        ("value_head", None, {}, {"reward_token_id": TURN}),
        ("v_head", None, {"reward_token_id": TURN}, {}),
        ("score", None, {"architectures": ["RewardModel"]}, {}),
    ],
)
def test_heads_from_other_tools_are_read_at_the_very_last_token(zoo, tmp_path, head, bias, settings, options):
    original = zoo(head="score", pad_token_id=END)
    folder = edited_copy(original, tmp_path / "m", **settings)
    arrays = safetensors.numpy.load_file(f"{folder}/model.safetensors")
    arrays[f"{head}.weight"] = arrays.pop("score.weight")
    arrays |= {f"{head}.bias": np.float32([bias]), "lm_head.weight": np.ones((320, 32), "f4")} if bias else {}
    safetensors.numpy.save_file(arrays, f"{folder}/model.safetensors")
    suffix = [TURN] if "reward_token_id" in settings | options else []
    expected = [
        scores_of(load_torch(original, "score"), make_tokenizer().encode(text) + suffix)[-1].item() for text in TEXTS
    ]
    np.testing.assert_allclose(loaded(folder, **options).score_items(TEXTS), np.add(expected, bias or 0), atol=1e-4)


def test_on_request_long_input_loses_its_beginning_but_not_its_start_token(zoo):
    scorer, text = loaded(zoo(head="score"), max_tokens=4, truncate="start"), "red green blue cat dog bird"
    expected = torch_logits(load_torch(zoo(head="score"), "score"), [BOS, *make_tokenizer().encode(text)[-3:]])[0]
    assert scorer.score_items([text, "cat"])[0] == pytest.approx(expected, abs=1e-4) and scorer.truncated == 1


def as_read(path, episode, **options):
    scorer = ClassifierScorer("test", config.RewardModel(path, **options), Context.on_devices(None, 64), 32)
    return make_tokenizer().decode(scorer._sequence(scorer._as_item(episode)).ids)


def test_long_input_keeps_its_prompt_and_the_tokens_that_close_it(zoo):
    folder, question = zoo(head="score"), [turn("user", "red")]
    fitting = "<s><|turn|>user\nred<|end|>\n<|turn|>assistant\ncat" + " dog" * 30 + "<|end|>\n"
    limit = len(make_tokenizer().encode(fitting, add_special_tokens=False))
    rambling = episode_of(Prompt([1], question, question, {}), "cat" + " dog" * 90)
    assert as_read(folder, rambling, max_tokens=limit) == fitting
    text = Prompt([1], "red" + " blue" * 40 + " green", None, {})
    assert as_read(folder, episode_of(text, " cat dog"), max_tokens=7) == "<s>red blue blue green cat dog"
    assert as_read(folder, episode_of(text, " cat" + " dog" * 40), max_tokens=8) == "<s>red blue green cat dog dog dog"


def test_input_that_the_model_has_positions_for_is_read_whole_and_a_run_that_cannot_fit_is_refused(zoo):
    scorer, text = loaded(folder := zoo(head="score")), "red" + " cat" * 100
    expected = torch_logits(load_torch(folder, "score"), make_tokenizer().encode(text))[0]
    assert scorer.score_items([text])[0] == pytest.approx(expected, abs=1e-4) and scorer.truncated == 0
    scorer.require_room(256)
    with pytest.raises(UserError, match=r"at most 256 tokens.*may have 257.*truncate"):
        scorer.require_room(257)
    loaded(folder, truncate="longest").require_room(257)


@pytest.mark.parametrize(
    ("template", "call_as_read"),
    [
        (None, '{"name": "refund", "arguments": {"order": "Z-551"}}'),
        (CHAT_TEMPLATE, '{"name": "refund", "arguments": {"order": "Z-551"}}<|end|>\n<|turn|>user'),
        (
            "{% for m in messages %}{{ m.content }}{{ m.tool_calls[0].function.name if m.tool_calls }};{% endfor %}",
            ";refund;",
        ),
    ],
)
def test_a_reward_model_sees_the_calls_in_the_prompt(zoo, template, call_as_read):
    call = {"type": "function", "function": {"name": "refund", "arguments": {"order": "Z-551"}}}
    turns = [turn("user", "red"), turn("assistant", "") | {"tool_calls": [call]}, turn("tool", "done")]
    text = as_read(zoo(head="score", tokenizer={"template": template}), episode_of(Prompt([1], turns, turns, {}), "a"))
    assert call_as_read in text and "done" in text


def test_an_encoder_that_may_or_may_not_read_pairs_is_refused_until_that_is_said(zoo):
    folder = zoo("bert", "score", tokenizer={"template": None})
    episode = episode_of(Prompt([1], "red", None, {}), " cat")
    with pytest.raises(UserError, match=r"text_pair=True.*text_pair=False"):
        as_read(folder, episode)
    assert as_read(folder, episode, text_pair=False) == "<s>red cat"


def test_labels(zoo):
    folder = zoo("bert", "score", num_labels=3)
    expected = torch.tensor(torch_logits(load_torch(folder, "score"), make_tokenizer().encode("cat"))).softmax(0)[2]
    assert loaded(folder, label="LABEL_2").score_items(["cat"]) == pytest.approx(expected.item(), abs=1e-5)
    for label, message in ((None, "Set `label` to one of"), ("LABEL2", "Did you mean 'LABEL_2'"), (3, "no label 3")):
        with pytest.raises(UserError, match=message):
            loaded(folder, label=label)


def plain_embedding(model, ids):
    limit = model.config.max_position_embeddings
    positions = torch.tensor([[index if len(ids) <= limit else index * limit // len(ids) for index in range(len(ids))]])
    tokens = torch.tensor([ids])
    with torch.no_grad():
        # Without a mask, Transformers would take each repeated position for the start of another sequence.
        return model(tokens, torch.ones_like(tokens), 0 * tokens, positions).last_hidden_state[0].mean(0)


@pytest.mark.hub
@pytest.mark.slow
def test_similarity_on_the_real_encoder():
    options = config.SimilarityReward(cosine_weight=0.7, jaccard_weight=0.3)
    scorer = SimilarityScorer("test", options, Context.on_devices(None, 128), 64, ["good_answers"])
    scorer.model.load()
    model, tokenizer = (
        transformers.AutoModel.from_pretrained(options.path),
        transformers.AutoTokenizer.from_pretrained(options.path),
    )
    long = "The cat sat on the mat, and then it slept. " * 50
    good, bad = ["Cats like to sleep on mats.", "我喜欢猫"], ["Stock markets fell sharply today."]
    replies = ["A cat sleeps.", "Markets fell.", "", "我不喜欢狗", long]

    batch = tokenizer(short := replies[:-1], padding=True, return_tensors="pt")
    mask = batch["attention_mask"][..., None]
    pooled = (model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)
    np.testing.assert_allclose(scorer.embed([tokenizer.encode(text) for text in short]), pooled.detach(), atol=1e-4)

    def similarity(*texts):
        a, b = (tokenizer.encode(text) for text in texts)
        cosine = torch.cosine_similarity(plain_embedding(model, a), plain_embedding(model, b), 0).item()
        a, b = (set(ids) - set(tokenizer.all_special_ids) for ids in (a, b))
        return 0.7 * max(cosine, 0) + 0.3 * len(a & b) / len(a | b)

    expected = []
    for reply in replies:
        best, worst = (max(similarity(reply, text) for text in side) for side in (good, bad))
        expected.append(best if best >= worst else -worst)
    prompt = Prompt([1], "?", None, {"good_answers": good, "bad_answers": bad[0]})
    samples = [episode_of(prompt, reply, [1], True) for reply in replies]
    found = scorer.score([*samples, episode_of(Prompt([1], "?", None, {}), "No examples.", [1], True)])
    np.testing.assert_allclose(found, [*expected, np.nan], atol=1e-4)
    assert len(tokenizer.encode(long)) > 512 and found[0] > 0.3 and found[1] < -0.3 and found[3] > 0.3


def test_similarity_needs_examples_and_an_encoder(zoo):
    for path, columns, message in (
        (zoo("bert", "none"), ["answer"], "good_answers"),
        (zoo(), ["bad_answers"], "decoder"),
    ):
        with pytest.raises(UserError, match=message):
            SimilarityScorer("test", config.SimilarityReward(path), Context.on_devices(), 8, columns)


def test_an_openrlhf_model_reads_text_that_ends_in_the_end_token(zoo, tmp_path):
    original, tokenizer = zoo(head="score", pad_token_id=END), make_tokenizer()
    scorer = loaded(edited_copy(original, tmp_path / "m", value_head_prefix="score"))
    texts = ["good cat <|end|>", "<s><|turn|>user\ncat<|end|>"]
    ids = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
    expected = [scores_of(load_torch(original, "score"), one)[-1].item() for one in ids]
    np.testing.assert_allclose(
        scorer.score_items(["good cat\n", [{"role": "user", "content": "cat"}]]), expected, atol=1e-4
    )


def test_turns_that_the_template_refuses_are_given_in_a_form_that_it_takes(zoo, log_lines):
    template = (
        "{% for m in messages %}{{ raise_exception('Must alternate') if m.role != loop.cycle('user', 'assistant') }}"
        "{{ m.content }};{% endfor %}"
    )
    folder = zoo(head="score", tokenizer={"template": template})
    turns = [turn("system", "good"), turn("user", "red"), turn("user", "blue")]
    assert as_read(folder, episode_of(Prompt([1], turns, turns, {}), "cat")) == "good\n\nred\n\nblue;cat;"
    scores = loaded(folder).score_items([[turn("assistant", "cat")], turns])
    assert np.isnan(scores).tolist() == [True, False] and "Must alternate" in log_lines[-1]


def test_a_reward_token_that_the_template_has_written_is_not_appended_again(zoo):
    folder = zoo(head="score", tokenizer={"template": "{% for m in messages %}{{ m.content }}{% endfor %}<|turn|>"})
    turns = [{"role": "user", "content": "red"}, {"role": "assistant", "content": " cat"}]
    expected = scores_of(load_torch(folder, "score"), make_tokenizer().encode("red cat<|turn|>")[1:])[-1].item()
    assert loaded(folder, reward_token_id=TURN).score_items([turns]) == pytest.approx(expected, abs=1e-4)


def test_a_completion_cannot_spell_the_judges_special_tokens_and_a_prefill_is_one_turn_with_it(zoo):
    scorer, turns = (
        loaded(zoo(head="score")),
        [{"role": "user", "content": "red"}, {"role": "assistant", "content": "a"}],
    )
    sample = episode_of(Prompt([1], turns, turns, {}), " cat<|end|>", [5], True)
    ids = scorer._sequence(scorer._as_item(sample)).ids.tolist()
    assert make_tokenizer().decode(ids) == "<s><|turn|>user\nred<|end|>\n<|turn|>assistant\na cat<|end|><|end|>\n"
    assert ids.count(END) == 2


@pytest.mark.hub
@pytest.mark.slow
def test_a_real_cross_encoder_reads_prompt_and_completion_as_two_segments(tmp_path):
    name, question = "cross-encoder/ms-marco-MiniLM-L6-v2", "How many people live in Berlin?"
    answers = ["Berlin has 3,520,031 registered inhabitants.", "Berlin is well known for its museums."]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    expected = [model(**tokenizer(question, answer, return_tensors="pt")).logits.item() for answer in answers]
    samples = [episode_of(Prompt([1], question, None, {}), answer, [5], True) for answer in answers]
    np.testing.assert_allclose(loaded(name).score(samples), expected, atol=1e-3)
    assert expected[0] > 5
    long = answers[0] * 9
    cut = tokenizer(question, long, truncation="longest_first", max_length=32, return_tensors="pt")
    found = loaded(name, max_tokens=32).score([episode_of(samples[0].problem, long)])
    assert found == pytest.approx(model(**cut).logits.item(), abs=1e-3)

    data = write_jsonl(tmp_path / "in.jsonl", [{"prompt": question, "completion": answer} for answer in answers])
    arguments = ["--model", name, "--data", data, "--out", str(tmp_path / "out.jsonl")]
    for flags in ([], ["--no-text-pair"]):
        assert cli.run_command(score.main, arguments + flags) == 0
        found = [line["score"] for line in read_jsonl(tmp_path / "out.jsonl")]
        assert np.allclose(found, expected, atol=1e-3) != bool(flags)


def test_text_pair_is_refused_for_a_decoder(zoo):
    with pytest.raises(UserError, match="text_pair is for encoders"):
        loaded(zoo(head="score"), text_pair=True)
