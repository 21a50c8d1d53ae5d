"""The sections of settings that belong to one command each."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from cpc_speech.configs.data import Location, Text
from cpc_speech.configs.values import Texts
from cpc_speech.model.settings import Settings


class ProbeSettings(Settings):
    train_split: Location | None = None
    """a file of the utterance ids to fit on, one per line; None is all that test_split does not list"""
    test_split: Location | None = None
    """a file of the utterance ids to score; None holds out a fifth"""
    trials: Location | None = None
    """verification trials, one per line: 1 or 0 (or target/nontarget) and two ids or paths"""
    max_frames: int = Field(90_000, ge=100)
    """the most frames that a probe holds; a larger corpus is sampled"""
    baselines: bool = True
    """also score log-mel, MFCC, standardised MFCC and the same network untrained"""
    shuffle_labels: bool = False
    """shuffle the labels, as a control: every score should fall to chance"""
    decoder_steps: NonNegativeInt = 0
    """steps to train a decoder from features to log-mel; 0 leaves it out"""


class AbxSettings(Settings):
    items: Location | None = None
    """a ZeroSpeech .item file; None makes triphone items from phones"""
    max_group: int | None = Field(10, ge=2)
    """the most items per phone, context and speaker; None keeps all"""
    max_x_speakers: PositiveInt | None = 5
    """the most other speakers that give X in an across-speaker cell; None keeps all"""
    baselines: bool = False
    """also score log-mel, MFCC, standardised MFCC and the same network untrained"""


class UnitsSettings(Settings):
    clusters: int = Field(50, ge=2, le=65536)
    """the number of k-means clusters, and so of units"""
    standardise: bool = False
    """standardise each utterance's features first"""
    max_frames: PositiveInt = 100_000
    """the most frames that k-means is fitted on"""
    codebook: Location | None = None
    """apply these centroids, an earlier centroids.npy, in place of fitting new ones"""
    merge: bool = False
    """merge repeated units, and write their durations in frames after a second tab"""


class DownloadSettings(Settings):
    subset: Text | None = None
    """the LibriSpeech subset, such as dev-clean or train-clean-100"""
    url: Text = "https://www.openslr.org/resources/12"
    """the address of the folder that serves the archives"""
    sha256: Text | None = None
    """the archive's checksum; None is that of the published one"""


class RunsSettings(Settings):
    sort: Text = "id"
    """the column to sort by; a leading - reverses it"""
    filter: Texts = None
    """conditions that a run must meet, as in [status=COMPLETED, model.width=256]"""
    group: bool = False
    """show training runs that differ only in their seed as one row, with n, mean and standard deviation"""
    columns: Texts = None
    """the columns to show, as in [name, n, abx.across]; None is all"""
    format: Literal["table", "json", "csv", "markdown", "latex"] = "table"
    """how to print the runs"""
    plot: Text | None = None
    """a metric, such as abx.across, to draw against the steps in the file that out names"""
