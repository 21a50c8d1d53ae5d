"""Train and probe from Python, with no Sacred run. Takes the words that follow `with`.

python -m examples.train_and_probe corpus=corpora/LibriSpeech/dev-clean max_minutes=5
"""

import sys

from cpc_speech.api import NetworkSource, Probes, Tracker, baselines, load_config, load_corpus, train


class PrintLoss(Tracker):
    def metrics(self, step: int, values: dict[str, float]) -> None:
        if "loss.valid" in values:
            print(f"step {step}: held-out loss {values['loss.valid']:.3f}")


def main() -> None:
    config = load_config(*sys.argv[1:])
    trained = train(config, folder="my-run", tracker=PrintLoss())

    source = NetworkSource(trained.model, trained.model.speaker_layer)
    probes = Probes(load_corpus(config.corpus, config.audio_root, config.data), settings=config.probe)
    report = probes.score(source, beside=baselines(source))
    for name, row in report.probes.items():
        print(f"{name}: {row['model']['value']:.1%}, untrained {row['untrained']['value']:.1%}")


if __name__ == "__main__":
    main()
