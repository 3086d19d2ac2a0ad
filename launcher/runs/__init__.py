"""The run folder: its record, and what the job writes."""
