"""Format 2: the document that a saved `Fit` is, and how it maps to the library's classes.

Every key of the document is spelled out in this package, and the strings are the format. The
keyword beside a key is the attribute that holds it, so renaming a class or an attribute changes
keywords and never a file. Numbers are in standard units, except under the keys "shared",
"shared_draws" and "population", and where a comment says otherwise.
"""
