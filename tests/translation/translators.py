"""Tiny random translators in the layout of Hugging Face, with a token for each letter."""

import io
import json

import sentencepiece
import torch
import transformers

from tests.translation.conftest import PAIRS

SENTENCES = [*PAIRS, "The girl runs on the mat, and a cat sees it."]
SIZES = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 2, "max_position_embeddings": 200}
SIZES |= {f"{side}_attention_heads": 2 for side in ("encoder", "decoder")}
SIZES |= {"encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "init_std": 0.5}
LETTERS = sorted(set("".join([*SENTENCES, *PAIRS.values(), "▁"])) - {" "})
CODES = {"marian": {}, "t5": {}, "nllb": {"src_lang": "eng_Latn", "tgt_lang": "deu_Latn"}}


def marian(folder, codes=(), **languages):
    model = io.BytesIO()
    text = iter([*SENTENCES, *PAIRS.values()])
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=text, model_writer=model, model_type="char", minloglevel=2
    )
    (folder / "x.spm").write_bytes(model.getvalue())
    vocabulary = {token: i for i, token in enumerate(["</s>", "<unk>", *LETTERS, *codes, "<pad>"])}
    (folder / "x.json").write_text(json.dumps(vocabulary))
    files = (str(folder / name) for name in ("x.spm", "x.spm", "x.json"))
    transformers.MarianTokenizer(*files, **languages).save_pretrained(folder)
    pad = vocabulary["<pad>"]
    ids = {"pad_token_id": pad, "decoder_start_token_id": pad, "forced_eos_token_id": None}
    config = transformers.MarianConfig(vocab_size=len(vocabulary), eos_token_id=0, **ids, **SIZES)
    network = transformers.MarianMTModel(config)
    network.generation_config.bad_words_ids = [[pad]]
    network.final_logits_bias[0, [0, pad]] = torch.tensor([3.0, 5.0])
    return network


def nllb(folder):
    vocabulary = {x: i for i, x in enumerate(["<s>", "<pad>", "</s>", "<unk>", *LETTERS])}
    codes = ["eng_Latn", "deu_Latn", "dan_Latn"]
    tokenizer = transformers.NllbTokenizer(vocabulary, extra_special_tokens=codes)
    tokenizer.save_pretrained(folder)
    config = transformers.M2M100Config(vocab_size=len(tokenizer), **SIZES)
    return transformers.M2M100ForConditionalGeneration(config)


def t5(folder):
    """Like the real one, its subwords hold the special tokens."""
    special = ["<pad>", "</s>", "<unk>"]
    pieces = [*((x, 0.0) for x in special), *((x, -2.0) for x in LETTERS), ("<extra_id_0>", 0.0)]
    transformers.T5Tokenizer(pieces, extra_ids=1).save_pretrained(folder)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(vocab_size=len(pieces) + 3, decoder_start_token_id=0, **sizes)
    return transformers.AutoModelForSeq2SeqLM.from_config(config)


def save_translator(kind, folder, **options):
    folder.mkdir()
    {"marian": marian, "nllb": nllb, "t5": t5}[kind](folder, **options).save_pretrained(folder)


def original(name, sentences, beam, limit, prefix="", **codes):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **codes)
    network = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    inputs = tokenizer([prefix + x for x in sentences], padding=True, return_tensors="pt")
    options = {"num_beams": beam, "max_new_tokens": limit, "min_new_tokens": 1 + bool(codes)}
    if codes:
        options["forced_bos_token_id"] = tokenizer.convert_tokens_to_ids(codes["tgt_lang"])
    texts = tokenizer.batch_decode(network.generate(**inputs, **options), skip_special_tokens=True)
    return [" ".join(text.split()) for text in texts]


def without_boxes(lines):
    """As the original writes them, which drops the unknown token."""
    return [" ".join(line.replace("□", "").split()) for line in lines]
