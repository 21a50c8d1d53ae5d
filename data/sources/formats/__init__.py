"""One module for each file format that lists utterances or their labels."""
