"""Decides whether the text after a label such as "password:" continues a sentence or is the credential itself.

A password may be any dictionary word, so an undecidable case counts as a credential. Every pattern reads a bounded
number of characters.
"""

import re

# Words that begin a clause and that nobody uses as a password, in the languages that borrow the English label.
_CLAUSE_OPENERS = frozenset(
    """
    i i'm i've i'd i'll we we're we've you you're he she it it's they they're this that that's these those there
    there's my our your his her its their the a an any all each every some no not none nothing never nobody one
    can can't cannot could couldn't will won't would should shall may might must do don't does doesn't did didn't
    is isn't are aren't was wasn't were has hasn't have haven't had am be need needs
    what what's where when why who which how if and but or so because since after before as at by for from in on to with
    please kindly help hi thanks sorry now still just also again always only too same maybe apparently unfortunately
    see use ask try send tell let make keep choose enter click go contact call check change reset set type leave get
    ich wir sie es der die das bitte kann kannst können wie wo je j'ai nous vous il le la les pouvez peux comment
    yo el los puedes puede cómo por non ho mi puoi potete come cosa ik kun kunt hoe eu não pode como
    я мы вы можете как где пожалуйста
    """.split()  # noqa: SIM905
)
# Words that describe a credential's state, as in a form's error.
_STATE_WORDS = frozenset(
    """
    required optional missing invalid incorrect expired revoked forgotten changed updated unchanged rejected accepted
    """.split()  # noqa: SIM905
)
# Labels whose values people choose. Other credentials are generated, and are never a plain word.
_PASSWORD_LABELS = frozenset({"password", "passwd", "passphrase", "pwd"})

_WORD = r"[^\W\d_]{1,20}(?:['’][^\W\d_]{1,3})?"
_FIRST_WORD = re.compile(
    rf"(?P<word>{_WORD})(?:(?P<continued>[,.]? (?P<next_word>[^\W_]{{1,20}}+)(?![\w=:]))"
    r"|(?P<question>\?)|[.,;!]?(?![^\s\"\\]))"
)
_QUANTITY = re.compile(r"\d{1,2}\+? (?:char|letter|digit|attempt|tries|minute|hour|day|week|month|year)", re.I)
# After these words the writer is discussing the credential, and not supplying it.
_TOPIC = re.compile(r"\b(?:forgot|forgotten|lost|remember|about|regarding) (?:\w{1,5} )?\Z", re.I)
_AUTH_SCHEMES = frozenset({"bearer", "basic", "token"})


def is_prose(text: str, label: str, label_start: int, value_start: int) -> bool:
    """Whether `text[value_start:]` continues a sentence. `label` is the lower-case word at `label_start`."""
    if not label.isalpha():
        # An identifier such as `db_password` is configuration.
        return False
    if _QUANTITY.match(text, value_start):
        return True
    match = _FIRST_WORD.match(text, value_start)
    if not match or not _is_natural_word(match["word"]):
        return False
    word = match["word"].lower().replace("’", "'")
    if word in _STATE_WORDS:
        return True
    if word in _AUTH_SCHEMES or not (match["continued"] or match["question"]):
        return False
    if label not in _PASSWORD_LABELS:
        # The first word may name a scheme, as in "SSWS" before a token.
        return _is_natural_word(match["next_word"] or "")
    if label == "passphrase" and not _TOPIC.search(text[max(label_start - 20, 0) : label_start]):
        # Its value is several words, and may begin like a sentence.
        return False
    return word in _CLAUSE_OPENERS


def _is_natural_word(word: str) -> bool:
    """Digits or capitals, beyond an abbreviation such as "PhD", indicate a generated value."""
    return len(word) <= 4 or (word[1:].islower() and not any(map(str.isdigit, word)))
