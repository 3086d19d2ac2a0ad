"""Hardware, memory, time and cost. Turns each `auto` into a value."""
