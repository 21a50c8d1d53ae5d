"""A model on recordings as they really come: with a DC offset, long pauses, or a telephone's band."""

import argparse
import json
from collections import defaultdict

import numpy as np
import soxr
import torch

from benchmarks import scorer
from cpc_speech.api import Model, load_corpus, load_finetuned, load_model
from cpc_speech.model.clustering import kmeans, nearest
from cpc_speech.model.recogniser import Recogniser
from cpc_speech.model.settings import SAMPLE_RATE

OFFSET = 0.02
NEAR_SILENCE = 3e-4  # the deviation of white noise, 70 dB below full scale
UNITS = 50
Clips = dict[str, np.ndarray]


def near_silence(seconds: float, random: np.random.Generator) -> np.ndarray:
    return NEAR_SILENCE * random.standard_normal(round(seconds * SAMPLE_RATE), np.float32)


def at_8_khz(audio: np.ndarray) -> np.ndarray:
    """As it is read from a file of 16 bits."""
    narrow = soxr.resample(audio, SAMPLE_RATE, 8000)
    return soxr.resample(np.round(narrow * 32768) / 32768, 8000, SAMPLE_RATE)


def equal_error_rates(model: Model, clips: Clips) -> dict[str, float]:
    with_offset = set(list(clips)[::2])
    conditions = {
        "eer": lambda name, audio: audio,
        "eer_offset": lambda name, audio: audio + OFFSET if name in with_offset else audio,
        "eer_8_khz": lambda name, audio: at_8_khz(audio),
    }
    return {
        condition: scorer.equal_error_rate({name: model.embed(change(name, x)) for name, x in clips.items()})
        for condition, change in conditions.items()
    }


def units_kept(model: Model, clips: Clips) -> dict[str, float]:
    """Of the first four seconds of every fourth clip."""
    random = np.random.default_rng(0)
    starts = [audio[: 4 * SAMPLE_RATE] for audio in list(clips.values())[::4]]
    plain = [torch.from_numpy(model.features(audio)) for audio in starts]
    centroids = kmeans(torch.cat(plain), UNITS, rounds=20)
    conditions = {
        "units_kept_offset": lambda audio: audio + OFFSET,
        "units_kept_near_silence": lambda audio: np.concatenate([audio, near_silence(6, random)]),
    }
    shares = {}
    for condition, change in conditions.items():
        changed = [model.features(change(x))[: len(frames)] for x, frames in zip(starts, plain, strict=True)]
        units = nearest(torch.from_numpy(np.concatenate(changed)), centroids)
        shares[condition] = (units == nearest(torch.cat(plain), centroids)).float().mean().item()
    return shares


def character_errors(model: Recogniser, clips: Clips, texts: dict[str, str]) -> dict[str, float]:
    """Of each chapter's clips, transcribed one by one, and joined with pauses of four seconds."""
    random = np.random.default_rng(0)
    chapters = defaultdict(list)
    for name in clips:
        chapters[scorer.speaker_of(name), scorer.chapter_of(name)].append(name)
    references, alone, joined = [], [], []
    for names in chapters.values():
        references.append(" ".join(texts[name] for name in names))
        alone.append(" ".join(model.predict(clips[name]) for name in names))
        with_pauses = [part for name in names for part in (clips[name], near_silence(4, random))]
        joined.append(model.predict(np.concatenate(with_pauses)))
    rates = {}
    for condition, predictions in {"characters_alone": alone, "characters_joined": joined}.items():
        edits, length = model.vocabulary.errors(predictions, references)["error"]
        rates[condition] = edits / length
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", help="with LibriSpeech's ids and transcripts")
    parser.add_argument("--checkpoint", help="a model to score, such as pretrained")
    parser.add_argument("--finetuned", help="a run of finetune on English characters")
    options = parser.parse_args()
    table = load_corpus(options.corpus).table
    clips = {name: table.read(row) for row, name in enumerate(table.id)}
    scores = {}
    if options.checkpoint:
        model = load_model(options.checkpoint)
        scores |= equal_error_rates(model, clips) | units_kept(model, clips)
    if options.finetuned:
        texts = dict(zip(table.id, table.labels("text"), strict=True))
        scores |= character_errors(load_finetuned(options.finetuned), clips, texts)
    print(json.dumps({name: round(100 * value, 2) for name, value in scores.items()}))


if __name__ == "__main__":
    main()
