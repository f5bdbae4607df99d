"""The wide solver: EM and MAP for many terms, with no matrix of terms by terms."""
