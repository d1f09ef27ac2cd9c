"""Which indices a map-style loader reads, and which rank gets each."""
