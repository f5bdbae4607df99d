"""Runs a function of all the tasks block by block, on threads, devices and processes."""
