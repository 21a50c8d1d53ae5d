"""From audio to features: whole, in pieces or streamed."""
