import json
import shutil

import families
import sentencepiece

from callgrove.models.metadata import load_tokenizer


def test_a_vocabulary_with_no_tokenizer_json_splits_indentation_as_its_makers_do(tmp_path):
    file = families.vocabulary_file(families.FAMILIES["mistral-v0.3"])
    shutil.copy(file, tmp_path / "tokenizer.model")
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": False}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    text = "".join(f"if x:\n{' ' * count}return 1\n" for count in range(40))
    expected = sentencepiece.SentencePieceProcessor(str(file)).encode(text)
    tokenizer = load_tokenizer(str(tmp_path))
    tokenizer.save_pretrained(tmp_path / "saved")
    for one in (tokenizer, load_tokenizer(str(tmp_path / "saved"))):
        assert one.encode(text, add_special_tokens=False) == expected
