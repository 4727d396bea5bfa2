"""Made-up words and values with the skewed frequencies of real ones."""

import itertools
import random

SYLLABLES = (
    "a an ar be ca con de di el en er es fi for ga he in ing is ka la le li ma ment mi mo na ne "
    "o on or pa per po ra re ri ro sa se si st ta te ter th ti tion to u un ur va ver wa"
)
VOCABULARY_SIZE = 4000


class Prose(random.Random):
    """A random generator that also has a vocabulary, whose words follow Zipf's law."""

    def __init__(self, seed: str) -> None:
        super().__init__(seed)
        syllables = SYLLABLES.split()
        lengths = sorted(self.choice((1, 2, 2, 3, 3, 4)) for _ in range(VOCABULARY_SIZE))
        self._vocabulary = ["".join(self.choices(syllables, k=length)) for length in lengths]
        self.shuffle(self._vocabulary)
        ranks = range(3, VOCABULARY_SIZE + 3)
        self._weights = list(itertools.accumulate(1 / rank for rank in ranks))

    def word(self) -> str:
        """One word."""
        return self.words(1, 1)

    def words(self, least: int, most: int, separator: str = " ") -> str:
        """Between `least` and `most` words."""
        count = self.randint(least, most)
        return separator.join(self.choices(self._vocabulary, cum_weights=self._weights, k=count))

    def sentence(self) -> str:
        """A capitalised sentence, sometimes of two clauses."""
        clauses = [self.words(3, 9) for _ in range(self.choice((1, 1, 2)))]
        return ", ".join(clauses).capitalize() + self.choice("......?!")

    def name(self) -> str:
        """A person's name; some are not ASCII."""
        return (self.words(2, 2) + self.choice(("", "", "", "", "", "é", "ová"))).title()

    def email(self) -> str:
        """An e-mail address."""
        return f"{self.words(1, 2, '.')}@{self.word()}.example"

    def url(self) -> str:
        """A web address."""
        return f"https://{self.word()}.example/{self.words(1, 3, '/')}"

    def address(self) -> str:
        """A private IPv4 address."""
        return f"10.{self.randrange(4)}.{self.randrange(256)}.{self.randrange(256)}"

    def date(self) -> str:
        """An ISO 8601 date."""
        return f"{self.randint(2021, 2025)}-{self.randint(1, 12):02}-{self.randint(1, 28):02}"

    def clock(self) -> str:
        """A time of day."""
        return f"{self.randrange(24):02}:{self.randrange(60):02}:{self.randrange(60):02}"

    def popular(self, count: int) -> int:
        """A number from 1 to `count`, most often a low one."""
        return 1 + int(count * self.random() * self.random())
