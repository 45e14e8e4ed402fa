"""Each tokenizer gives the ids of the library that the model was trained with."""

import argparse
import collections
import inspect
import io
import json
import textwrap
import unicodedata

import pytest
import sacremoses
import sentencepiece
import torch
import transformers
from subword_nmt import apply_bpe, learn_bpe

from compat.checkpoint import convert
from tests.checkpoint.models import support
from tests.checkpoint.models.support import PARAMS, llama_weights, save_llama, to_transformers
from tests.checkpoint.support import refusal

CODE = inspect.getsource(textwrap)
PROSE = [
    *("Grüße aus Köln, sagte sie.", "世界は広い。你好，世界！", "Привет, мир", "🦙 x 🦙🦙", "ﬁne ＡＢＣ ①"),  # noqa: RUF001
    *(
        "  two before",
        "two after  ",
        "a  b   c    d",
        "a\tb\nc\r\n\nd",
        " ",
        "",
        "1234567 + 89",
        "don't-stop & <b>go</b>",
    ),
]
DECOMPOSED = unicodedata.normalize("NFD", "Köln, Tiếng Việt, 한국어") + " ｶﾞｷﾞ"
TEXTS = [DECOMPOSED, *CODE.split("\n\n"), *PROSE]
AS_LLAMAS = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "split_digits": True}
AS_LLAMAS |= {"remove_extra_whitespaces": False, "allow_whitespace_only_pieces": True}


def trained_sentencepiece(size=600, **settings):
    out = io.BytesIO()
    lines = iter([*CODE.splitlines(), *PROSE[:2], *[DECOMPOSED] * 3])
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=out, vocab_size=size, minloglevel=2, **settings
    )
    return out.getvalue(), sentencepiece.SentencePieceProcessor(model_proto=out.getvalue())


def texts_for(algorithm):
    """A unigram model scores every order of the same pieces of a ruled line alike, and rounding picks one."""
    return [text for text in TEXTS if algorithm != "unigram" or "-----" not in text]


def converted_tokenizer(source):
    to_transformers(source)
    return transformers.AutoTokenizer.from_pretrained(source.parent / "model")


def llama_with(tokenizer_file, folder, rows=600):
    params = PARAMS | {"vocab_size": rows, "rope_theta": 1e4}
    source = save_llama(folder / "parts", llama_weights(params), params, count=1)
    (source / "tokenizer.model").write_bytes(tokenizer_file)
    return source


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(AS_LLAMAS, id="Llama"),
        pytest.param(AS_LLAMAS | {"user_defined_symbols": ["[REF]", "self", "_chunks"]}, id="pieces of the user"),
        pytest.param(AS_LLAMAS | {"add_dummy_prefix": False}, id="no first space"),
        pytest.param(AS_LLAMAS | {"remove_extra_whitespaces": True}, id="spaces squeezed, and nothing else"),
        pytest.param({"model_type": "bpe"}, id="normalised"),
        pytest.param({"model_type": "unigram"}, id="unigram"),
    ],
)
def test_sentencepiece(settings, tmp_path):
    data, original = trained_sentencepiece(**settings)
    tokenizer = converted_tokenizer(llama_with(data, tmp_path))
    for text in (*texts_for(settings["model_type"]), "see [REF]self[REF] myself", "\ta b\n"):
        ids = original.encode(text)
        assert tokenizer(text).input_ids == [original.bos_id(), *ids], text
        if original.unk_id() not in ids:
            assert tokenizer.decode(ids) == original.decode(ids)


@pytest.mark.parametrize("algorithm", ["bpe", "unigram"])
def test_the_text_of_a_special_token_can_stay_text(algorithm, tmp_path):
    data, original = trained_sentencepiece(model_type=algorithm, byte_fallback=True, character_coverage=1.0)
    tokenizer, text = converted_tokenizer(llama_with(data, tmp_path)), "<s>a </s> <unk> <0x00>"
    assert tokenizer(text, split_special_tokens=True).input_ids == original.encode(text, add_bos=True)


@pytest.mark.parametrize("rows", [592, 2000])
def test_a_tokenizer_of_another_size_is_refused(rows, tmp_path):
    source = llama_with(trained_sentencepiece(**AS_LLAMAS)[0], tmp_path, rows=rows)
    assert "600 tokens" in refusal(source, tmp_path, "model", format="transformers")


def test_a_tiktoken_file_is_not_left_where_tools_expect_sentencepiece(tmp_path):
    source = support.case("llama3.1", tmp_path)
    to_transformers(source)
    assert not (tmp_path / "model/tokenizer.model").exists()
    convert(tmp_path / "model", tmp_path / "meta", format="meta")
    assert (tmp_path / "meta/tokenizer.model").read_bytes().split() == (source / "tokenizer.model").read_bytes().split()


def translation_model(folder, symbols, ending="\n", appended=0, **task):
    """A model with fairseq's names and a dictionary. Returns its folder, and the id of each symbol."""
    sides = {"encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
    config = transformers.M2M100Config(
        **sides, d_model=4, encoder_ffn_dim=4, decoder_ffn_dim=4, vocab_size=len(symbols) + 4 + appended
    )
    weights = transformers.M2M100Model(config).state_dict()
    del weights["shared.weight"]
    switches = dict.fromkeys(("encoder_normalize_before", "decoder_normalize_before", "share_all_embeddings"), True)
    args = argparse.Namespace(
        **sides, **switches, **{"task": "translation", "source_lang": "en", "target_lang": "de"} | task
    )
    (source := folder / "run").mkdir()
    torch.save({"args": args, "model": weights, "optimizer_history": [], "extra_state": {}}, source / "model.pt")
    for language in ("en", "de"):
        (source / f"dict.{language}.txt").write_text("".join(f"{symbol} 1\n" for symbol in symbols), newline=ending)
    return source, collections.defaultdict(lambda: 3, {symbol: number for number, symbol in enumerate(symbols, 4)})


@pytest.mark.parametrize("algorithm", ["bpe", "unigram"])
@pytest.mark.parametrize("lacking", [0, 40])
def test_fairseqs_dictionary_with_sentencepiece(algorithm, lacking, tmp_path):
    data, original = trained_sentencepiece(model_type=algorithm)
    pieces = sorted(map(original.id_to_piece, range(3 + lacking, len(original))))
    source, ids = translation_model(tmp_path, [*pieces, "madeupword0000"], ending="\r\n")
    (source / "sentencepiece.bpe.model").write_bytes(data)
    tokenizer = converted_tokenizer(source)
    for text in texts_for(algorithm):
        assert tokenizer(text).input_ids == [*(ids[piece] for piece in original.encode(text, out_type=str)), 2], text


def test_fairseqs_dictionary_with_codes(tmp_path):
    moses, codes = sacremoses.MosesTokenizer("en"), io.StringIO()
    lines = [line for line in (*CODE.splitlines(), *PROSE[:4]) if line.strip()]
    normalizer = sacremoses.MosesPunctNormalizer("en", pre_replace_unicode_punct=True)
    words = [moses.tokenize(normalizer.normalize(line), aggressive_dash_splits=True, return_str=True) for line in lines]
    learn_bpe.learn_bpe(io.StringIO("\n".join(words)), codes, 200)
    bpe = apply_bpe.BPE(io.StringIO(codes.getvalue()))
    cut = [bpe.process_line(line).split() for line in words]
    source, ids = translation_model(tmp_path, sorted({piece for line in cut[:-4] for piece in line}))
    (source / "bpecodes").write_text(codes.getvalue())
    tokenizer = converted_tokenizer(source)
    for line, pieces in zip(lines, cut, strict=True):
        assert tokenizer(line).input_ids == [*(ids[piece] for piece in pieces), 2], line


def test_the_dictionary_of_another_model_is_refused(tmp_path):
    source = support.case("fairseq-roberta", tmp_path)
    with (source / "dict.txt").open("a") as dictionary:
        dictionary.write("madeupword9999 0\n")
    assert "cannot be this model's dictionary" in refusal(source, tmp_path, "model", format="transformers")


def test_a_missing_file_of_the_tokenizer_is_named(tmp_path):
    source = support.case("fairseq-bart", tmp_path)
    (source / "vocab.bpe").unlink()
    assert "no vocab.bpe" in " ".join(to_transformers(source)[1].notices)
    assert not (tmp_path / "model/tokenizer_config.json").exists()


def with_pieces(folder, **task):
    data, original = trained_sentencepiece()
    source, _ = translation_model(folder, list(map(original.id_to_piece, range(3, 600))), **task)
    (source / "sentencepiece.bpe.model").write_bytes(data)
    return source


def test_the_sentencepiece_model_of_another_dictionary_is_refused(tmp_path):
    source, _ = translation_model(tmp_path, ["\u2581zebra", "\u2581quartz"])
    (source / "sentencepiece.bpe.model").write_bytes(trained_sentencepiece()[0])
    assert "does not make the symbols" in refusal(source, tmp_path, "model", format="transformers")


def test_the_languages_have_the_order_of_their_list(tmp_path):
    task = {"task": "translation_multi_simple_epoch", "lang_pairs": "en-de", "lang_dict": "/data/langs.txt"}
    source = with_pieces(tmp_path, appended=3, source_lang=None, target_lang=None, encoder_langtok="src", **task)
    assert "lang_dict" in " ".join(to_transformers(source)[1].notices)
    (source / "langs.txt").write_text("en\nfr\nde\n")
    assert converted_tokenizer(source).convert_tokens_to_ids(["__en__", "__fr__", "__de__"]) == [601, 602, 603]


def test_a_tuned_mbart_decodes_from_its_target_language(tmp_path):
    source = with_pieces(tmp_path, appended=4, task="translation_from_pretrained_bart", langs="en,de,fr")
    target = converted_tokenizer(source).convert_tokens_to_ids("[de]")
    assert support.opened(tmp_path / "model").generation_config.decoder_start_token_id == target == 602


def test_a_mask_takes_the_space_before_it(tmp_path):
    tokenizer = converted_tokenizer(support.case("fairseq-roberta", tmp_path))
    assert tokenizer("it is <mask>").input_ids == [*tokenizer("it is").input_ids[:-1], tokenizer.mask_token_id, 2]


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("fairseq-roberta", "vocab.bpe"),
        ("fairseq-wmt", "bpecodes"),
        ("opt-350m-form", "gpt2-merges.txt"),
        ("opt-350m-form", "gpt2-vocab.json"),
    ],
)
def test_a_file_of_the_bpe_that_is_cut_short_is_refused(name, file, tmp_path):
    source = support.case(name, tmp_path)
    data = (source / file).read_bytes()
    half = data[: len(data) // 2]
    (source / file).write_bytes(half.rpartition(b"\n")[0] or half)
    assert file in refusal(source, tmp_path, "model", format="transformers")


def test_gpt2s_own_vocabulary_is_not_opts(tmp_path):
    source = support.case("opt-350m-form", tmp_path)
    tokens = [token for token in support.read_json(source / "gpt2-vocab.json") if token not in ("<pad>", "</s>")]
    (source / "gpt2-vocab.json").write_text(json.dumps({token: number for number, token in enumerate(tokens)}))
    assert "cannot be this model's tokenizer" in refusal(source, tmp_path, "model", format="transformers")


@pytest.mark.parametrize(("init_token", "start"), [(0, [0]), (None, [])])
def test_a_classifiers_text_starts_as_in_its_training(init_token, start, tmp_path):
    source = support.with_settings(
        "fairseq-roberta", tmp_path, "task", _name="sentence_prediction", init_token=init_token
    )
    assert converted_tokenizer(source)("").input_ids == [*start, 2]
