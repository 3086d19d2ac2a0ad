"""The model: read block by block, given adapters, quantised, sharded, and run on packed examples."""
