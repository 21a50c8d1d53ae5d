"""Every command on a stand-in for a GPU, which computes on the CPU but keeps a GPU's rules.

It fails when tensors of two devices meet, when NumPy is handed one of its tensors, when a step
reads a value back, and when what a CUDA graph would capture copies from the host.
It cannot show what CUDA's own kernels, graphs or NCCL do.
"""

from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cpc_speech.api import InputError, load_model
from cpc_speech.data.batches import loader
from cpc_speech.training.process import hardware
from cpc_speech.training.step.stepper import Stepper
from cpc_speech.validation import threads
from tests.helpers import QUICK, SMALL_STUDENT, STUDENT, VARIANTS, read, write_corpus

# The CPU ignores its index, so the stand-in needs no kernels. Tensors are told apart by their storage.
DEVICE = torch.device("cpu", 1)
aten = torch.ops.aten
WAITS = {
    aten._local_scalar_dense,
    aten.nonzero,
    aten.masked_select,
    aten._unique2,
    aten.unique_consecutive,
    aten.bincount,
}
CROSSES = {aten.copy_, aten._foreach_copy_, aten._ctc_loss, aten._ctc_loss_backward, aten.set_}
INDEXES = {aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_}


def tensors(*things):
    return [x for x in tree_leaves(things) if isinstance(x, torch.Tensor) and not x.is_meta]


def is_there(x):
    with torch._C.DisableTorchFunction():
        return getattr(x.untyped_storage(), "is_on_stand_in", False)


def place(x, there):
    with torch._C.DisableTorchFunction():
        x.untyped_storage().is_on_stand_in = there
    return x


class Kernels(TorchDispatchMode):
    """Sees every operation, those of the backward pass too."""

    in_step, in_graph, is_composite, count = False, False, False, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kind, inputs = function.overloadpacket, tensors(args, kwargs)
        there = [x for x in inputs if is_there(x)]
        if there:
            self.count += 1
            here = [
                x
                for x in (tensors(args[0], args[2:]) if kind in INDEXES else inputs)
                if x.ndim and not is_there(x)
            ]
            in_backward = torch._C._current_autograd_node() is not None  # its new tensors lose the index
            assert not here or kind in CROSSES or in_backward or self.is_composite, (
                f"{function} mixes devices"
            )
            by_mask = kind is aten.index and any(x.dtype == torch.bool for x in tensors(args[1]))
            assert not (self.in_step and (kind in WAITS or by_mask)), f"{function} waits for the device"
        result = function(*args, **kwargs or {})
        if there and kind not in CROSSES - {aten._ctc_loss, aten._ctc_loss_backward}:
            for x in tensors(result):
                place(x, True)
        return result


class Calls(TorchFunctionMode):
    """Sees moves between devices, which the CPU would skip."""

    def __init__(self, kernels):
        super().__init__()
        self.kernels = kernels

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        is_mine = (
            bool(args) and isinstance(args[0], torch.Tensor) and not args[0].is_meta and is_there(args[0])
        )
        if function == torch.Tensor.device.__get__:
            return DEVICE if is_mine else function(*args)
        if function == torch.Tensor.is_cpu.__get__:
            return not is_mine
        if is_mine and name in ("cpu", "numpy", "tolist", "__array__"):
            assert not self.kernels.in_step, f"{name} waits for the device"
            assert name in ("cpu", "tolist") or kwargs.get("force"), "NumPy was given a tensor of the device"
            return place(args[0].clone(), False) if name == "cpu" else function(*args, **kwargs)
        if is_mine and name == "__deepcopy__":
            return place(function(*args), True)
        uploads = name in ("tensor", "as_tensor", "new_tensor") or (name == "to" and not is_mine)
        self.kernels.is_composite = name == "scaled_dot_product_attention"  # makes a mask of its own
        named = [x for x in (*args, kwargs.get("device")) if isinstance(x, torch.device)]
        assert not (self.kernels.in_graph and uploads and (is_mine or DEVICE in named)), f"{name} uploads"
        result = function(*args, **kwargs)
        if (
            named
            and isinstance(result, torch.Tensor)
            and not result.is_meta
            and is_there(result) != (named[0] == DEVICE)
        ):
            return place(result.clone(), named[0] == DEVICE)
        return result


@pytest.fixture
def stand_in(monkeypatch):
    kernels, make = Kernels(), hardware.Hardware

    def watch(name, flag):
        method = getattr(Stepper, name)

        def watched(*arguments):
            with mock.patch.object(kernels, flag, True):
                return method(*arguments)

        monkeypatch.setattr(Stepper, name, watched)

    watch("step", "in_step")
    watch("backward", "in_graph")
    watch("_update", "in_graph")
    # The stand-in sees only the thread that it was entered in.
    monkeypatch.setattr(threads, "read_ahead", lambda work, tasks, _: (work(task) for task in tasks))
    monkeypatch.setattr(hardware, "Hardware", lambda _, precision: make(DEVICE, precision))
    with kernels, Calls(kernels):
        yield kernels
    assert kernels.count


def test_the_stand_in_notices_each_fault(stand_in):
    x = torch.ones(3).to(DEVICE) * 2
    assert x.device == DEVICE and (x + torch.arange(3, device=x.device)).cpu().numpy().sum() == 9
    for fault, message in [(lambda: x + torch.ones(3), "mixes"), (x.numpy, "NumPy")]:
        with pytest.raises(AssertionError, match=message):
            fault()
    stand_in.in_step = True
    for fault in (lambda: x.sum().item(), lambda: x[x > 0], lambda: bool(x[0]), x.tolist):
        with pytest.raises(AssertionError, match="waits"):
            fault()
    stand_in.in_graph = True
    for fault in (lambda: x.new_tensor([1, 2]), lambda: torch.ones(2).to(DEVICE)):
        with pytest.raises(AssertionError, match="uploads"):
            fault()


@pytest.mark.parametrize("words", [*VARIANTS.values(), STUDENT], ids=[*VARIANTS, "default"])
def test_training_validation_and_resuming(stand_in, train, cpc, words):
    write_corpus()
    effects = [
        f"augment.{effect}"
        for effect in ("pitch=1", "noise_snr=9", "reverb=0.2", "band_reject=500", "time_mask=0.05")
    ]
    train(
        *words,
        *effects,
        "corpus=corpus",
        "max_steps=3",
        "optim.ema=0.9",
        f"validation.figures={words is STUDENT}",
    )
    cpc("train", "resume=1", "max_steps=4")
    assert read(2, "info")["device"].startswith("cpu:1")


def test_distillation(stand_in, cpc, three_parts):
    write_corpus(speakers=2, each=2)
    words = [*QUICK, *SMALL_STUDENT, "stages=distil", f"teacher={three_parts}", "data.cache_dir=cache"]
    cpc("train", "distil", *words, "corpus=corpus", "max_steps=2", "optim.ema=0.9")
    cpc("train", "resume=1", "max_steps=3")
    assert read(2, "info")["device"].startswith("cpu:1")


def test_every_command(stand_in, train, cpc):
    files = write_corpus(seconds=0.5)
    with open("a.csv", "w") as manifest, open("a.ctm", "w") as phones:
        manifest.write("path,text\n" + "".join(f"{file},ab {file.stem[-1]}\n" for file in files))
        for file in files:
            phones.writelines(f"{file.stem} 1 {n / 10} 0.1 {phone}\n" for n, phone in enumerate("xaxbx"))
    train(*STUDENT, "corpus=corpus", "max_steps=3")
    train("corpus=corpus", "max_steps=1")
    for checkpoint in ("checkpoint=1", "checkpoint=2"):
        words = [checkpoint, "corpus=a.csv"]
        cpc("probe", *words, "phones=a.ctm", "probe.decoder_steps=2")
        cpc("abx", *words, "phones=a.ctm", "abx.baselines=true")
        for command in ("extract", "embed", "units"):
            cpc(command, *words, f"out={command}{checkpoint[-1]}")
    cpc("finetune", "checkpoint=logs/1", "corpus=a.csv", "label=text", "max_steps=2", "log_dir=tuned")
    cpc("predict", "checkpoint=tuned/1", "corpus=a.csv", "out=out")
    cpc("align", "checkpoint=tuned/1", "corpus=a.csv", "out=aligned")
    write_corpus("other", seconds=0.6)
    train(*STUDENT, "corpus=other", "valid_corpus=a.csv", "phones=a.ctm", "max_steps=3")


def test_a_loaded_recurrent_model_is_differentiable_by_cudnns_rule(stand_in, trained):
    model = load_model(trained, DEVICE)
    modes = []
    rnn = next(module for module in model.modules() if isinstance(module, torch.nn.RNNBase))
    rnn.register_forward_pre_hook(lambda module, _: modes.append(module.training))
    audio = torch.randn(1, 3200).to(DEVICE)
    differentiable = model(audio)
    features = model.features(audio[0])
    assert modes == [True, False] and not model.training
    torch.testing.assert_close(differentiable[0].detach().cpu(), torch.from_numpy(features))


def test_a_card_that_the_wheel_has_no_kernels_for_is_refused(monkeypatch):
    for name, value in {
        "is_available": True,
        "device_count": 1,
        "set_device": None,
        "get_device_name": "V100",
    }.items():
        monkeypatch.setattr(torch.cuda, name, mock.Mock(return_value=value))
    fault = RuntimeError("CUDA error: no kernel image is available for execution on the device")
    monkeypatch.setattr(torch, "ones", mock.Mock(side_effect=fault))
    with pytest.raises(InputError, match=r"no kernels for the V100.*torchaudio"):
        hardware.choose_hardware("auto")


def test_loader_workers_are_limited_to_the_shared_memory_that_there_is(train, monkeypatch, tmp_path):
    write_corpus()
    monkeypatch.setattr(loader, "SHARED_MEMORY", tmp_path)
    monkeypatch.setattr(loader.shutil, "disk_usage", lambda _: mock.Mock(total=500_000, free=10**12))
    monkeypatch.setattr(loader, "DataLoader", mock.Mock(wraps=loader.DataLoader))
    assert "--shm-size" in train("corpus=corpus", "max_steps=1", "num_workers=4").err
    assert loader.DataLoader.call_args.kwargs["num_workers"] == 1
