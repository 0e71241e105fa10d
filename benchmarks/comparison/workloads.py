"""What is measured. The peers' environment imports this too."""

import random
from typing import NamedTuple

# Each is one token, after a space, for SmolLM2.
_WORDS = """apple river stone window garden market letter engine bridge forest winter summer paper table chair horse
island mountain doctor teacher street village ocean music picture animal flower kitchen silver cloud storm field
road ship train castle king queen bread milk coffee sugar salt fire light night dream voice color number circle
metal glass wheel farm tree grass bird fish moon star planet desert valley lake snow rain wind""".split()  # noqa: SIM905


class Workload(NamedTuple):
    clients: int
    requests: int
    own_words: int
    new_tokens: int
    shared_words: int = 0

    def prompts(self):
        """New on every call, so a cache helps only with the shared start."""
        start = random.choices(_WORDS, k=self.shared_words)
        return [" ".join(["", *start, *random.choices(_WORDS, k=self.own_words)]) for _ in range(self.requests)]

    @property
    def tokens(self):
        return self.requests * self.new_tokens


WARM_UP = Workload(1, 1, 8, 4)
WORKLOADS = {
    "solo": Workload(1, 3, 32, 128),
    "team": Workload(8, 16, 64, 64),
    "crowd": Workload(32, 64, 64, 64),
    "long": Workload(4, 4, 1024, 32),
    "prefix": Workload(8, 16, 16, 32, shared_words=768),
    "deep": Workload(1, 1, 6000, 256),
}

# A small model may answer random words with a loop, which prompt lookup would run through at several times the speed.
NO_GUESSES = {"option.max_speculative_tokens": 0}
