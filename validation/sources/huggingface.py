"""One layer of a Hugging Face speech encoder that takes waveforms, such as wav2vec 2.0, HuBERT or WavLM."""

import math
from importlib.util import find_spec

import numpy as np
import torch

from cpc_speech.model.errors import InputError
from cpc_speech.model.features import evaluating, in_pieces
from cpc_speech.model.settings import SAMPLE_RATE
from cpc_speech.model.storage import weights_digest
from cpc_speech.validation.sources.base import FeatureSource


class HuggingFaceSource(FeatureSource):
    """Layer 0 is the transformer's input, as in its `hidden_states`. None is the last."""

    def __init__(self, name: str, layer: int | None = None, device: str | torch.device = "cpu") -> None:
        if not find_spec("transformers"):
            raise InputError("checkpoint=hf:... needs the transformers package: pip install transformers")
        import transformers

        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()  # it reports every head that the encoder does not use
        try:
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            if not hasattr(config, "conv_stride"):
                raise InputError(f"hf:{name} is not a speech encoder that takes waveforms")
            self.layer = config.num_hidden_layers if layer is None else layer
            if self.layer > config.num_hidden_layers:
                raise InputError(f"hf:{name} has layers 0 to {config.num_hidden_layers}, not {layer}")
            self.prepare = transformers.AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
            self.model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).eval()
        except InputError:
            raise
        except (OSError, ValueError) as error:
            raise InputError(f"hf:{name} cannot be loaded: {str(error).splitlines()[0]}") from None
        finally:
            transformers.logging.set_verbosity(verbosity)
        del self.model.encoder.layers[self.layer + 1 :]
        self.hop, self.dim = math.prod(config.conv_stride), config.hidden_size
        self.frame_rate = SAMPLE_RATE / self.hop
        used = {
            key: x for key, x in self.model.state_dict().items() if "masked_spec" not in key
        }  # may be random
        self.identity = {"name": f"hf:{name}", "sha256": weights_digest(used), "layer": self.layer}
        self.model.to(device)

    def features(self, audio: np.ndarray) -> np.ndarray:
        return np.concatenate(
            [*in_pieces(self._frames, lambda a, b: audio[a:b], len(audio), self.hop, self.hop)]
        )

    def _frames(self, audio: np.ndarray) -> np.ndarray:
        padded = np.pad(audio, (0, max(0, 2 * self.hop - len(audio))))
        inputs = self.prepare(padded, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_values
        with evaluating(self.model):
            states = self.model(inputs.to(self.model.device), output_hidden_states=True).hidden_states
        return states[self.layer][0].cpu().numpy()
