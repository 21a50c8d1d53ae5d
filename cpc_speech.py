"""Makes this folder the package `cpc_speech`, so that a checkout needs no install."""

import os

__path__ = [os.path.dirname(os.path.realpath(__file__))]
