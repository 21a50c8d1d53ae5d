"""Which commands use a key: the groups that the schema's keys name."""

from cpc_speech.model.settings import UsedBy

TRAINING_COMMANDS = ("train", "finetune")
FEATURE_COMMANDS = ("probe", "abx", "extract", "embed", "units")
TRANSCRIBING_COMMANDS = ("predict", "align")
CORPUS_COMMANDS = (*TRAINING_COMMANDS, *FEATURE_COMMANDS, *TRANSCRIBING_COMMANDS, "inspect")

FOR_TRAINING = UsedBy(TRAINING_COMMANDS)
FOR_NETWORKS = UsedBy((*TRAINING_COMMANDS, *FEATURE_COMMANDS, *TRANSCRIBING_COMMANDS))
FOR_CORPORA = UsedBy(CORPUS_COMMANDS)
FOR_ALL = UsedBy(())
