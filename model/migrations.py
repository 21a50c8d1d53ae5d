"""Everything that exists only for older formats, and for older names of settings.

Formats 1 and 2 held one network with a CPC, a student and a voice inside it, and one objective whose
`phase` said which was being trained. The command line reads this module before it answers `--help`,
so slow imports stand in the functions that need them.
"""

import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from cpc_speech.model.errors import InputError
from cpc_speech.model.networks.settings import CPCSettings, StudentSettings, VoiceSettings

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor, nn

    from cpc_speech.model.audio import Flaw

Flat = dict[str, Any]
Tensors = dict[str, "Tensor"]


# Settings

RENAMED_SETTINGS = {
    "model.voice_dim": "model.slow_dim",
    "model.voice_span": "model.slow_span",
    "model.voice_gain": "model.slow_gain",
    "model.student_layers": "student.layers",
    "model.student_width": "student.width",
    "model.student_attention": "student.attention",
    "model.student_cepstra": "student.cepstra",
    "model.posterior_temperature": "student.posterior_temperature",
    "model.hidden_gain": "student.hidden_gain",
    "model.detail_gain": "student.detail_gain",
    "model.detail_cepstra": "student.detail_cepstra",
    "model.clusters": "clusters.count",
    "model.voice_components": "voice.components",
    "model.embedding_dim": "voice.supervector_dim",
    "loss.warp": "student.vtlp",
    "loss.colour": "student.equalisation",
    "loss.rounds": "clusters.rounds",
    "loss.softness": "clusters.temperature",
    "loss.mask": "clusters.mask",
    "loss.unmasked_weight": "clusters.unmasked_weight",
    "loss.cpc_share": "shares.cpc",
}
RENAMED_METRICS = {
    "loss.train_voice": "loss.train_slow",
    "loss.valid_voice": "loss.valid_slow",
    "optim.phase": "optim.stage",
}


def rename_settings(settings: Flat) -> Flat:
    """Today's names for those that a user gave, whose values may still be text."""
    renamed = {RENAMED_SETTINGS.get(key, key): value for key, value in settings.items()}
    if "model.student_layers" in settings:  # which also switched the later stages on
        if str(settings["model.student_layers"]) == "0":
            del renamed["student.layers"]
            renamed.setdefault("stages", ["cpc"])
        else:
            renamed.setdefault("stages", ["cpc", "student", "voice"])
    if "loss.cpc_share" in settings:  # the student had the rest
        try:
            renamed.setdefault("shares.student", round(1 - float(settings["loss.cpc_share"]), 9))
        except (TypeError, ValueError):
            raise InputError(f"loss.cpc_share={settings['loss.cpc_share']!r} should be a number") from None
    if str(renamed.get("validation.best")) in RENAMED_METRICS:
        renamed["validation.best"] = RENAMED_METRICS[renamed["validation.best"]]
    return renamed


def upgrade_config(stored: Flat) -> Flat:
    """A run's whole config, of any format."""
    if "stages" in stored or "model.stride" not in stored:
        return rename_settings(stored)
    format_1 = {"data.demo_version": 0, "model.student_layers": 0}
    upgraded = rename_settings(format_1 | stored) | {"student.stride": stored["model.stride"]}
    if stored.get("label"):
        upgraded["finetune.head_share"] = 0
    if stored.get("label") not in (None, "text") and stored.get("finetune.targets") in (None, "null"):
        upgraded["finetune.targets"] = "classes"  # every other column was taken for classes
    return upgraded


def objective_of_old_run(config: Flat, status: str) -> str:
    """The kind of stage that its results are of, which formats 1 and 2 did not record."""
    if config.get("label"):
        return "finetune"
    if config.get("objective") or "student" not in config.get("stages", ()):
        return "cpc"
    return "student" if status == "COMPLETED" else "unknown"


# Model files

RENAMED_WEIGHTS = (  # the first that matches applies
    (r"model\.student\.blocks\.", "parts.student.body."),
    (r"model\.student\.", "parts.student."),
    (r"model\.voice\.", "parts.voice.supervector."),
    (r"model\.(encoders|contexts)\.voice\.", r"parts.cpc.\1.slow."),
    (r"model\.", "parts.cpc."),
    (r"losses\.voice\.", "objective.losses.slow."),
    ("", "objective."),
)
RENAMED_HEAD_WEIGHTS = ((r"(project|blocks)\.", r"head.\1."), (r"head\.", "head.output."))
DROPPED_WEIGHTS = re.compile(r"\.mel\.(spectrogram|mel_scale)\.|\.is_trained$|^teacher\.")


def is_untrained(metadata: dict[str, str]) -> bool:
    """Format 1 could keep the model of step 0 as a run's best."""
    return metadata.get("step") == "0"


def _new_name(name: str, has_head: bool) -> str:
    rules = RENAMED_HEAD_WEIGHTS + RENAMED_WEIGHTS if has_head else RENAMED_WEIGHTS
    pattern, replacement = next(rule for rule in rules if re.match(rule[0], name))
    return re.sub(f"^{pattern}", replacement, name)


def _renamed(tensors: Tensors, has_head: bool) -> Tensors:
    kept = {name: x for name, x in tensors.items() if not DROPPED_WEIGHTS.search(name)}
    return {name if name == "seen" else _new_name(name, has_head): x for name, x in kept.items()}


def _section(settings: Flat, name: str) -> Flat:
    return {key.partition(".")[2]: value for key, value in settings.items() if key.startswith(f"{name}.")}


def _recipe(metadata: dict[str, str]) -> Flat:
    stored = {"model.stride": 1}
    for section in ("model", "loss"):
        stored |= {f"{section}.{key}": value for key, value in json.loads(metadata[section]).items()}
    recipe = upgrade_config(stored)
    del recipe["data.demo_version"]
    return recipe


def _all_parts(metadata: dict[str, str]) -> dict[str, Any]:
    """Trained or not."""
    recipe = _recipe(metadata)

    def part(name: str, settings: Any, **structure: Any) -> dict[str, Any]:
        return {"class": name, "settings": settings.model_dump(), "structure": structure}

    parts = {"cpc": part(metadata.get("network", "CPC"), CPCSettings(**_section(recipe, "model")))}
    if "student" in recipe["stages"]:
        student = StudentSettings(**_section(recipe, "student"))
        voice = VoiceSettings(**_section(recipe, "voice"), embedding_dim=0, normalise_over="audible")
        parts["student"] = part("Student", student, kind="clusters", outputs=recipe["clusters.count"])
        parts["voice"] = part("Voice", voice)
    return parts


def describe_model_file(metadata: dict[str, str], tensors: Tensors) -> dict[str, Any]:
    """Today's description, with only the parts that were trained."""
    parts = _all_parts(metadata)
    head = None
    if "vocabulary" in metadata:
        head = {
            "settings": json.loads(metadata["finetune"]),
            "vocabulary": json.loads(metadata["vocabulary"]),
        }
    if "voice" in parts and not tensors["model.voice.is_trained"]:
        del parts["voice"]
    if "student" in parts and not tensors["model.student.is_trained"]:
        if not head:
            del parts["student"]
        else:  # fine-tuning trained its body, but never its cluster head
            parts["student"]["structure"] = {}
            if head["settings"]["model_rate"] == 1:  # as it was set when training from scratch
                del parts["cpc"]
    return {"parts": parts, "head": head, "recipe": _recipe(metadata), "step": int(metadata["step"])}


def upgrade_model_file(
    metadata: dict[str, str],
    tensors: Tensors,
    read_network: Callable[[str, dict[str, Any], Tensors], "nn.Module"],
) -> tuple[dict[str, Any], Tensors]:
    """Today's description and weights."""
    description = describe_model_file(metadata, tensors)
    renamed = _renamed(tensors, has_head=bool(description["head"]))
    networks = {part: read_network(part, each, renamed) for part, each in _all_parts(metadata).items()}
    description["digest"] = _digest(metadata["model"], tensors, networks)
    if "student" in description["parts"] and not description["parts"]["student"]["structure"]:
        renamed = {name: x for name, x in renamed.items() if not name.startswith("parts.student.head.")}
    return description, renamed


def _digest(settings: str, tensors: Tensors, networks: dict[str, "nn.Module"]) -> str:
    """As it was, so that the model's folders of features and its codebooks stay its own.

    It went through the weights in the network's order, which the file does not keep.
    """
    old_names = {_new_name(name, has_head=False): name for name in tensors}
    order = [
        old_names[f"parts.{part}.{name}"] for part, each in networks.items() for name in each.state_dict()
    ]
    if "model.frontend.mel.mel_scale.fb" in tensors:
        at = order.index("model.frontend.deviation") + 1
        order[at:at] = ["model.frontend.mel.spectrogram.window", "model.frontend.mel.mel_scale.fb"]
    if "student" in networks:
        order.insert(order.index("model.student.input.weight"), "model.student.is_trained")
        order.append("model.voice.is_trained")
    sha256 = hashlib.sha256(settings.encode())
    for name in order:
        sha256.update(tensors[name].numpy().tobytes())
    return sha256.hexdigest()


# Checkpoints


def upgrade_checkpoint(stored: dict[str, Any], version: int) -> None:
    """Bring a checkpoint to the present format, in place. `upgrade_stepper` does the rest."""
    if version == 1:
        _upgrade_format_1(stored)
    if version <= 2:
        _upgrade_format_2(stored)


def _upgrade_format_1(stored: dict[str, Any]) -> None:
    """It had other names, InfoNCE's sums side by side, and perhaps the untrained model as its best."""
    from cpc_speech.model.objectives.infonce import name_sums

    stored["metrics"] = stored.pop("figures")
    if stored["totals"] is None:
        stored["totals"] = {}
    else:
        parts = stored["totals"].split(stored["config"]["loss"]["steps"], 1)
        stored["totals"] = name_sums(dict(zip(("main", "slow"), parts, strict=False)))
    if best := stored["best"]:
        best["metrics"] = best.pop("figures")
        stored["best"] = best if best["step"] else None


def _upgrade_format_2(stored: dict[str, Any]) -> None:
    config = stored["config"]
    progress = stored["progress"]
    phase = progress.pop("phase", 0)
    began = progress.pop("phase_began", 0)
    share = began / max(1, progress["step"])  # only its step was stored
    progress["stage"] = _stage_name(config, phase)
    progress["began"] = {
        "step": began,
        "batches": round(share * progress["batches"]),
        "seconds": share * progress["seconds"],
    }
    if best := stored["best"]:
        best_phase = best.pop("phase", 0)
        best["stage_began"] = began if best_phase == phase else -1
        best["objective"] = _stage_name(config, best_phase).split()[0]
    if "loss.voice" in stored["totals"]:
        stored["totals"]["loss.slow"] = stored["totals"].pop("loss.voice")
    stored["curves"] = {RENAMED_METRICS.get(name, name): curve for name, curve in stored["curves"].items()}
    stored["model"] = _parts_so_far(stored, phase) if phase or config.get("label") else None
    stored["stepper"]["config"] = config
    stored["legacy_corpus"] = True


def _stage_name(config: dict[str, Any], phase: int) -> str:
    if config.get("label"):
        return "finetune"
    return f"student {phase}" if phase else "cpc"


def _model_rate(config: dict[str, Any]) -> float:
    is_pretrained = config.get("label") and (config.get("checkpoint") or config.get("init_from"))
    return config["finetune"]["model_rate"] if is_pretrained else 1


def _parts_so_far(stored: dict[str, Any], phase: int) -> "Tensor":
    """The bytes of a model file, in format 2, of the model that the present phase began with."""
    import safetensors.torch
    import torch

    config = stored["config"]
    weights = stored["stepper"]["weights"]
    tensors = {name: x for name, x in weights.items() if name.startswith("model.")}
    metadata = {
        "format_version": "2",
        "network": (config.get("network") or "CPC").rpartition(":")[2],
        "model": json.dumps(config["model"]),
        "loss": json.dumps(config["loss"]),
        "step": str(stored["progress"]["began"]["step"]),
    }
    if phase:  # the student of that time had become the teacher
        tensors |= {f"model.student.{name}": x for name, x in _section(weights, "teacher").items()}
    else:  # a head without symbols, which only says how the model was being fine-tuned
        metadata["finetune"] = json.dumps(config["finetune"] | {"model_rate": _model_rate(config)})
        symbols = len(weights["head.bias"])
        vocabulary = {"label": config["label"], "kind": "classes", "symbols": list(map(str, range(symbols)))}
        metadata["vocabulary"] = json.dumps(vocabulary)
        tensors = dict(weights)
    tensors = {name: x.clone().contiguous() for name, x in tensors.items()} | {"seen": stored["seen"]}
    return torch.frombuffer(bytearray(safetensors.torch.save(tensors, metadata)), dtype=torch.uint8)


OLD_BUFFERS = re.compile(
    r"^model\.(frontend|cepstra\.\w+)\.(mean|deviation)$|^model\.voice\.|\.mel\.|is_trained$|^centroids$"
    r"|\.(running_mean|running_var|num_batches_tracked)$"
)


def upgrade_stepper(stored: dict[str, Any], objective: "nn.Module", part: str) -> dict[str, Any]:
    """A checkpoint's weights and optimiser, for the objective of the stage that it was in."""
    config = stored.get("config")
    if not config:  # it is of the present format
        return stored
    wanted = objective.state_dict()

    def in_objective(name: str) -> str:
        new = _new_name(name, has_head=bool(config.get("label")))
        return new.replace(f"parts.{part}.", "model.", 1).removeprefix("objective.")

    def upgraded(tensors: Tensors) -> Tensors:
        found = {in_objective(name): x for name, x in tensors.items()}
        if "centroids" in wanted:  # it had room for the wider of the two teachers
            found["centroids"] = found["centroids"][:, : wanted["centroids"].shape[1]]
        return {name: found[name] for name in wanted}

    buffers = dict(objective.named_buffers())
    parameters = {
        name: x
        for name, x in stored["weights"].items()
        if not OLD_BUFFERS.search(name) and in_objective(name) not in buffers
    }
    adam_names, muon_groups = _optimiser_order(parameters, config)
    adam = {in_objective(adam_names[index]): state for index, state in stored["optimiser"].items()}
    momenta = {
        in_objective(name): momentum
        for names, stacked in zip(muon_groups, stored.get("momenta", []), strict=True)
        for name, momentum in zip(names, stacked, strict=True)
    }
    return {
        "weights": upgraded(stored["weights"]),
        "averaged": stored["averaged"] and upgraded(stored["averaged"]),
        "optimiser": {"adam": adam, "momenta": momenta},
        "scaler": stored["scaler"],
    }


def _optimiser_order(parameters: Tensors, config: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    """The optimiser's state was stored by position. Returns the names of AdamW's, and of Muon's by group."""
    adam = defaultdict(list)
    muon = defaultdict(list)
    for name, weight in parameters.items():
        in_network = name.startswith("model.")
        rate = _model_rate(config) if in_network else 1
        is_matrix = weight.ndim > 1 and "weight" in name
        is_hidden = is_matrix and "head." not in name and (weight.ndim == 2 or in_network)
        if is_hidden and config["optim"].get("muon"):
            muon[tuple(name.split(".")[:2]), weight.shape, rate].append(name)
        else:
            adam[not is_matrix, rate].append(name)
    return [name for group in sorted(adam) for name in adam[group]], list(muon.values())


# Corpora


def legacy_digests(files: Iterable[str]) -> "np.ndarray":
    """What formats 1 and 2 knew each file by. Their fingerprints and `seen` keys are made from these."""
    import numpy as np

    paths = list(files)
    digests = {path: _legacy_digest(path) for path in dict.fromkeys(paths)}
    return np.array([digests[path] for path in paths], np.int64)


def _legacy_digest(file: str) -> int:
    """A hash of the file's stem, its size and 256 bytes from its middle."""
    name = file.rpartition("/")[2]
    stem = name.rpartition(".")[0] or name
    try:
        with open(file, "rb", buffering=0) as content:
            size = content.seek(0, os.SEEK_END)
            content.seek(size // 2)
            middle = content.read(256)
    except OSError:
        return 0  # the file is reported when its audio is read
    digest = hashlib.blake2b(f"{stem} {size} {middle.hex()}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def legacy_is_usable(file: str, flaw: "Flaw") -> bool:
    """Whether runs of formats 1 and 2 trained on a file with this flaw.

    They skipped an uncompressed file that lacks its very end, and noticed no other flaw.
    """
    from cpc_speech.model.audio import Flaw, read_header

    is_compressed = read_header(file) is None
    return flaw != Flaw.END_MISSING or is_compressed
