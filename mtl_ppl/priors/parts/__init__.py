"""The parts that priors are made of."""
