"""The times of words. Some heads of cross-attention follow the speech, and a path through their weights aligns it."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from djl_python.engine.kernels.memory import Floats, Integers
from djl_python.engine.runners.encoder_decoder import EncoderDecoderRunner
from protocol.tokenizer.tokenizer import Tokenizer

_MEDIAN_WIDTH = 7


class Aligner:
    def __init__(self, runner: EncoderDecoderRunner, heads: list[tuple[int, int]]) -> None:
        """`heads` are pairs of a layer and one of its heads."""
        self._heads = [(layer, *runner.read_cross_keys(layer, head)) for layer, head in heads]

    def align(self, states: Floats, queries: Floats) -> Integers:
        """For each token, the row of `states` at which it begins. `queries` are `[tokens, layers, width]`."""
        followed = np.zeros((len(queries), len(states)))
        for layer, columns, key_weights in self._heads:
            scores = queries[:, layer, columns] @ (key_weights @ states.T)
            weights = np.exp(scores - scores.max(1, keepdims=True))
            weights /= weights.sum(1, keepdims=True)
            standard = (weights - weights.mean(0)) / (weights.std(0) + 1e-20)
            padded = np.pad(standard, ((0, 0), (_MEDIAN_WIDTH // 2,) * 2), "reflect")
            followed += np.sort(sliding_window_view(padded, _MEDIAN_WIDTH, 1))[..., _MEDIAN_WIDTH // 2]
        return warp(-followed.astype(np.float32))


def warp(costs: Floats) -> Integers:
    """Dynamic time warping. The column at which the cheapest path from corner to corner enters each row."""
    totals = np.full((len(costs) + 1, costs.shape[1] + 1), np.inf)
    totals[0, 0] = 0
    for above, own, row in zip(totals, totals[1:], costs, strict=False):
        # A path enters a row from above or diagonally, and then pays for each column that it passes.
        passed = np.cumsum(row)
        own[1:] = passed + np.minimum.accumulate(np.minimum(above[:-1], above[1:]) - (passed - row))
    starts, (row_index, column) = np.zeros(len(costs), np.int64), costs.shape
    while row_index:
        starts[row_index - 1] = column - 1
        moves = (row_index - 1, column - 1), (row_index - 1, column), (row_index, column - 1)
        row_index, column = min(moves, key=lambda place: totals[place])
    return starts


def group_words(tokenizer: Tokenizer, tokens: dict[int, int], has_spaces: bool) -> list[tuple[str, int, int]]:
    """`tokens` are those of text, by their places. For each word: its text, its first place and its last."""
    words: list[tuple[str, int, int]] = []
    held: list[int] = []
    for place in tokens:
        held.append(place)
        if (text := tokenizer.decode([tokens[each] for each in held])).endswith("\N{REPLACEMENT CHARACTER}"):
            continue
        if words and not text.startswith(" ") and (has_spaces or not text.isalnum()):
            words[-1] = words[-1][0] + text, words[-1][1], place
        else:
            words.append((text, held[0], place))
        held = []
    return words
