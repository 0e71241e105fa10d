"""From a file of audio to its transcript, with Whisper."""
