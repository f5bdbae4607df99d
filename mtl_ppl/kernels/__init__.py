"""Pure numerical routines on arrays. Tasks are always the first axis."""
