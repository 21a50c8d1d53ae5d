"""The public names, for programs that need no Sacred run. docs/python.md describes them."""

from cpc_speech.configs.commands import AbxSettings, ProbeSettings, UnitsSettings
from cpc_speech.configs.schema import Config
from cpc_speech.data.corpus import load_corpus
from cpc_speech.data.download import download_librispeech
from cpc_speech.data.inspection import inspect_corpus
from cpc_speech.data.phones import read_alignments
from cpc_speech.model.bundle import Model
from cpc_speech.model.errors import InputError
from cpc_speech.model.export import to_onnx
from cpc_speech.model.networks.cpc import CPC
from cpc_speech.model.networks.student import Student
from cpc_speech.model.networks.voice import Voice
from cpc_speech.model.objectives.base import Inputs, Objective, ParameterGroup, Totals, total
from cpc_speech.model.objectives.infonce import Contrastive
from cpc_speech.model.settings import Settings
from cpc_speech.model.storage import load_model
from cpc_speech.model.upstream import Upstream
from cpc_speech.tracking.comparison.plot import plot_runs
from cpc_speech.tracking.comparison.rows import compare_runs
from cpc_speech.tracking.tracker import Tracker
from cpc_speech.training.configuration import load_config
from cpc_speech.training.process.launch import keep_freed_memory
from cpc_speech.training.train import train
from cpc_speech.validation.abx.score import Abx
from cpc_speech.validation.extract import write_features
from cpc_speech.validation.probes.probe import Probes
from cpc_speech.validation.sources.base import FeatureSource
from cpc_speech.validation.sources.baselines import baselines
from cpc_speech.validation.sources.network import NetworkSource
from cpc_speech.validation.sources.opening import load_finetuned, open_every_layer, open_source
from cpc_speech.validation.sources.stored import StoredFeatures
from cpc_speech.validation.transcription.alignments import write_alignments
from cpc_speech.validation.transcription.predictions import write_predictions
from cpc_speech.validation.units import write_units
