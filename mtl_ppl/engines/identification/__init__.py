"""What the rows cannot determine: collinear terms, separated rows, and confounded variances."""
