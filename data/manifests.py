"""Lists of utterance ids, for the commands that take them."""

from cpc_speech.data.sources.manifests import read_ids as read_ids
