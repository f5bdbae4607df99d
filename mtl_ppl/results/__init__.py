"""What a fit presents: tables, predictions and the groups that ArviZ is given."""
