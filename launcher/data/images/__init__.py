"""Pictures: reading them from where the data says, keeping them by content, and turning them into a model's inputs.

A picture is known by its digest, the SHA-256 of its file. In a turn's text it is a marker (`markers.py`), and in a
tokenized sequence an `ImageSpan`. `store.py` leads from a digest to the picture, and `processor.py` on to its pixels.
"""
