"""A sweep with Sacred: one tracked run per learning rate, then a probe of the best.

python -m examples.sweep corpus=corpora/LibriSpeech/dev-clean max_minutes=2
"""

import sys

from cpc_speech.experiment import ex


def main() -> None:
    shared = dict(word.split("=", 1) for word in sys.argv[1:])
    runs = [ex.run(config_updates=shared | {"learning_rate": rate}) for rate in (1e-3, 4e-3)]
    for run in runs:
        print(f"run {run._id}: learning rate {run.config['learning_rate']}, result {run.result:.3f}")

    best = min(runs, key=lambda run: run.result)
    updates = {"checkpoint": best._id, "corpus": shared.get("corpus"), "layer": "voice"}
    probe = ex.run("probe", config_updates=updates | {"probe.baselines": False})
    print(f"speaker accuracy: {probe.result:.3f}")


if __name__ == "__main__":
    main()
