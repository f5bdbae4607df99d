"""Online novelty detection."""
