import io
import json

import pytest
import sentencepiece
import tokenizers

from jaxrlhf.data import tokenizer as tokenizer_module
from jaxrlhf.data.scored import encode_judged
from jaxrlhf.data.template import Template
from jaxrlhf.data.tokenizer import Tokenizer
from jaxrlhf.errors import UserError
from tests.data.helpers import TEMPLATES, chat, template_ids, tiny_tokenizer


@pytest.mark.parametrize(("style", "start"), [("bytes", ""), ("bos", "<s>"), ("bos_and_eos", "<s>")])
def test_plain_template_is_exported_and_needs_no_new_tokens(style, start, tmp_path):
    from transformers import AutoTokenizer

    tokenizer = tiny_tokenizer(style)
    size = len(tokenizer.hf)
    tokenizer.use_plain_template()
    tokenizer.hf.save_pretrained(tmp_path)
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    text = loaded.apply_chat_template(chat("a", "b", "c", system="s"), tokenize=False, add_generation_prompt=True)
    assert text == f"{start}System: s\n\nUser: a\n\nAssistant: b</s>\n\nUser: c\n\nAssistant:"
    assert len(loaded) == size
    assert tokenizer.turn_end_ids() == [loaded.eos_token_id]


def test_plain_template_leaves_a_model_its_own():
    tokenizer = tiny_tokenizer(template="tagged")
    tokenizer.use_plain_template()
    assert tokenizer.hf.chat_template == TEMPLATES["tagged"]


@pytest.mark.parametrize(
    ("template", "tokens"),
    [
        ("tagged", ["<|close|>"]),
        ("reasoning", ["<|close|>"]),
        ("bracketed", ["</s>"]),
        ("unterminated", []),
        (None, []),
    ],
)
def test_turn_end_ids(template, tokens):
    tokenizer = tiny_tokenizer(template=template)
    assert tokenizer.hf.convert_ids_to_tokens(tokenizer.turn_end_ids()) == tokens


def test_decode_survives_spare_ids_and_half_a_character():
    tokenizer = tiny_tokenizer()
    ids = tokenizer.encode("the cat , 猫")
    assert tokenizer.decode([0, *ids, len(tokenizer.hf) + 7, 1]) == "the cat , 猫"
    assert tokenizer.decode(ids[:-1]) == "the cat , \ufffd"


@pytest.mark.parametrize("style", ["bytes", "bos", "bos_and_eos"])
def test_a_judge_gets_the_ids_of_transformers(style):
    tokenizer = tiny_tokenizer(style, "trimming")
    assert tokenizer.encode_whole("the cat") == tokenizer.hf("the cat").input_ids
    assert tokenizer.encode_whole("<s>the cat").count(0) == 1
    assert encode_judged(Template(tokenizer, {}), chat("a", "b")) == template_ids(tokenizer, chat("a", "b"))


def test_check_ids_names_the_token_and_both_sizes():
    tokenizer = tiny_tokenizer()
    rows = len(tokenizer.hf)
    tokenizer.hf.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.check_ids([0, rows - 1], rows)
    tokenizer.check_ids([], rows)
    with pytest.raises(UserError, match=rf"'\[PAD\]' has id {rows}.* {rows} embedding.* {rows + 1} tokens.*resize_emb"):
        tokenizer.check_ids([0, rows], rows)


def test_load_takes_a_template_as_text_or_file(tmp_path):
    tiny_tokenizer().hf.save_pretrained(tmp_path)
    (tmp_path / "mine.j2").write_text(TEMPLATES["tagged"])
    assert not Tokenizer.load(tmp_path).has_template
    for template in (TEMPLATES["tagged"], str(tmp_path / "mine.j2")):
        assert Tokenizer.load(tmp_path, chat_template=template).hf.chat_template == TEMPLATES["tagged"]
    with pytest.raises(UserError, match="neither Jinja text nor a readable file"):
        Tokenizer.load(tmp_path, chat_template="missing.j2")
    with pytest.raises(UserError, match="not valid Jinja"):
        Tokenizer.load(tmp_path, chat_template="{% for m in messages %}")


@pytest.mark.parametrize("config_text", [None, '{"model_type": "gpt2"}'])
def test_a_folder_without_a_tokenizer_is_refused(config_text, tmp_path):
    if config_text:
        (tmp_path / "config.json").write_text(config_text)
    with pytest.raises(UserError, match="tokenizer"):
        Tokenizer.load(tmp_path)


def test_custom_code_is_refused_without_asking(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr("builtins.input", asked.append)
    settings = '{"tokenizer_class": "Mine", "auto_map": {"AutoTokenizer": ["mine.Mine", null]}}'
    (tmp_path / "tokenizer_config.json").write_text(settings)
    with pytest.raises(UserError, match="trust_remote_code"):
        Tokenizer.load(tmp_path)
    assert not asked


@pytest.mark.hub
def test_an_encoder_reads_a_conversation_as_joined_text():
    tokenizer = Tokenizer.load("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    assert encode_judged(Template(tokenizer, {}), chat("Good?", "Yes")) == [101, 2204, 1029, 2748, 102]
    assert tokenizer.encode_whole("[CLS] Yes") == [101, 2748, 102]


def test_internlm2_gets_the_ids_of_sentencepiece_without_its_own_code(tmp_path):
    """Its files: no tokenizer.json, and chat tokens that take the ids of spare pieces or follow the last."""
    model, sentences = io.BytesIO(), ["the cat sat on the mat", "a dog and a bird, at home"] * 20
    options = {"model_type": "bpe", "byte_fallback": True, "add_dummy_prefix": False, "minloglevel": 2}
    options |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences),
        model_writer=model,
        vocab_size=300,
        user_defined_symbols="[UNUSED]",
        **options,
    )
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    added = {0: "<unk>", 1: "<s>", 2: "</s>", 3: "<|im_start|>", 300: "<|reward|>"}
    settings = {"tokenizer_class": "InternLM2Tokenizer", "bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
    settings["auto_map"] = {"AutoTokenizer": ["tokenization_internlm2.InternLM2Tokenizer", None]}
    settings["added_tokens_decoder"] = {id_: {"content": token, "special": True} for id_, token in added.items()}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))

    tokenizer, pieces = Tokenizer.load(tmp_path), sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    for text in ("the cat sat", " a  bird\nat home é", "cat<|im_start|>the mat<|reward|>"):
        parts = [[3], [300]] if "<" in text else [[], []]
        first, _, second = text.removesuffix("<|reward|>").partition("<|im_start|>")
        assert tokenizer.encode(text) == pieces.encode(first) + parts[0] + pieces.encode(second) + parts[1]
    assert tokenizer.start_ids == [1]


def test_a_tokenizer_that_does_not_give_back_a_text_is_refused(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.hf.backend_tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "")
    tokenizer.hf.save_pretrained(tmp_path)
    with pytest.raises(UserError, match="into ids that read 'thecatsatonthemat'"):
        Tokenizer.load(tmp_path)


@pytest.mark.parametrize("style", ["bytes", "sentencepiece"])
def test_a_long_text_is_tokenised_in_windows_to_the_same_ids(style, monkeypatch):
    monkeypatch.setattr(tokenizer_module, "_WINDOW", 1500)
    tokenizer = tiny_tokenizer(style)
    text = (
        "".join(f"the cat {n} sat on é猫\n\n" * (n % 3) + "<|close|>" + " " * (n % 5) for n in range(900)) + "a" * 4000
    )
    whole = tokenizer.hf(text, add_special_tokens=False, return_offsets_mapping=True)
    assert tokenizer.encode_with_spans(text) == (whole.input_ids, whole.offset_mapping)
