"""A posterior with its tasks' labels: adding rows to them, and predicting for any task."""
