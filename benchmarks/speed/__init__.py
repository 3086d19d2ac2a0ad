"""The parts of against_trl.py and gpu.py."""
