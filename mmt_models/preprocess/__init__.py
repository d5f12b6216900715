"""Making a corpus from raw text."""
