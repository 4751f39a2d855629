"""For recipes that read random tokens, on any release of torchtitan."""

from dataclasses import dataclass

from torchtitan.components.tokenizer import BaseTokenizer


class NoTokenizer(BaseTokenizer):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    def __init__(self, config, **_):
        super().__init__()

    encode = decode = get_vocab_size = None
