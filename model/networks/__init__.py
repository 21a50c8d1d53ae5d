"""The three networks: CPC, the student and the voice. None knows of another."""
