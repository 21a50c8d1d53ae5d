"""What a fine-tuned model writes: transcripts, and the times of their words and symbols."""
