"""ABX and the phone probe during training, on a fixed sample of the held-out audio."""

import csv
import io
from pathlib import Path

import numpy as np

from cpc_speech.data.corpus import BadFiles, Corpus
from cpc_speech.data.phones import Alignments, read_alignments
from cpc_speech.data.table import Table, number_texts, rank_within
from cpc_speech.model.errors import InputError
from cpc_speech.model.features.extractor import Extractor
from cpc_speech.model.settings import FRAME, SAMPLE_RATE
from cpc_speech.validation.abx.score import Abx
from cpc_speech.validation.probes.features import compute_features
from cpc_speech.validation.probes.tasks import plan_phone_task
from cpc_speech.validation.sources.base import sampled_frames
from cpc_speech.validation.sources.network import NetworkSource

SPEAKERS = 5  # that share the sample, if they have enough audio
PROBE_FRAMES = 12_000
COST = 8  # of scoring audio, in float32 and with time warping, over that of a forward pass in training


class PhoneTest:
    """`wholes` has the utterances that `phones` labels, of which `held_out` may hold only the ends."""

    def __init__(
        self, held_out: Table, wholes: Table, phones: Path, minutes: float, bad_files: BadFiles, cache: Path
    ) -> None:
        alignments = read_alignments(phones, wholes)
        labelled = held_out[[name in alignments.segments for name in held_out.id]]
        if not len(labelled):
            raise InputError(
                f"{phones} labels none of the held-out utterances: set valid_corpus to some that it does"
            )
        self.table = _sample(labelled, round(60 * minutes * SAMPLE_RATE))
        self.bad_files = bad_files
        alignments = _from_own_starts(alignments, self.table, wholes)
        try:
            self.abx = Abx(Corpus(self.table, bad_files), alignments, cache=cache)
        except InputError as error:
            raise InputError(
                f"in the held-out sample, {error}. Raise validation.phone_minutes, or set valid_corpus"
            ) from None
        self.wanted = sampled_frames(self.table, PROBE_FRAMES)
        self.probe = plan_phone_task(self.table, self.wanted, alignments)
        self.samples = COST * int(self.table.length.sum())

    def listing(self) -> bytes:
        """The sample, as a manifest."""
        table = self.table
        text = io.StringIO()
        writer = csv.writer(text, delimiter="\t", lineterminator="\n")
        writer.writerow(["id", "path", "start", "end", "speaker"])
        columns = table.id, table.file, table.start / SAMPLE_RATE, table.end / SAMPLE_RATE, table.speaker
        writer.writerows(zip(*(column.tolist() for column in columns), strict=True))
        return text.getvalue().encode()

    def __call__(self, network: Extractor) -> dict[str, float]:
        source = NetworkSource(network)
        metrics = {f"abx.{condition}": error for condition, error in self.abx.errors(source).items()}
        if self.probe:
            score, _, _ = self.probe.score(compute_features(source, self.table, self.wanted, self.bad_files))
            metrics |= {"phone.accuracy": score.value, "phone.chance": self.probe.chance}
        return metrics


def _sample(table: Table, samples: int) -> Table:
    """Of the speakers with most audio, since ABX needs a speaker's phones in several examples each."""
    speaker = number_texts(table.speaker)
    place = np.argsort(-np.bincount(speaker, table.length), kind="stable").argsort()[speaker]
    turn = rank_within(speaker)
    order = np.lexsort((place, turn, place // SPEAKERS))
    return table[np.sort(order[: np.searchsorted(table.length[order].cumsum(), samples) + 1])]


def _from_own_starts(alignments: Alignments, table: Table, wholes: Table) -> Alignments:
    """Times within each row, which may begin partway into its utterance."""
    whole_start = dict(zip(wholes.id, wholes.start, strict=True))
    segments = {}
    for name, start in zip(table.id, table.start, strict=True):
        skipped = round((start - whole_start[name]) / FRAME)
        rows = alignments.segments[name]
        segments[name] = rows[rows[:, 0] >= skipped] - np.array([skipped, skipped, 0])
    return Alignments(alignments.names, segments)
