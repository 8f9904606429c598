"""Phone symbols: one spelling for each, and their broad attributes.

ARPAbet and TIMIT labels become upper-case ARPAbet, and SAMPA becomes IPA. Those are the two phone sets.
"""

import re
import unicodedata
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from accent_torch.errors import InputError

PAUSE = ""
UNKNOWN = "?"  # speech whose phone is not known: it casts no vote, but is no pause either

_PAUSES = "nsn lau sil sp pau h# epi ns brth br lg cg ls silence pause noise laugh vocnoise iver # _ ... - <p:>".split()
_UNKNOWN = frozenset(["spn", "unk", "<unk>", "unknown", "{oov}", "<usb>", "oov"])


def _pairs(text: str) -> dict[str, str]:
    return dict(pair.split("=") for pair in text.split())


ARPABET = _pairs(
    "AA=ɑ AE=æ AH=ʌ AO=ɔ AW=aʊ AX=ə AXR=ɚ AY=aɪ EH=ɛ ER=ɝ EY=eɪ IH=ɪ IX=ɨ IY=i OW=oʊ OY=ɔɪ UH=ʊ UW=u UX=ʉ B=b CH=tʃ "
    "D=d DH=ð DX=ɾ EL=l EM=m EN=n ENG=ŋ F=f G=ɡ HH=h HV=ɦ JH=dʒ K=k L=l M=m N=n NG=ŋ NX=n P=p Q=ʔ R=ɹ S=s SH=ʃ T=t "
    "TH=θ TQ=ʔ V=v W=w WH=ʍ Y=j Z=z ZH=ʒ"
)
CMUDICT = sorted(ARPABET.keys() - set("AX AXR IX UX DX EL EM EN ENG HV NX Q TQ WH".split()))
CLOSURES = {"BCL": ("B",), "DCL": ("D", "JH"), "GCL": ("G",), "KCL": ("K",), "PCL": ("P",), "TCL": ("T", "CH")}
_SAMPA = _pairs(
    r"A=ɑ {=æ 6=ɐ Q=ɒ E=ɛ @=ə 3=ɜ I=ɪ O=ɔ 2=ø 9=œ &=ɶ U=ʊ }=ʉ V=ʌ Y=ʏ 1=ɨ 7=ɤ 8=ɵ M=ɯ B=β C=ç D=ð G=ɣ L=ʎ J=ɲ N=ŋ "
    r"R=ʁ S=ʃ T=θ H=ɥ Z=ʒ ?=ʔ 4=ɾ 5=ɫ F=ɱ K=ɬ P=ʋ W=ʍ X=χ :=ː ~=̃ '=ʲ _h=ʰ _w=ʷ _j=ʲ r\=ɹ h\=ɦ J\=ɟ P\=r̝ R\=ʀ j\=ʝ "
    r"s\=ɕ z\=ʑ p\=ɸ v\=ʋ @\=ɘ @`=ɚ 3`=ɝ t`=ʈ d`=ɖ n`=ɳ s`=ʂ z`=ʐ r`=ɽ l`=ɭ"
)
_SAMPA_TOKEN = re.compile("|".join(map(re.escape, sorted(_SAMPA, key=len, reverse=True))))
_LIGATURES = str.maketrans({"g": "ɡ", "ʧ": "tʃ", "ʤ": "dʒ", "ʦ": "ts", "ʣ": "dz", ":": "ː"})

_MANNERS = _pairs(
    "stop=pbtdʈɖcɟkɡqɢʔɓɗʄɠ affricate= fricative=ɸβfvθðszʃʒʂʐɕʑçʝxɣχʁħʕhɦɬɮ nasal=mɱnɳɲŋɴ lateral=lɫɭʎʟ "
    "rhotic=rɹɻɾɽʀɺ glide=wjɥʍɰʋ vowel=iyɨʉɯuɪʏʊᵻeøɘɵɤoəɚɛœɜɝɞʌɔæɐaɶɑɒ"
)
_QUALITIES = _pairs(
    "bilabial=pbmɸβwʍɥɓ labiodental=fvɱʋ dental=θð alveolar=tdnszlɫrɹɾɬɮɗɺ postalveolar=ʃʒʂʐʈɖɳɭɻɽ palatal=cɟɲçʝjʎɕʑʄ "
    "velar=kɡŋxɣɰʟqɢɴχʁʀɠ glottal=ʔhɦħʕ high=iyɨʉɯuɪʏʊᵻ mid=eøɘɵɤoəɚɛœɜɝɞʌɔ low=æɐaɶɑɒ front=iyɪʏeøɛœæɶ "
    "central=ɨʉᵻɘɵəɚɜɝɞɐaʌ back=ɯuʊɤoɔɑɒ rounded=yʉuʏʊøɵoœɞɔɶɒwʍɥ"
)
_VOICELESS = "ptʈckqʔɸfθsʃʂɕçxχħhɬʍ"
BROAD_CLASSES = tuple(_MANNERS)
ATTRIBUTES = (*BROAD_CLASSES, *_QUALITIES, "voiced", "pause")
CONTEXTS = (*(f"{side} {name}" for side in ("after", "before") for name in ATTRIBUTES), "between vowels")
# What the audio paper measures of each phone segment.
FEATURES = (*(f"MFCC {n}" for n in range(1, 13)), "log energy", "log duration", "F0", "F0 slope", *CONTEXTS)


def normalise(labels: Sequence[str]) -> list[str]:
    """Respell the labels of one alignment. Its notation is told from all of them, since `S` is two different phones."""
    tags = [found[1] for label in labels if (found := re.search(r"_([BIES])\s*$", label))]
    tagged = 2 * len(tags) > len(labels) or bool(set(tags) - {"S"})  # SAMPA's t_S is an affricate
    bare = {label: _undecorated(label, tagged) for label in set(labels)}
    spoken = [text for text in bare.values() if text not in (PAUSE, "\0")]
    arpabet = {text: re.sub(r"[012]$|-H$", "", text.upper()) for text in spoken}
    known = [symbol for symbol in arpabet.values() if symbol in ARPABET or symbol in CLOSURES]
    if any(len(symbol) > 1 for symbol in known) and len(known) > 0.75 * len(arpabet):
        spelling = {text: s if s in ARPABET or s in CLOSURES else UNKNOWN for text, s in arpabet.items()}
    else:
        sampa = all(text.isascii() for text in spoken)
        spelling = {text: _ipa(text, sampa) for text in spoken}
    spelling |= {PAUSE: PAUSE, "\0": UNKNOWN}
    return [spelling[bare[label]] for label in labels]


def _undecorated(label: str, tagged: bool) -> str:
    """Drop word-position tags, the neighbours in a triphone or full-context label, and xlabel's further fields."""
    text = label.partition(";")[0].strip()
    if error := re.fullmatch(r"([^,]+),[^,]+,\s*[sad]", text, re.IGNORECASE):  # L2-ARCTIC's: intended, heard, kind
        text = error[1].strip()
    if context := re.match(r"(?:[^-+]+-)?([^-+]+)\+.|[^-+]+-([^-+]+)$", text) if text.lower() != "ax-h" else None:
        text = context[1] or context[2]
    text = re.sub(r"_[BIES]$", "", text) if tagged else text
    if text.lower() in _UNKNOWN:
        return "\0"
    return PAUSE if text.lower() in _PAUSES or re.fullmatch(r"<.+>|\[.+\]|\{.+\}|\+.+\+", text) else text


def _ipa(text: str, sampa: bool) -> str:
    if sampa:
        text = _SAMPA_TOKEN.sub(lambda token: _SAMPA[token[0]], text)
    # Stress, tone and tie marks do not make new phones.
    text = re.sub('[ˈˌ"%_=.\\\\0-9˥-˩\u0300-\u0302\u0304\u030c\u035c\u0361]', "", unicodedata.normalize("NFD", text))
    text = text.replace("c\u0327", "ç").translate(_LIGATURES)
    letters = [letter for letter in text if unicodedata.category(letter) not in ("Mn", "Lm", "Sk")]
    vowels = [letter in _MANNERS["vowel"] for letter in letters]
    # A phone is one letter, a diphthong or triphthong, or a complex consonant. Anything longer is a word or a syllable.
    whole = len(letters) == 1 or all(vowels[:3]) or (vowels[0] and letters[1:] in (["j"], ["w"], ["ɹ"]))
    is_phone = 0 < len(letters) <= 3 and letters[0] in "".join(_MANNERS.values()) and (whole or _is_complex(letters))
    return text[:4] if is_phone and max(text) <= "\uffff" else UNKNOWN


def _is_complex(letters: Sequence[str]) -> bool:
    """An affricate, a stop or nasal made at two places at once, or one of those after a nasal."""
    both = "".join(letters) in ("kp", "ɡb", "ŋm", "mb", "nd", "ŋɡ", "ɲɟ", "ŋɡb", "ndʒ", "ndz")
    return both or _is_affricate(letters)


def _is_affricate(letters: Sequence[str]) -> bool:
    return len(letters) == 2 and letters[0] in _MANNERS["stop"] and letters[1] in _MANNERS["fricative"]


@cache
def attributes(symbol: str) -> NDArray[np.bool_]:
    """Which of `ATTRIBUTES` a normalised symbol has. A diphthong has those of its first vowel."""
    letters = [letter for letter in ARPABET.get(symbol, symbol) if any(letter in group for group in _MANNERS.values())]
    names = {"pause"} if symbol == PAUSE else set()
    if letters:
        affricate = _is_affricate(letters)
        letter = letters[affricate]
        names = {"affricate"} if affricate else {name for name, group in _MANNERS.items() if letter in group}
        names |= {name for name, group in _QUALITIES.items() if letter in group}
        names |= set() if letter in _VOICELESS else {"voiced"}
    return np.array([name in names for name in ATTRIBUTES])


def contexts(symbols: Sequence[str]) -> NDArray[np.bool_]:
    """The `CONTEXTS` of each symbol in a sequence that starts and ends in a pause: (symbol, 51)."""
    table = np.array([attributes(symbol) for symbol in (PAUSE, *symbols, PAUSE)])
    vowel = table[:, [ATTRIBUTES.index("vowel")]]
    return np.hstack([table[:-2], table[2:], vowel[:-2] & vowel[2:]])


def encode(symbol: str) -> int:
    """A symbol as its four UTF-16 code units in one integer, so that a tensor of phones needs no vocabulary."""
    return int.from_bytes(symbol.encode("utf-16-le"), "little", signed=True)


def decode(code: int) -> str:
    return code.to_bytes(8, "little", signed=True).decode("utf-16-le").rstrip("\0")


def phone_set(symbol: str) -> str:
    return "ARPAbet" if symbol in ARPABET else "IPA or SAMPA"


def require_one_set(symbols: Sequence[str]) -> None:
    if len(examples := {phone_set(symbol): symbol for symbol in symbols}) > 1:
        listed = " and ".join(f'{name} ("{symbol}")' for name, symbol in examples.items())
        raise InputError(f"The alignments mix two phone sets, {listed}. `accent-torch check` lists the rows of each.")
