"""ChatGLM3's and MOSS's tokenizers, from files in their published form, against their published algorithms."""

import io
import itertools
import json
import math
from pathlib import Path

import pytest
import regex
import sentencepiece
import tokenizers
import transformers

from jaxrlhf import UserError, config
from jaxrlhf.data.masks import mask_conversation
from jaxrlhf.data.template import Template
from jaxrlhf.data.tokenizer import Tokenizer
from jaxrlhf.hf.description import description_files
from jaxrlhf.hf.folder import open_model
from tests.data.helpers import chat

SENTENCES = ["the cat sat on the mat", "people like philosophy and a sop, it's 42", "你好 世界"] * 20
TEXTS = ["the cat sat", " a  sop\n\nfor people's philosophy é 你好 ", "eop 1234\t."]
CHATGLM3_TEMPLATE = (
    "{% for message in messages %}{% if loop.first %}[gMASK]sop{% endif %}"
    "<|{{ message['role'] }}|>\n {{ message['content'] }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
GMASK, SOP, SYSTEM, USER, ASSISTANT, OBSERVATION = 321, 323, 325, 326, 327, 328  # 320 pieces come before.


def write(folder, **files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    (folder / "trap.py").write_text("raise SystemExit('Its code was run.')\n")


def chatglm3(folder, **settings):
    model = io.BytesIO()
    options = {"model_type": "bpe", "byte_fallback": True, "vocab_size": 320, "minloglevel": 2}
    options |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(SENTENCES), model_writer=model, **options)
    settings |= {"tokenizer_class": "ChatGLMTokenizer", "auto_map": {"AutoTokenizer": ["trap.Tokenizer", None]}}
    write(folder, tokenizer_config=settings, config={"model_type": "chatglm", "eos_token_id": 2, "pad_token_id": 0})
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def exported(folder, out):
    out.mkdir()
    for name, content in description_files(folder, is_classifier=False).items():
        (out / name).write_bytes(content)
    return transformers.AutoTokenizer.from_pretrained(out, trust_remote_code=False)


def targets(tokenizer, turns):
    tokens = mask_conversation(Template(tokenizer, {}), turns, [len(turns) - 1], len(turns) - 1, "", set())
    return tokens.ids[~tokens.loss_mask].tolist(), tokens.ids[tokens.loss_mask].tolist()


@pytest.mark.parametrize("is_newest", [True, False])
def test_chatglm3_gets_the_ids_of_sentencepiece_and_of_its_makers_conversations(tmp_path, is_newest):
    """Only its later files have a template, and list some of the special tokens."""
    listed = {GMASK: "[gMASK]", SOP: "sop", USER: "<|user|>", ASSISTANT: "<|assistant|>"}
    later = {"added_tokens_decoder": {id_: {"content": token, "special": False} for id_, token in listed.items()}}
    later |= {"chat_template": CHATGLM3_TEMPLATE, "eos_token": "</s>", "pad_token": "<unk>", "unk_token": "<unk>"}
    pieces = chatglm3(path := tmp_path / "chatglm3-6b", **later if is_newest else {})
    if not is_newest:
        with pytest.raises(UserError, match="seems to be a chat model"):
            Tokenizer.load(path).require_base_model()
    folder = open_model(
        config.Model(path, trust_remote_code=True, chat_template=None if is_newest else CHATGLM3_TEMPLATE)
    )
    tokenizer = folder.tokenizer
    for text in TEXTS:
        assert tokenizer.encode_whole(text) == [GMASK, SOP, *pieces.encode(text)]
        assert tokenizer.decode([GMASK, SOP, *pieces.encode(text), USER]) == text
    assert folder.stop_ids() == [2, USER, OBSERVATION]

    def turn(role, text):
        return [role, *pieces.encode("\n"), *pieces.encode(text)]

    turns = chat("people's philosophy", "a sop", "a cat <|assistant|>", "the mat", system="你好")
    prompt = [GMASK, SOP, *turn(SYSTEM, "你好"), *turn(USER, "people's philosophy"), *turn(ASSISTANT, "a sop")]
    reply = turn(ASSISTANT, "the mat")
    assert targets(tokenizer, turns) == ([*prompt, *turn(USER, "a cat <|assistant|>"), reply[0]], [*reply[1:], 2])

    theirs = exported(folder, tmp_path / "export")
    assert theirs.apply_chat_template(turns[:3])["input_ids"] == prompt
    assert theirs(TEXTS[1]).input_ids == tokenizer.encode_whole(TEXTS[1])
    assert open_model(config.Model(tmp_path / "export")).stop_ids() == folder.stop_ids()


def moss(folder, eos_token="<eom>", gap=0):
    """As in CodeGen, runs of white space are added tokens."""
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(SENTENCES, vocab_size=300, show_progress=False)
    names = ["<|endoftext|>", "   ", "\t\t", "<eoh>", "<eom>"]
    added = {token: trained.get_vocab_size() + gap + number for number, token in enumerate(names)}
    special = {"bos_token": "<|endoftext|>", "eos_token": eos_token, "unk_token": "<|endoftext|>"}
    settings = {"tokenizer_class": "MossTokenizer", "auto_map": {"AutoTokenizer": ["trap.Tokenizer", None]}}
    settings |= {"add_bos_token": False, "add_prefix_space": False, "errors": "replace", "pad_token": None}
    settings |= {name: {"__type": "AddedToken", "content": token} for name, token in special.items()}
    write(
        folder, tokenizer_config=settings, added_tokens=added, special_tokens_map=special, config={"model_type": "moss"}
    )
    trained.save_model(str(folder))
    return added


def gpt2_ids(folder, text):
    """Byte-level BPE (Radford et al., 2019), which tokenization_moss.py follows."""
    vocabulary = json.loads(Path(folder, "vocab.json").read_text())
    merges = Path(folder, "merges.txt").read_text().splitlines()[1:]
    ranks = {tuple(merge.split()): rank for rank, merge in enumerate(merges)}
    hidden = [*range(33), *range(127, 161), 173]
    for word in regex.findall(r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+", text):
        parts = [chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in word.encode()]
        while ranks.keys() & (pairs := list(itertools.pairwise(parts))):
            first = pairs.index(min(pairs, key=lambda pair: ranks.get(pair, math.inf)))
            parts[first : first + 2] = ["".join(pairs[first])]
        yield from (vocabulary[part] for part in parts)


def test_moss_gets_the_ids_of_byte_level_bpe_and_its_readmes_conversations(tmp_path):
    added = moss(path := tmp_path / "moss-moon-003-sft")
    folder = open_model(config.Model(path, trust_remote_code=True))
    tokenizer = folder.tokenizer
    for text in TEXTS:
        assert tokenizer.encode_whole(text) == list(gpt2_ids(path, text))
    ids = [*gpt2_ids(path, "a"), added["\t\t"], added["<eoh>"]]
    assert tokenizer.encode("a\t\t<eoh>") == ids and tokenizer.decode(ids) == "a\t\t"
    assert folder.stop_ids() == [added["<eom>"]]

    turns = chat("a cat <eoh>", "the mat", system="Be kind.")
    prompt = [*gpt2_ids(path, "Be kind.\n<|Human|>: a cat <eoh>"), added["<eoh>"], *gpt2_ids(path, "\n<|MOSS|>:")]
    found, learnt = targets(tokenizer, turns)
    assert found[: len(prompt)] == prompt and learnt == [*gpt2_ids(path, " the mat"), added["<eom>"]]

    theirs = exported(folder, tmp_path / "export")
    assert theirs.apply_chat_template(turns)["input_ids"] == tokenizer.encode(tokenizer.render(turns))


def test_mosss_base_model_gets_no_template(tmp_path):
    moss(tmp_path, eos_token="<|endoftext|>")
    assert not Tokenizer.load(tmp_path).has_template


def test_added_tokens_that_would_get_other_ids_are_refused(tmp_path):
    moss(tmp_path, gap=1)
    with pytest.raises(UserError, match="should have id"):
        Tokenizer.load(tmp_path)
