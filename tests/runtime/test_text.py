import json

from hypothesis import given, settings
from hypothesis import strategies as st

from runtime.text.strings import clean_parsed_json

texts = st.text(st.sampled_from("aé한😀\\u\x00\ud800"), max_size=4)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(texts, texts, st.booleans(), st.sampled_from([None, "utf-8", "utf-8-sig", "utf-16", "utf-32-be"]))
def test_unstorable_characters_are_replaced_in_every_json_encoding(key, text, escaped, encoding):
    document = json.dumps({key: [text]}, ensure_ascii=escaped)
    if encoding:
        document = document.encode(encoding, "surrogatepass")
    replacements = str.maketrans("\x00\ud800", "\ufffd\ufffd")

    assert clean_parsed_json(json.loads(document), document) == {
        key.translate(replacements): [text.translate(replacements)]
    }
