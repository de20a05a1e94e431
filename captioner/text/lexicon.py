"""The token patterns of coco-caption's dialect of Penn Treebank tokenization.

Patterns are matched against the result of `mask_characters`. The longest match wins, and the earlier pattern on a tie.
A group named `after` is trailing context: it counts towards the match's length, but is not consumed.
"""

import re
import unicodedata
from functools import cache

SOFT_HYPHEN = "\u00ad"
# Python's `re` has no class for "letter or combining mark", so one placeholder represents all non-ASCII letters.
_OTHER_LETTER, _OTHER_DIGIT = "\u00e9", "\u0660"
# The punctuation and symbols that coco-caption recognizes. It drops the others, emoji among them.
_KNOWN_SYMBOL = re.compile(
    "[\u00a1-\u03f6\u055a-\u0589\u05be-\u060c\u061b\u061e-\u066a\u066d-\u07f8\u0964\u0965\u0e3f-\u0e4f\u1fbd"
    "\u2010\u2011\u2013-\u2023\u2026\u2030-\u203b\u203e-\u2042\u2044\u2070-\u20a0\u20a4\u20ac\u2100-\u214f"
    "\u2153-\u215e\u2190-\u2bff\u3001\u3002\u3012\u30fb\uff01-\uffe1\uffe5\uffe6]"
)
# Unicode classifies these as marks, but they only select an emoji's presentation.
_VARIATION_SELECTOR = re.compile("[\ufe00-\ufe0f]")
# Between letters, these are part of a word's spelling in Persian and in Indic scripts. Elsewhere they compose emoji.
_JOINER = re.compile("[\u200c\u200d]")
_IDEOGRAPHIC_ZERO = "\u3007"


@cache
def _get_placeholder(character: str) -> str:
    category = unicodedata.category(character)
    if category[0] in "CZ" or category == "Me" or _VARIATION_SELECTOR.match(character):
        return " "
    if character.isascii():
        return character
    if category[0] in "LM" or character == _IDEOGRAPHIC_ZERO:
        return _OTHER_LETTER
    if category == "Nd":
        return _OTHER_DIGIT
    return character if _KNOWN_SYMBOL.match(character) else " "


def mask_characters(text: str) -> str:
    """Return `text` with placeholders for non-ASCII letters and digits, and spaces for the dropped characters.

    The length is unchanged, so the span of a match also indexes `text`.
    """
    if text.isascii() and text.isprintable():
        return text
    masked = list(map(_get_placeholder, text))
    for index in (joiner.start() for joiner in _JOINER.finditer(text, 1, len(text) - 1)):
        if masked[index - 1] == masked[index + 1] == _OTHER_LETTER:
            masked[index] = _OTHER_LETTER
    return "".join(masked)


def _build_alternation(words: str) -> str:
    """Return a pattern for any of the space-separated `words`. Only their lowercase letters match in either case."""
    return "(?i:" + "|".join(re.sub("[A-Z]", r"(?-i:\g<0>)", word) for word in words.split()) + ")"


_LETTER = f"[A-Za-z{_OTHER_LETTER}]"
_ALNUM = f"[A-Za-z{_OTHER_LETTER}\\d]"
_APOSTROPHE = "['\u2019]"
_ELISION = "['\u2019`\u2018\u201b]"
_CLITIC = f"{_APOSTROPHE}(?i:[smd]|re|ve|ll)"
_NEGATION = f"[nN]{_ELISION}[tT]"
_WORD = f"{_LETTER}{_ALNUM}*+(?:[.!?]{_LETTER}{_ALNUM}*+)*+"
_COMPOUND_PART = f"(?:[dDoOlL]{_ELISION}{_ALNUM})?{_ALNUM}++"
_COMPOUND = f"{_COMPOUND_PART}(?:[-_\u058a\u2010\u2011]{_COMPOUND_PART})*"
_ACRONYM = r"[A-Za-z](?:\.[A-Za-z])+"
_DOTTED_COMPOUND = rf"[A-Za-z0-9][A-Za-z0-9.,]*+(?:-(?:{_ACRONYM}\.|[A-Za-z0-9]+))+"
_COMPANY_NAME = "[A-Z]++(?:(?:&amp;|[&+])[A-Z]+)+"
_ALTERNATIVE = "[A-Za-z0-9]++(?:-[A-Za-z]+){0,2}"
_URL_TAIL = r'[^\s"<>|()]+[^\s"<>|(){}.!?,-]'
_TAG_NAME = r"[A-Za-z][A-Za-z0-9_:.-]*+"

# Abbreviations that a name follows.
_TITLES = _build_alternation(
    "mr mrs ms Miss mme mlle messrs drs? profs? rev hon msgr sens? reps? govs? pres attys? supts? treas asst det insp "
    "gen col lt lieut maj capt sgt cpl pvt pfc sfc spc adm brig co?mdr ens st ste mt ft ave cie dept assoc natl elec "
    "invt m(?-i:[ft])g adj adv vs cf ph alex jos wm"
)
# Abbreviations that can end a sentence: dates, American states, companies and addresses.
_FINAL_ABBREVIATIONS = _build_alternation(
    "jan feb mar apr jun jul aug sept? oct nov dec mon tues? wed thu thurs fri "
    "ala ariz Az Ark calif colo conn ct dak Del fla ga Ill ind kans? ky La Mass md mich minn mo mont neb nev okla Ore "
    "Pa penn tenn Tex va vt Wash wisc? wyo inc cos? corp pp?t(?-i:[ye])s? ltd plc bancorp bhd assn univ intl sys bros "
    r"rd rt blvd bldg sq tel ext est jr sr esq (?:ph|ed)\.d etc al seq"
)
_NUMBER_PREFIXES = _build_alternation("nos? figs? art prop op pp ca")
_SENTENCE_OPENERS = _build_alternation(
    r"A An The This That These There Their They He Her Here She It We You Our One Some Such Many More Other About "
    r"According Additionally After As At But Earlier However If In Last Now Once Since So Then What When While Yet "
    r"Mr\. Ms\."
)
_ELIDED_WORDS = _build_alternation(r"nor'easter c'mon e'er s'mores ev'ry li'l nat'l cont'd\.")

# Pairs of a token kind, which selects the tokenizer's normalization, and a pattern.
TOKEN_PATTERNS: list[tuple[str, str]] = [
    ("plain", rf"<(?:/{_TAG_NAME}|{_TAG_NAME}(?: ++{_TAG_NAME}(?: *= *(?:'[^']*+'|\"[^\"]*+\"))?)* */?) *>"),
    ("entity", "&(?i:amp|lt|gt|quot|apos|nbsp|mdash|ndash);"),
    ("plain", r"&(?:#\d+|(?i:[aeiou](?:acute|grave|uml)));"),
    ("plain", f"{_WORD}(?P<after>{_CLITIC})"),
    ("plain", f"[A-Za-z]+(?<![nN])(?P<after>{_NEGATION})"),
    ("word", _WORD),
    # Words that include an apostrophe.
    ("plain", f"{_APOSTROPHE}(?i:n{_APOSTROPHE}|em|till?|cause|[2-9]0s)"),
    ("plain", rf"'[nN](?!\S)|\u2019[nN]|{_APOSTROPHE}\d\d(?!\S)"),
    ("plain", f"(?i:[ldj]|ol|dunkin|somethin){_APOSTROPHE}"),
    ("plain", f"[yY]{_APOSTROPHE}(?P<after>{_LETTER})"),
    ("plain", f"[A-HJ-XZn]{_ELISION}{_LETTER}{{2,}}"),
    ("plain", f"{_LETTER}{{2,}}+(?<=[aeiouyAEIOUY]){_ELISION}[aeiouA-Z]{_LETTER}*"),
    ("plain", _ELIDED_WORDS),
    ("plain", "'[tT](?P<after>(?i:is|was))"),
    # URLs, email addresses, handles and hashtags.
    ("verbatim", f"(?i:https?)://{_URL_TAIL}"),
    ("verbatim", rf"(?i:www)\.(?:[\w-]++\.)+[A-Za-z]{{2,4}}(?:/{_URL_TAIL})?"),
    ("verbatim", rf"(?:[a-z{_OTHER_LETTER}#%&*+~]++\.)+(?i:com|net|org|edu)(?:/{_URL_TAIL})?"),
    ("verbatim", r'<?[A-Za-z0-9][^\s"<>|(){}@]*+@(?:[^\s"<>|(){}.]++\.)*[^\s"<>|(){}.]+>?'),
    ("plain", f"@[A-Za-z_][A-Za-z0-9_]*|#{_LETTER}+"),
    ("clitic", f"(?:{_CLITIC}|{_NEGATION})(?P<after>[^A-Za-z])"),
    ("clitic", f"(?!'){_CLITIC}"),
    # Numbers, dates, fractions and telephone numbers.
    ("plain", r"[-+]?(?:\d*+(?:[.:,]\d+)+|\d+)"),
    ("plain", r"\d{1,2}[-/]\d{1,2}[-/]\d{2,4}"),
    ("plain", "(?:\\d{1,4}[- ])?\\d{1,4}[/\u2044]\\d{1,4}"),
    ("plain", r"(?:\(\d{2,3}\) ?|\+{0,2}(?:\d{2,4}[- ])?\d{2,4}[- ])\d{3,4}[- ]?\d{3,5}"),
    ("plain", "[\u207a\u207b\u208a\u208b]?(?:[\u2070\u00b9\u00b2\u00b3\u2074-\u2079]+|[\u2080-\u2089]+)"),
    ("plain", r"[A-Z]*+\$|#+|(?i:[cf]#|c\+\+)"),
    # Tokens that include a final period. A single letter excludes it at the end of a sentence.
    ("plain", rf"[A-Za-z](?P<after>\. *\n|\. +{_SENTENCE_OPENERS}\s)"),
    ("plain", rf"{_FINAL_ABBREVIATIONS}\.(?P<after>[\s\S]{{0,2}})"),
    ("plain", rf"(?:{_ACRONYM}|{_TITLES}|[A-Za-z])\."),
    ("plain", rf"{_NUMBER_PREFIXES}\.(?P<after> ?\d)"),
    *[
        ("plain", rf"(?>{word})\.(?P<after>[,;:\u3001])")
        for word in (_WORD, _COMPOUND, _DOTTED_COMPOUND, _COMPANY_NAME)
    ],
    # Compounds.
    ("plain", _COMPOUND),
    ("plain", _DOTTED_COMPOUND),
    ("plain", _COMPANY_NAME),
    ("plain", f"{_ALTERNATIVE}(?:/{_ALTERNATIVE}){{1,2}}"),
    ("plain", r"(?i:anti-|pro-|-[lr][rsc]b-)"),
    ("plain", rf"{_ALNUM}++(?:\.{_ALNUM}++)*\.(?i:jpe?g|png|gif|bmp|pdf|txt|docx?|html?|mp3|[chx])(?=[\s.?!,])"),
    # Emoticons and punctuation.
    ("plain", r"[<>]?[:;=][-o*']?[()DPdpO\\{@|\[\]](?P<after>[^A-Za-z0-9])"),
    ("plain", r"[-^x=~<>']_[-^x=~<>']|\([-^x=~<>'][_.]?[-^x=~<>']\)"),
    ("quote", "''|[`\u2018-\u201f\u2039\u203a\u00ab\u00bb]{1,2}|['\"]"),
    ("dropped", r"\.{3,}|-{2,4}"),
    ("plain", r"[?!]+|-+|\*+|(?:\\\*){1,3}|_+|@+|<<|>>|\S"),
]
