"""Files, to examples, to tokens with loss masks. Nothing here needs torch."""
